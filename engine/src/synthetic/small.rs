//! Small shapes, for checking kernels.

use onecopy_loader::quant::Format;

use super::Shape;

/// Every family that writes text, with two further kinds of Gemma 4 and one of DeepSeek.
pub(crate) const KINDS: &[&str] = &[
    "llama",
    "qwen2",
    "qwen2vl",
    "qwen3",
    "qwen3moe",
    "qwen3vl",
    "qwen3vlmoe",
    "phi3",
    "mistral3",
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4-e",
    "gemma4-moe",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "gpt-oss",
    "deepseek2",
    "deepseek2-lite",
];

/// The kinds that have no logits.
pub(crate) const POOLED_KINDS: &[&str] = &["bert", "bert-reranker", "nomic-bert", "gemma-embedding", "qwen3-reranker"];

/// Between them, these kinds have every op of a model that writes text.
pub(crate) const RICHEST_KINDS: [&str; 5] = ["gemma4-e", "gemma4-moe", "qwen35moe", "gpt-oss", "deepseek2"];

impl Shape {
    /// A shape that is small, and not a whole number of any kernel's tiles.
    pub(crate) fn awkward(format: Format, richer_format: Format) -> Self {
        let long_blocks = format.block_weights().max(richer_format.block_weights()) > 32;
        let (width, hidden, heads, head_size) = if long_blocks { (256, 768, 4, 64) } else { (160, 352, 3, 96) };
        let (kv_heads, rope_dimensions) = (1, head_size);
        Self {
            layers: 1,
            width,
            hidden,
            heads,
            kv_heads,
            head_size,
            rope_dimensions,
            vocabulary: 333,
            format,
            richer_format,
            ..Self::LLAMA_1B
        }
    }

    /// An awkward model of one of `KINDS` or `POOLED_KINDS` in Q8_0, with as few layers as show each kind of layer that it has.
    pub(crate) fn small(kind: &str) -> Self {
        let family = KINDS.iter().chain(POOLED_KINDS).find(|known| **known == kind).expect("it is a known kind");
        let plain = Self { family, ..Self::awkward(Format::Q8_0, Format::Q8_0) };
        let mixture = |dense| Self { experts: 10, used_experts: 3, expert_hidden: 96, ..dense };
        let sliding = Self { layers: 2, period: 2, window: 13, ..plain };
        let gemma4 = Self { family: "gemma4", heads: 6, kv_heads: 2, ..sliding };
        let qwen35 = Self {
            layers: 2,
            period: 2,
            rope_dimensions: 24,
            delta_key_heads: 2,
            delta_value_heads: 6,
            delta_size: 128,
            ..plain
        };
        match kind {
            "qwen3moe" | "qwen3vlmoe" => mixture(Self { tied: false, ..plain }),
            "phi3" => Self { rope_dimensions: 72, ..plain },
            "bert" => Self { kv_heads: 3, context: 512, ..plain },
            "bert-reranker" => Self { ranks: true, ..Self::small("bert") },
            "nomic-bert" => Self { family, ..Self::small("bert") },
            "gemma-embedding" => Self { context: 512, ..sliding },
            "qwen3-reranker" => Self { ranks: true, ..Self::small("qwen3") },
            "gemma2" | "gemma3" => sliding,
            "gemma4" => gemma4,
            "gemma4-e" => Self { layers: 4, shared_layers: 2, layer_input: 96, ..gemma4 },
            "gemma4-moe" => mixture(gemma4),
            "qwen35" => qwen35,
            "qwen35moe" | "qwen3next" => mixture(Self { tied: false, ..qwen35 }),
            "gpt-oss" => mixture(Self { tied: false, ..sliding }),
            "deepseek2" => {
                let latent = Self { latent: 160, value_size: 64, rope_dimensions: 32, query_rank: 96, ..plain };
                mixture(Self { layers: 2, period: 2, tied: false, expert_groups: 5, ..latent })
            }
            "deepseek2-lite" => {
                Self { query_rank: 0, expert_groups: 0, fuses_latent_maps: true, ..Self::small("deepseek2") }
            }
            _ => plain,
        }
    }
}
