//! OpenAI's API.

mod chunks;
mod completions;
mod responses;

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use base64::Engine;
use serde::Serialize;
use serde_json::{Value, json};

use super::sampling::target;
use super::translation::Routes;
use crate::embedding::{self, EmbeddingRequest};
use crate::failure::{Failure, Outcome, blocking};
use crate::http::body::Posted;
use crate::http::response::json_response;
use crate::service::Service;

/// What every path of this protocol begins with.
pub const ROOT: &str = "/v1";

pub fn routes() -> Routes {
    vec![
        ("/v1/models", get(models)),
        ("/v1/models/{*name}", get(model)),
        ("/v1/chat/completions", post(completions::chat)),
        ("/v1/completions", post(completions::complete)),
        ("/v1/responses", post(responses::create)),
        ("/v1/embeddings", post(embeddings)),
    ]
}

pub fn error_body(failure: &Failure) -> Value {
    let kind = match failure.status {
        StatusCode::NOT_FOUND => "not_found_error",
        status if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": failure.message, "type": kind, "param": null, "code": failure.code } })
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

fn listed(name: &str, modified: SystemTime) -> Value {
    let owner = name.rsplit('/').nth(1).unwrap_or("library");
    json!({ "id": name, "object": "model", "created": unix_seconds(modified), "owned_by": owner })
}

async fn models(State(service): State<Arc<Service>>) -> Outcome<Response> {
    let models: Value = service.catalog.entries().await?.iter().map(|each| listed(&each.name, each.modified)).collect();
    Ok(json_response(&json!({ "object": "list", "data": models })))
}

async fn model(State(service): State<Arc<Service>>, uri: Uri) -> Outcome<Response> {
    let name = percent_encoding::percent_decode_str(uri.path().trim_start_matches("/v1/models/")).decode_utf8_lossy();
    Ok(json_response(&listed(&name, service.catalog.find(&name).await?.modified)))
}

#[derive(Serialize)]
struct Embedded {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Numbers(Vec<f32>),
    /// This encodes the bytes of little-endian `f32` values.
    Base64(String),
}

async fn embeddings(State(service): State<Arc<Service>>, Posted { mut fields, arrival }: Posted) -> Outcome<Response> {
    let encode: fn(Vec<f32>) -> Vector = match fields.text("encoding_format")?.as_deref() {
        None | Some("float") => Vector::Numbers,
        Some("base64") => |vector| {
            let bytes: Vec<_> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
            Vector::Base64(base64::engine::general_purpose::STANDARD.encode(bytes))
        },
        Some(_) => return Err(Failure::bad_request("encoding_format should be float or base64")),
    };
    let (target, inputs) = (target(&service, &mut fields).await?, embedding::inputs(fields.or_default("input")?)?);
    if inputs.is_empty() {
        return Err(Failure::bad_request("input is required"));
    }
    let (model, dimensions) = (target.name.clone(), fields.take("dimensions")?.map(std::num::NonZero::<usize>::get));
    let truncates = fields.or_default("truncate")?;
    let done =
        EmbeddingRequest { target, inputs, truncates, dimensions, normalises: true }.embed(&service, arrival).await?;
    blocking(move || {
        let item = |(index, vector)| Item { object: "embedding", index, embedding: encode(vector) };
        let usage = json!({ "prompt_tokens": done.tokens, "total_tokens": done.tokens });
        let data = done.vectors.into_iter().enumerate().map(item).collect();
        Ok(json_response(&Embedded { object: "list", data, model, usage }))
    })
    .await
}
