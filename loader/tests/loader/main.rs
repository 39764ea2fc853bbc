//! The loader through its public interface. `../record` regenerates the expected values in `../data`.

mod adapting;
mod built_in;
mod calls;
mod encoders;
mod exchanges;
mod gguf;
mod go;
mod images;
mod infill;
mod limits;
mod published;
mod quant;
mod reply;
mod shards;
mod stops;
mod support;
mod template;
mod tokenizer;
