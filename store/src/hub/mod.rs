//! The Hugging Face hub: its HTTP API, and the cache that its clients share.

mod access;
mod api;
mod cache;
pub mod companions;
mod listing;
pub mod quants;
mod receipts;
mod removal;
mod repo;
mod settings;

pub use cache::Cache;
pub use repo::Repo;
pub use settings::HubSettings;
