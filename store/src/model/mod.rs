//! A model on this machine: its files, the settings that are stored with it, and what its header says of it.

mod companion;
mod facts;
mod layer;
mod local;
mod preset;

use std::path::PathBuf;

pub(crate) use companion::Companion;
pub use facts::{family, family_number, quant, rounded, to_json};
pub(crate) use layer::{Layer, modified_at};
pub use local::{LocalModel, Preview};
pub use preset::Preset;
pub(crate) use preset::{Refusal, messages_to_json};
use serde::Serialize;

use crate::error::Error;

/// Which program keeps a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreKind {
    /// The Hugging Face cache, with our conversions and our pulls from Ollama's registry.
    Cache,
    /// The models that were made here, with `create` or `cp`.
    Created,
    /// Ollama's own store, which is only read.
    Ollama,
    /// LM Studio's folder, which is only read.
    LmStudio,
}

/// A model as its store lists it, whether or not it can be used.
pub struct Listing {
    /// What to give as MODEL.
    pub name: String,
    /// Where it is kept.
    pub store: StoreKind,
    /// This is an error if what the store records of the model cannot be used.
    pub model: Result<LocalModel, Error>,
}

/// The model that a name leads to.
pub struct Named {
    /// This is the same for every spelling: `llama3.2:latest`, `hf.co/owner/repo:Q4_K_M`.
    pub name: String,
    /// Where it is kept.
    pub store: StoreKind,
    /// Its files and settings.
    pub model: LocalModel,
    /// Only a model in Ollama's layout has a manifest.
    pub manifest: Option<PathBuf>,
}
