//! Each family's prompt format, for files that have no template. A new one is a row of [`FORMATS`].

use crate::gguf::Metadata;
use crate::{Result, Tokenizer};

/// Comes before each format, and parts `system` from `turns`.
const PRELUDE: &str = include_str!("prelude.jinja");

struct Format {
    name: &'static str,
    /// Formats that differ little share a source, which reads `name`.
    source: &'static str,
    /// It is chosen if the vocabulary has all of these.
    markers: &'static [&'static str],
    /// It is chosen for these families if no format's markers are there.
    families: &'static [&'static str],
}

const QWEN: &str = concat!(include_str!("chatml.jinja"), include_str!("qwen.jinja"));
const GEMMA4: &str = include_str!("gemma4.jinja");
const MISTRAL: &str = include_str!("mistral.jinja");
const PHI: &str = include_str!("phi.jinja");

/// The first match wins. A fine-tune keeps its base's markers and adds its own, so those that are added come first.
const FORMATS: &[Format] = &[
    Format {
        name: "harmony",
        source: include_str!("harmony.jinja"),
        markers: &["<|channel|>", "<|message|>"],
        families: &["gpt-oss", "gptoss"],
    },
    Format {
        name: "deepseek-r1", source: include_str!("deepseek-r1.jinja"), markers: &["<｜User｜>"], families: &[]
    },
    Format { name: "phi4", source: PHI, markers: &["<|im_start|>", "<|im_sep|>"], families: &[] },
    Format { name: "qwen3", source: QWEN, markers: &["<|im_start|>", "<think>"], families: &["qwen3", "qwen3moe"] },
    Format { name: "qwen35", source: QWEN, markers: &[], families: &["qwen35", "qwen35moe"] },
    Format { name: "chatml", source: include_str!("chatml.jinja"), markers: &["<|im_start|>"], families: &["qwen2"] },
    Format { name: "llama3", source: include_str!("llama3.jinja"), markers: &["<|start_header_id|>"], families: &[] },
    Format { name: "gemma4", source: GEMMA4, markers: &["<|turn>"], families: &["gemma4"] },
    Format { name: "gemma4-small", source: GEMMA4, markers: &[], families: &[] },
    Format { name: "gemma", source: include_str!("gemma.jinja"), markers: &["<start_of_turn>"], families: &["gemma3"] },
    Format { name: "phi4-mini", source: PHI, markers: &["<|assistant|>", "<|/tool|>"], families: &[] },
    Format { name: "phi3", source: PHI, markers: &["<|assistant|>", "<|end|>"], families: &["phi3"] },
    Format { name: "mistral-v7", source: MISTRAL, markers: &["[INST]", "[SYSTEM_PROMPT]"], families: &[] },
    Format { name: "mistral", source: MISTRAL, markers: &["[INST]"], families: &[] },
    Format { name: "llama2", source: include_str!("llama2.jinja"), markers: &[], families: &["llama"] },
];

pub fn names() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().map(|format| format.name)
}

pub fn source(name: &str) -> Option<String> {
    let format = FORMATS.iter().find(|format| format.name == name)?;
    Some(format!("{{%- set name = '{name}' -%}}{PRELUDE}{}", format.source))
}

pub fn choose(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Option<&'static str>> {
    let family = metadata.get("general.architecture")?.unwrap_or_default();
    let has_markers =
        |format: &&Format| !format.markers.is_empty() && format.markers.iter().all(|marker| tokenizer.has(marker));
    let of_family = FORMATS.iter().find(|format| format.families.contains(&family));
    let Some(format) = FORMATS.iter().find(has_markers).or(of_family) else { return Ok(None) };
    // These two have another format's markers.
    Ok(Some(match format.name {
        "qwen3" if family.starts_with("qwen35") => "qwen35",
        "gemma4" if metadata.get::<u32>("gemma4.embedding_length_per_layer_input")? > Some(0) => "gemma4-small",
        name => name,
    }))
}
