//! Reads what a GGUF file holds: its header, its quantized tensors, its tokenizer and its chat template.

mod error;
pub mod gguf;
pub mod quant;

pub use error::{Error, Result};
