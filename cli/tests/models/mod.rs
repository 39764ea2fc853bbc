//! The binary, end to end, on tiny models that the tests write.

mod bad_input;
mod bench;
mod chat;
mod commands;
mod draft;
mod embeddings;
mod encoders;
mod escapes;
mod families;
mod golden;
mod habits;
mod images;
mod list;
mod ollama;
mod trained;
