//! The places on this machine where models are kept. Nothing here prints or writes.

mod preset;

pub use preset::Preset;
