//! The loader through its public interface. `../record` regenerates the expected values in `../data`.

mod built_in;
mod gguf;
mod published;
mod quant;
mod reply;
mod shards;
mod support;
mod template;
mod tokenizer;
