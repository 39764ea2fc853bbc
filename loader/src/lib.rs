//! Reads what a GGUF file holds: its header, its quantized tensors, its tokenizer and its chat template.

mod error;
pub mod gguf;
mod image;
pub mod infill;
pub mod overrides;
pub mod quant;
mod reply;
mod template;
mod tokenizer;

pub use self::image::Image;
pub use error::{Error, Result};
#[doc(hidden)]
pub use reply::{CallDelta, LineLimits};
pub use reply::{Reply, ReplySplitter};
pub use template::{ChatOptions, ChatTemplate, Message, Role, Thinking, ToolCall, Unfinished, is_in_template, now};
#[doc(hidden)]
pub use tokenizer::{ImagePart, ImageSpelling};
pub use tokenizer::{Pair, TokenId, Tokenizer, Utf8Stream};
