//! What the tests of the store, the server and the command line share with each other and with the fuzzers.

#![allow(missing_docs, reason = "only tests use it, and its names say what they do")]

pub mod checkpoint;
#[cfg(feature = "models")]
pub mod client;
#[cfg(feature = "models")]
pub mod home;
pub mod hub;
pub mod registry;
#[cfg(feature = "models")]
pub mod scripted;
#[cfg(feature = "models")]
pub mod seeing;
#[cfg(feature = "models")]
pub mod tiny;
