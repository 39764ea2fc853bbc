//! Models with random weights, which need no file: real sizes for timing, and small ones for checking kernels.

use onecopy_loader::gguf::{Gguf, Header, Metadata, Tensor, Writer};
use onecopy_loader::quant::Format;

use crate::{Error, Result};

/// The dimensions of a model with random weights.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// `llama`, or `qwen2`, which has biases.
    pub family: &'static str,
    /// Its transformer blocks.
    pub layers: u32,
    /// Of the residual stream.
    pub width: u32,
    /// Of the feed-forward network's hidden layer.
    pub hidden: u32,
    /// Query heads.
    pub heads: u32,
    /// Key-value heads.
    pub kv_heads: u32,
    /// Dimensions in a head.
    pub head_size: u32,
    /// How many of them RoPE rotates.
    pub rope_dimensions: u32,
    /// Tokens in its vocabulary.
    pub vocabulary: u32,
    /// Whether the embedding is the output matrix too.
    pub tied: bool,
    /// Of most matrices.
    pub format: Format,
    /// Of the output matrix and half of the value and down matrices, as in llama.cpp's `_M` mixes.
    pub richer_format: Format,
}

impl Shape {
    /// Llama 3.2 1B in Q4_K_M.
    pub const LLAMA_1B: Self = Self {
        family: "llama",
        layers: 16,
        width: 2048,
        hidden: 8192,
        heads: 32,
        kv_heads: 8,
        head_size: 64,
        rope_dimensions: 64,
        vocabulary: 128_256,
        tied: true,
        format: Format::Q4_K,
        richer_format: Format::Q6_K,
    };

    /// Llama 3.1 8B in Q4_K_M.
    pub const LLAMA_8B: Self = Self {
        layers: 32,
        width: 4096,
        hidden: 14_336,
        head_size: 128,
        rope_dimensions: 128,
        tied: false,
        ..Self::LLAMA_1B
    };

    /// Qwen2.5 14B in Q4_K_M.
    pub const QWEN_14B: Self = Self {
        family: "qwen2",
        layers: 48,
        width: 5120,
        hidden: 13_824,
        heads: 40,
        vocabulary: 152_064,
        ..Self::LLAMA_8B
    };

    /// The model. Its weights are made as they are read, and are the same on every machine.
    pub fn build(&self) -> Result<Gguf> {
        let mut bytes = Vec::new();
        Writer::new(&mut bytes, &self.metadata(), self.tensors())
            .map_err(|error| Error::InvalidOption(format!("no model has this shape: {error}")))?;
        Ok(Gguf::generated(Header::parse(&bytes)?, generate))
    }

    fn metadata(&self) -> Metadata {
        let mut metadata = Metadata::default();
        let family = self.family;
        for (key, value) in [
            ("block_count", self.layers),
            ("context_length", 131_072),
            ("embedding_length", self.width),
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
            ("rope.dimension_count", self.rope_dimensions),
        ] {
            metadata.set(format!("{family}.{key}"), value);
        }
        metadata.set("general.architecture", family).set(format!("{family}.rope.freq_base"), 10_000_f32);
        metadata.set(format!("{family}.attention.layer_norm_rms_epsilon"), 1e-5_f32);
        metadata
    }

    fn tensors(&self) -> Vec<(String, Vec<u64>, Format)> {
        let (queries, keys) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        let mut tensors = Vec::new();
        let mut add =
            |name: String, dims: &[u32], format| tensors.push((name, dims.iter().map(|&n| n.into()).collect(), format));
        let pick = |richer: bool| if richer { self.richer_format } else { self.format };
        add("token_embd.weight".into(), &[self.width, self.vocabulary], pick(self.tied));
        for layer in 0..self.layers {
            let edge = self.layers / 8;
            let richer = layer < edge || layer >= 7 * self.layers / 8 || (layer - edge) % 3 == 2;
            for (name, columns, rows, richer) in [
                ("attn_q", self.width, queries, false),
                ("attn_k", self.width, keys, false),
                ("attn_v", self.width, keys, richer),
                ("attn_output", queries, self.width, false),
                ("ffn_gate", self.width, self.hidden, false),
                ("ffn_up", self.width, self.hidden, false),
                ("ffn_down", self.hidden, self.width, richer),
            ] {
                add(format!("blk.{layer}.{name}.weight"), &[columns, rows], pick(richer));
                if self.family == "qwen2" && matches!(name, "attn_q" | "attn_k" | "attn_v") {
                    add(format!("blk.{layer}.{name}.bias"), &[rows], Format::F32);
                }
            }
            add(format!("blk.{layer}.attn_norm.weight"), &[self.width], Format::F32);
            add(format!("blk.{layer}.ffn_norm.weight"), &[self.width], Format::F32);
        }
        add("output_norm.weight".into(), &[self.width], Format::F32);
        if !self.tied {
            add("output.weight".into(), &[self.width, self.vocabulary], self.richer_format);
        }
        tensors
    }
}

/// A matrix turns an input of size 1 into an output of size 1. A vector is of size 1, or 0.3 if it is a bias.
fn generate(tensor: &Tensor, start: u64, into: &mut [u8]) {
    let format = tensor.kind.format().expect("a shape has only known formats");
    let spread = match tensor.dims[..] {
        [columns, _] => (columns as f32).sqrt().recip(),
        _ if tensor.name.ends_with(".bias") => 0.3,
        _ => 1.0,
    };
    // FNV-1a, since the standard library's hash may change.
    let seed = tensor
        .name
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    format.fill_random(seed, start / format.block_bytes() as u64, spread, into);
}
