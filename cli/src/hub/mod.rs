//! The Hugging Face hub: its names, its HTTP API and the cache that its clients share.

mod agent;
mod cache;
pub mod choice;
mod client;
mod download;
mod name;
pub mod progress;
mod repo;
mod settings;

pub use cache::{Cache, cannot_write, files_under, lock};
pub use name::{ModelName, RepoId};
pub use repo::Repo;
pub use settings::Settings;
