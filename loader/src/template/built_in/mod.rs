//! Each family's prompt format, for files that have no template. A new one is a row of [`FORMATS`].

use super::Convention;
use crate::gguf::Metadata;
use crate::{Result, Tokenizer};

/// Jinja that comes before each format, and separates `system` from `turns`.
const PRELUDE: &str = include_str!("prelude.jinja");

struct Format {
    name: &'static str,
    /// Formats that differ little share a source, which reads `name`.
    source: &'static str,
    /// The format is chosen if the vocabulary has all of these.
    markers: &'static [&'static str],
    /// The format is chosen for these families if no format's markers are there.
    families: &'static [&'static str],
}

const CHATML: &str = include_str!("chatml.jinja");
const QWEN: &str = concat!(include_str!("chatml.jinja"), include_str!("qwen.jinja"));
const GEMMA4: &str = include_str!("gemma4.jinja");
const MISTRAL: &str = include_str!("mistral.jinja");
const PHI: &str = include_str!("phi.jinja");

/// The formats, of which the first match wins. A fine-tune keeps its base's markers and adds its own, so those that are
/// added come first.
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
    Format {
        name: "glm",
        source: include_str!("glm.jinja"),
        markers: &["[gMASK]", "<arg_key>"],
        families: &["glm4moelite"],
    },
    Format { name: "phi4", source: PHI, markers: &["<|im_start|>", "<|im_sep|>"], families: &[] },
    Format { name: "qwen3", source: QWEN, markers: &["<|im_start|>", "<think>"], families: &["qwen3", "qwen3moe"] },
    Format { name: "qwen35", source: QWEN, markers: &[], families: &["qwen35", "qwen35moe"] },
    Format { name: "chatml", source: CHATML, markers: &["<|im_start|>"], families: &["qwen2"] },
    Format { name: "llama3", source: include_str!("llama3.jinja"), markers: &["<|start_header_id|>"], families: &[] },
    Format { name: "gemma4", source: GEMMA4, markers: &["<|turn>"], families: &["gemma4"] },
    Format { name: "gemma4-small", source: GEMMA4, markers: &[], families: &[] },
    Format {
        name: "gemma",
        source: include_str!("gemma.jinja"),
        markers: &["<start_of_turn>"],
        families: &["gemma2", "gemma3"],
    },
    Format { name: "phi4-mini", source: PHI, markers: &["<|assistant|>", "<|/tool|>"], families: &[] },
    Format { name: "phi3", source: PHI, markers: &["<|assistant|>", "<|end|>"], families: &["phi3"] },
    Format { name: "mistral-v13", source: MISTRAL, markers: &["[INST]", "[ARGS]", "[THINK]"], families: &[] },
    Format { name: "mistral-v11", source: MISTRAL, markers: &["[INST]", "[ARGS]"], families: &[] },
    Format { name: "mistral-v7", source: MISTRAL, markers: &["[INST]", "[SYSTEM_PROMPT]"], families: &[] },
    Format { name: "mistral", source: MISTRAL, markers: &["[INST]"], families: &[] },
    Format { name: "llama2", source: include_str!("llama2.jinja"), markers: &[], families: &["llama"] },
];

pub fn names() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().map(|format| format.name)
}

/// A format's Jinja, and the calls that it teaches.
pub fn source(name: &str, tokenizer: &Tokenizer) -> Option<(String, Option<Convention>)> {
    let format = FORMATS.iter().find(|format| format.name == name)?;
    let convention = convention(name, tokenizer);
    let settings = format!("{{%- set name, takes_tools = ['{name}', {}] -%}}", convention.is_some());
    Some(([&settings, PRELUDE, format.source].concat(), convention))
}

fn convention(name: &str, tokenizer: &Tokenizer) -> Option<Convention> {
    let has = |marker| tokenizer.find(marker).is_some();
    Some(match name {
        // SmolLM and Llama 3.0 have these formats, but were not trained on tools and lack their tokens.
        "chatml" if has("<tool_call>") => Convention::Hermes,
        "llama3" if has("<|python_tag|>") => Convention::Llama,
        "qwen3" => Convention::Hermes,
        "qwen35" => Convention::Xml,
        "gemma4" | "gemma4-small" => Convention::Gemma,
        "glm" => Convention::Glm,
        "harmony" => Convention::Harmony,
        "phi4-mini" => Convention::Phi,
        "mistral" | "mistral-v7" | "mistral-v11" | "mistral-v13" => Convention::Mistral,
        _ => return None,
    })
}

pub fn choose(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Option<&'static str>> {
    let family = metadata.get("general.architecture")?.unwrap_or_default();
    let has_markers = |format: &&Format| {
        !format.markers.is_empty() && format.markers.iter().all(|marker| tokenizer.find(marker).is_some())
    };
    let of_family = FORMATS.iter().find(|format| format.families.contains(&family));
    let Some(format) = FORMATS.iter().find(has_markers).or(of_family) else { return Ok(None) };
    // These two have another format's markers.
    Ok(Some(match format.name {
        "qwen3" if family.starts_with("qwen35") => "qwen35",
        "gemma4" if metadata.get::<u32>("gemma4.embedding_length_per_layer_input")? > Some(0) => "gemma4-small",
        name => name,
    }))
}
