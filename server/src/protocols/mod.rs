//! The APIs that clients speak, one a folder. A protocol only translates: a request to a `Conversation`, its events
//! to a response, and a `Failure` to its own shape of error.

pub mod anthropic;
mod images;
pub mod llama;
mod logprobs;
mod messages;
mod nulls;
pub mod ollama;
pub mod openai;
mod sampling;
mod tools;
mod translation;
