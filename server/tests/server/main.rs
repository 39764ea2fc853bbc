//! The server over HTTP on loopback, with tiny models on the CPU.
//!
//! The shapes that are expected are those that Ollama 0.24 gives, and those of OpenAI's reference.

mod anthropic;
mod calls;
mod choices;
mod context;
mod conversations;
mod create;
mod guards;
mod images;
mod limits;
mod llama_server;
mod ollama;
mod openai;
mod pool;
mod responses;
mod running;
mod scheduling;
mod search;
