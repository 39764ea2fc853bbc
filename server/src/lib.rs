//! Ollama's, OpenAI's, Anthropic's and llama.cpp's HTTP APIs over onecopy's engine. This crate serves `onecopy serve`, and any
//! release may change it.
//!
//! One thread does all the HTTP, and each loaded model has a thread of its own. A request goes down this list:
//!
//! | Module | Does |
//! |---|---|
//! | `http`, `routes` | Accept it, check who sent it, and read its body within limits |
//! | `protocols` | Translate it to a `Conversation`, and that one's events back. Each protocol has a folder |
//! | `admission`, `pool` | Give it a place in the queue, and lease its model, which is loaded if need be |
//! | `conversation`, `embedding` | Tokenize it, and hand it to the model's thread |
//!
//! Nothing here prints. Loads, unloads and failures are told through the `log` crate.

mod admission;
mod catalog;
mod client;
mod conversation;
mod embedding;
mod failure;
mod http;
mod keep_alive;
mod metrics;
mod monitoring;
mod pool;
mod protocols;
mod routes;
mod server;
mod service;
mod settings;
mod traits;
mod vocabulary;

pub use client::{Client, LoadedModel};
pub use http::address::Address;
pub use http::guard::Access;
pub use keep_alive::KeepAlive;
pub use pool::{ModelLoader, limit_allocator};
pub use server::{Server, Stopper};
pub use settings::Settings;
