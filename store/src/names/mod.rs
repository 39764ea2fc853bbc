//! The two ways in which a model is named: as Hugging Face names a repository, and as Ollama names a model.

mod hub;
mod ollama;

pub use hub::{HubName, RepoId};
pub use ollama::OllamaName;
