//! The GGUF container, versions 2 and 3.

mod file;
mod header;
mod mend;
mod metadata;
mod packed;
mod reader;
mod shards;
mod stamp;
mod stream;
mod value;
mod write;

pub use file::Gguf;
pub use header::{Header, Tensor, TensorType};
pub(crate) use mend::stray_byte;
pub use metadata::{FromValue, Metadata};
pub(crate) use reader::MAX_ITEMS;
pub use shards::ShardName;
pub use stamp::Stamp;
#[doc(hidden)]
pub use stream::GgufStream;
pub use value::{Array, Value};
pub use write::{IntoValue, Writer};
