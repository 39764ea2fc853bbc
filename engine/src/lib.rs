//! Run GGUF language models on any GPU through wgpu.
//!
//! ```no_run
//! let model = onecopy::Model::open("model.gguf", &onecopy::Options::on("auto")?)?;
//! let mut chat = model.chat()?;
//! for part in chat.ask("Why is the sky blue?")? {
//!     print!("{}", part?.answer);
//! }
//! # Ok::<(), onecopy::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Load, with progress, from a path or from bytes | [`Model::load`], [`Options`] |
//! | Load from a stream, as a browser must | [`Model::load_stream`] |
//! | Run on your own `wgpu::Device`, within a budget | [`device::Gpu::adopt`], [`device::wishes`] |
//! | Load and generate while your app draws | [`Loading`], [`Chat::poll`] |
//! | Show a model pictures | [`Image`], [`Options::projector`] |
//! | Serve many requests at once | [`Scheduler`] |
//! | Put tokens in and get logits out, rewind and fork | [`Session`] |
//! | Restrict what is generated | [`LogitMask`], and `Constraint` with the `constraints` feature |
//! | Make embeddings, and rank documents | [`Model::embed_all`], [`Model::rerank`] |
//! | See where a model would run | [`plan()`] |
//! | Read a file's metadata and tensors | [`gguf`] |
//! | Measure and check a device | [`diagnostics`] |
//!
//! The library prints nothing, reads no environment variable and needs no async runtime.

#![warn(unnameable_types)]

mod api;
#[cfg(feature = "constraints")]
mod constraint;
mod cpu;
pub mod device;
pub mod diagnostics;
mod error;
mod families;
#[doc(hidden)]
pub mod frontend;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
pub mod gguf;
mod gpu;
pub mod kernels;
pub mod plan;
mod platform;
mod program;
mod runtime;
mod sample;
mod schedule;
mod state;
mod synthetic;
#[cfg(test)]
mod testing;
mod vision;
mod wgpu_versions;

pub use api::{Canceller, Chat, Generation, LoadStatus, Loading, Model, Replying, Scheduler, Session};
#[cfg(feature = "constraints")]
pub use constraint::Constraint;
pub use error::{Error, Result};
#[doc(no_inline)]
pub use gguf::{Gguf, Header};
pub use gpu::MatmulStyle;
pub use onecopy_loader::quant::Format;
pub use onecopy_loader::{
    ChatOptions, ChatTemplate, Error as LoaderError, Image, Message, Pair, Reply, ReplySplitter, Role, Thinking,
    Tokenizer, ToolCall, Utf8Stream,
};
pub use plan::Plan;
pub use program::{CacheType, Pooling};
pub use runtime::load::LoadEvent;
pub use runtime::options::{Draft, Options, Projector};
pub use runtime::planner::{plan, plan_without, supports};
pub use sample::{LogitMask, Logprobs, MAX_TOP_LOGPROBS, Sampling};
pub use schedule::{Drafts, Ending, Event, EventKind, Request, RequestId, Summary};
/// The version of serde_json that tools, their arguments and schemas must come from.
pub use serde_json;

/// The version of wgpu that a caller's device must come from.
#[cfg(feature = "wgpu-30")]
pub extern crate wgpu_30 as wgpu;
/// The version of wgpu that a caller's device must come from. The feature `wgpu-30` makes it the one before.
#[cfg(all(feature = "wgpu-31", not(feature = "wgpu-30")))]
pub extern crate wgpu_31 as wgpu;
#[cfg(not(any(feature = "wgpu-30", feature = "wgpu-31")))]
compile_error!("onecopy needs the feature `wgpu-31`, which is a default one, or `wgpu-30`");

/// The manual's Rust examples are compiled with the doctests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../../docs/apps.md")]
#[doc = include_str!("../../docs/library.md")]
struct Manual;
