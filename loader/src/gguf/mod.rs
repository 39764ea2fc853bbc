//! The GGUF container, versions 2 and 3.

mod file;
mod header;
mod metadata;
mod write;

pub use file::Gguf;
pub use header::{Header, Tensor, TensorType};
pub use metadata::{FromValue, Metadata, Value};
pub use write::{IntoValue, Writer};
