//! The loader through its public interface. `../record` regenerates the expected values in `../data`.

mod gguf;
mod published;
mod quant;
mod shards;
mod support;
mod template;
mod tokenizer;
