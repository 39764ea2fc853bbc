//! Ollama's registry.
//!
//! It speaks the reading half of the OCI distribution protocol: `/v2/NAMESPACE/MODEL/manifests/TAG` lists layers by
//! digest, and `/v2/NAMESPACE/MODEL/blobs/DIGEST` holds each, or redirects to it.

mod access;
mod published;

pub use self::published::{Blob, Published};
