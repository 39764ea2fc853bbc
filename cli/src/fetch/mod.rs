//! What downloads from the hub and from Ollama's registry share: HTTP, resuming, hashes, locks and progress.

mod agent;
pub mod client;
pub mod disk;
mod download;
mod endpoint;
mod progress;
pub mod variables;

use std::fmt;

pub use self::client::{Client, Server};
pub use self::download::{BlobId, Download, is_hex, partial_of, sha256};
pub use self::endpoint::Endpoint;
use self::progress::Bar;
pub use self::progress::{Observer, Progress};

/// The failures that callers tell from the rest.
#[derive(Debug)]
pub enum Failure {
    /// The server has no such thing, or will not say that it has.
    NotFound(String),
    /// It is there, and is of no use to us.
    Unsupported(String),
    Cancelled,
}

impl Failure {
    pub fn is_not_found(error: &anyhow::Error) -> bool {
        matches!(error.downcast_ref(), Some(Self::NotFound(_)))
    }
}

impl std::error::Error for Failure {}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound(message) | Self::Unsupported(message) => f.write_str(message),
            Self::Cancelled => f.write_str("the download was cancelled; what has arrived is kept"),
        }
    }
}
