//! What downloads from the hub and from Ollama's registry share: HTTP, resuming and hashes.

mod agent;
pub mod client;
mod download;
mod endpoint;
mod read_ahead;
mod tls;

pub use self::client::{Api, Client};
pub use self::download::{BlobId, Download, hex, is_hex, partial_of, sha256};
pub use self::endpoint::Endpoint;
