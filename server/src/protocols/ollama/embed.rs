//! `/api/embed`, and the older `/api/embeddings`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde_json::Value;

use super::target;
use crate::embedding::{self, EmbeddingRequest};
use crate::failure::{Outcome, blocking};
use crate::http::body::Posted;
use crate::http::response::json_response;
use crate::service::Service;

#[derive(Serialize)]
struct Embedded {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u128,
    load_duration: u128,
    prompt_eval_count: usize,
}

pub async fn embed(State(service): State<Arc<Service>>, Posted { mut fields, arrival }: Posted) -> Outcome<Response> {
    let (target, _) = target(&service, &mut fields).await?;
    let model = target.name.clone();
    // An empty text only loads the model.
    let input = fields.take::<Value>("input")?.filter(|input| input != "").unwrap_or_default();
    let request = EmbeddingRequest {
        target,
        inputs: embedding::inputs(input)?,
        truncates: fields.or_default("truncate")?,
        dimensions: fields.take("dimensions")?.filter(|&dimensions| dimensions > 0),
        normalises: true,
    };
    let done = request.embed(&service, arrival).await?;
    let embedded = Embedded {
        model,
        embeddings: done.vectors,
        total_duration: done.request.total_time().as_nanos(),
        load_duration: done.request.load_time.as_nanos(),
        prompt_eval_count: done.tokens,
    };
    blocking(move || Ok(json_response(&embedded))).await
}

pub async fn embed_one(
    State(service): State<Arc<Service>>,
    Posted { mut fields, arrival }: Posted,
) -> Outcome<Response> {
    let (target, _) = target(&service, &mut fields).await?;
    let inputs = fields.text("prompt")?.into_iter().collect();
    let truncates = fields.or_default("truncate")?;
    let request = EmbeddingRequest { target, inputs, truncates, dimensions: None, normalises: false };
    let vector = request.embed(&service, arrival).await?.vectors.pop().unwrap_or_default();
    Ok(json_response(&BTreeMap::from([("embedding", vector)])))
}
