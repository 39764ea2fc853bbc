//! Ollama's API.

mod create;
mod embed;
mod generate;
mod models;
mod progress;
mod pull;

use std::time::SystemTime;

use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{any, delete, get, head, post};
use chrono::{DateTime, SecondsFormat, Utc};
use onecopy_loader::overrides::{self, Overrides, Unusable};
use serde_json::{Value, json};

use super::sampling::refuse_other_samplers;
use super::translation::Routes;
use crate::admission::Target;
use crate::failure::{Failure, Outcome};
use crate::http::fields::Fields;
use crate::http::response::json_response;
use crate::protocols::images;
use crate::service::Service;

/// The release whose API this follows. Clients choose features by it.
const VERSION: &str = "0.24.0";
const STREAM_TYPE: &str = "application/x-ndjson";

pub fn routes() -> Routes {
    vec![
        ("/", get(greeting)),
        ("/api/version", get(version)),
        ("/api/tags", get(models::tags)),
        ("/api/show", post(models::show)),
        ("/api/ps", get(models::ps)),
        ("/api/pull", post(pull::pull)),
        ("/api/delete", delete(models::delete)),
        ("/api/generate", post(generate::generate)),
        ("/api/chat", post(generate::chat)),
        ("/api/embed", post(embed::embed)),
        ("/api/embeddings", post(embed::embed_one)),
        ("/api/create", post(create::create)),
        ("/api/copy", post(create::copy)),
        ("/api/blobs/{*digest}", head(create::has_blob).post(create::upload)),
        ("/api/push", any(push)),
    ]
}

pub fn error_body(failure: &Failure) -> Value {
    json!({ "error": failure.message })
}

/// Some clients compare these words to tell that the server is up.
async fn greeting() -> &'static str {
    "Ollama is running"
}

async fn version() -> Response {
    json_response(&json!({ "version": VERSION, "onecopy": env!("CARGO_PKG_VERSION") }))
}

async fn push() -> Failure {
    Failure::new(StatusCode::NOT_IMPLEMENTED, "onecopy does not offer /api/push; publish a model with Ollama")
}

/// Older clients call it `name`.
fn model_name(fields: &mut Fields) -> Outcome<String> {
    let old = fields.text("name")?;
    fields.required_text("model").or_else(|failure| old.ok_or(failure))
}

/// Reads `model`, `keep_alive` and `options`.
async fn target(service: &Service, fields: &mut Fields) -> Outcome<(Target, Overrides)> {
    images::refuse_unread(fields)?;
    let (mut target, mut rules) = (Target::default(), Overrides::default());
    let mut options: Fields = fields.or_default("options")?;
    refuse_other_samplers(&mut options)?;
    for (name, value) in options.0.iter().filter(|(_, value)| !value.is_null()) {
        let taken = match name.as_str() {
            "num_ctx" => overrides::count(value).map(|count| target.context = count.filter(|&count| count > 0)),
            "num_gpu" => overrides::count(value).map(|count| target.gpu_layers = count),
            _ => rules.set(name, value),
        };
        if let Err(Unusable::ShouldBe(kind)) = taken {
            return Err(Failure::bad_request(format!("the option {name} should be {kind}")));
        }
    }
    let name = service.catalog.name_or_only(fields.text("model")?.or(fields.text("name")?)).await?;
    Ok((Target { name, keep_alive: fields.take("keep_alive")?, ..target }, rules))
}

fn timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true)
}

fn line(value: &Value) -> String {
    format!("{value}\n")
}
