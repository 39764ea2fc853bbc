//! HTTP in terms of no protocol: listening, guarding, and JSON on its way in and out.

pub mod address;
pub mod body;
pub mod connections;
pub mod fields;
pub mod guard;
pub mod response;
mod socket;
