//! The model families: each is a function from a GGUF header to a [`Program`].

mod bert;
mod blocks;
mod deepseek2;
mod dialect;
mod drafters;
mod gemma2;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod keys;
mod llama;
mod mistral3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
#[cfg(test)]
mod tests;
pub mod towers;
mod variants;

use std::collections::BTreeMap;

use onecopy_loader::gguf::Header;
use onecopy_loader::quant::Format;

pub use self::drafters::{head_beside, is_head, own_head};
use crate::program::{Builder, Contents, Program};
use crate::{Error, Result};

type Family = fn(&mut Builder<'_>) -> Result<()>;

/// Each family, by the file's `general.architecture`.
const FAMILIES: &[(&str, Family)] = &[
    ("bert", bert::build),
    ("deepseek2", deepseek2::build),
    ("gemma-embedding", gemma3::embedding),
    ("gemma2", gemma2::build),
    ("gemma3", gemma3::build),
    ("gemma4", gemma4::build),
    ("gpt-oss", gpt_oss::build),
    ("llama", llama::build),
    ("mistral3", mistral3::build),
    ("nomic-bert", bert::nomic),
    ("phi3", phi3::build),
    ("qwen2", qwen2::build),
    ("qwen2vl", qwen2::build),
    ("qwen3", qwen3::build),
    ("qwen3moe", qwen3::build),
    ("qwen3next", qwen35::build),
    ("qwen3vl", qwen3::build),
    ("qwen3vlmoe", qwen3::build),
    ("qwen35", qwen35::build),
    ("qwen35moe", qwen35::build),
];

pub fn build(header: &Header) -> Result<Program> {
    variants::refuse_file(header.metadata())?;
    let file = dialect::translate(header)?;
    let name = dialect::family(&file);
    let family = FAMILIES.iter().find(|(known, _)| *known == name).map(|(_, family)| family);
    // Every obstacle is named at once, so that nobody downloads a second file only to meet the next obstacle.
    let obstacles: Vec<_> =
        family.is_none().then(|| unknown_family(name)).into_iter().chain(unknown_formats(&file)).collect();
    let Some(family) = family.filter(|_| obstacles.is_empty()) else {
        return Err(Error::Unsupported(obstacles.join("; unsupported ")));
    };
    variants::refuse(&file, name)?;
    let mut builder = Builder::new(&file)?;
    family(&mut builder)?;
    variants::refuse_direction(&file, builder.encoder.is_some())?;
    builder.finish()
}

fn unknown_family(name: &str) -> String {
    let known: Vec<_> = FAMILIES.iter().map(|(known, _)| *known).collect();
    format!("model family {name:?}: the supported ones are {}", known.join(", "))
}

fn unknown_formats(file: &Contents<'_>) -> Option<String> {
    let mut examples = BTreeMap::new();
    for tensor in file.tensors.values().filter(|tensor| tensor.kind.format().is_none()) {
        examples.entry(tensor.kind).or_insert(&tensor.name);
    }
    let found: Vec<_> = examples.iter().map(|(kind, name)| format!("{kind} (in {name:?})")).collect();
    let known: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
    (!found.is_empty()).then(|| format!("tensor type {}: use a file made of {}", found.join(", "), known.join(", ")))
}
