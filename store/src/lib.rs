//! Finds models on this machine, downloads them from Hugging Face and Ollama's registry, and converts checkpoints.
//!
//! This crate serves onecopy's command line and its server, and any release may change it. Everything here blocks.
//! Nothing prints: news goes to the caller's [`Observer`], and a warning of an unreadable store to the `log` crate.
//! Settings come from the caller's [`Environment`], apart from where the system keeps its TLS certificates.
//!
//! | To | Use |
//! |---|---|
//! | Get the model that a user's argument names, be it a path or a name | [`resolve`], [`pull`], [`preview`] |
//! | List, find, pull and delete by name alone, as a server's clients may | [`catalog`] |
//! | Make a model of another, from a Modelfile or a request | [`created`] |
//! | See every model in every store, damaged ones too | [`Stores`] |

pub mod catalog;
mod convert;
pub mod created;
mod disk;
mod environment;
mod error;
mod fetch;
mod hub;
mod local;
pub mod model;
mod names;
mod ollama;
mod progress;
mod registry;
mod source;
mod text;
mod update;

pub use disk::replace_file;
pub use environment::{Check, Environment, ProjectorCheck};
pub use error::Error;
pub use local::Stores;
pub use names::OllamaName;
pub use progress::{Event, Observer};
pub use source::{preview, resolve};
pub use text::decode_text;
pub use update::pull;
