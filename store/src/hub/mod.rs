//! The Hugging Face hub: its HTTP API, and the cache that its clients share.

mod access;
mod cache;
pub mod drafters;
pub mod quants;
mod receipts;
mod repo;
mod settings;

pub use cache::Cache;
pub use repo::Repo;
pub use settings::HubSettings;
