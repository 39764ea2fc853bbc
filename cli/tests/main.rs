//! The `onecopy` binary, run as its users run it.

mod completions;
mod devices;
mod models;
mod pull;
#[cfg(feature = "serve")]
mod serve;
mod support;
