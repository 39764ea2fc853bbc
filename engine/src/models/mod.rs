//! The model families: each is a function from a GGUF header to a [`Program`].

mod blocks;
mod llama;
mod qwen2;

use onecopy_loader::gguf::Header;

use crate::program::{Builder, Program};
use crate::{Error, Result};

type Family = fn(&mut Builder<'_>) -> Result<()>;

/// By the file's `general.architecture`.
const FAMILIES: &[(&str, Family)] = &[("llama", llama::build), ("qwen2", qwen2::build)];

pub fn build(header: &Header) -> Result<Program> {
    if let Some(shards @ 2..) = header.metadata().get::<u32>("split.count")? {
        return Err(Error::Unsupported(format!("model in {shards} shards; join them with `llama-gguf-split --merge`")));
    }
    let name: &str = header.metadata().require("general.architecture")?;
    let Some((_, family)) = FAMILIES.iter().find(|(known, _)| *known == name) else {
        let known: Vec<_> = FAMILIES.iter().map(|(known, _)| *known).collect();
        return Err(Error::Unsupported(format!("model family {name:?}; the supported ones are {}", known.join(", "))));
    };
    let mut builder = Builder::new(header, name)?;
    family(&mut builder)?;
    builder.finish()
}
