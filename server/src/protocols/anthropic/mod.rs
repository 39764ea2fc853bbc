//! Anthropic's Messages API.

mod blocks;
mod request;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use onecopy::frontend;
use serde_json::{Value, json};

use self::blocks::Blocks;
use self::request::Chat;
use super::sampling;
use super::translation::{Routes, respond};
use crate::conversation::{Conversation, Prompter};
use crate::failure::{Failure, Outcome};
use crate::http::body::Posted;
use crate::http::response::json_response;
use crate::service::Service;
use crate::vocabulary::{Vocabulary, with_vocabulary};

/// What every path of this protocol begins with.
pub const ROOT: &str = "/v1/messages";
/// On this code, Anthropic's library sends the whole conversation in the place of a thread.
const NO_THREADS: &str = "thread_unsupported_request";

pub fn routes() -> Routes {
    vec![(ROOT, post(create)), ("/v1/messages/count_tokens", post(count_tokens))]
}

pub fn error_body(failure: &Failure) -> Value {
    let kind = match failure.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let mut error = json!({ "type": kind, "message": failure.message });
    if failure.code == Some(NO_THREADS) {
        error["details"] = json!({ "error_code": NO_THREADS });
    }
    json!({ "type": "error", "error": error })
}

async fn create(State(service): State<Arc<Service>>, mut posted: Posted) -> Outcome<Response> {
    let fields = &mut posted.fields;
    let (Chat { prompt, form, calls_once }, streams) = (request::chat(fields)?, fields.or_default("stream")?);
    let mut conversation = sampling::conversation(&service, fields, vec![prompt]).await?;
    conversation.overrides.limit = sampling::limit(fields, &["max_tokens"], true)?;
    let blocks = Blocks::new(&conversation.target.name);
    respond(service, posted, Conversation { form, calls_once, streams_calls: streams, ..conversation }, blocks, streams)
        .await
}

async fn count_tokens(
    State(service): State<Arc<Service>>,
    Posted { mut fields, arrival }: Posted,
) -> Outcome<Response> {
    let (prompt, name) = (request::chat(&mut fields)?.prompt, sampling::target(&service, &mut fields).await?.name);
    let chosen = service.pool.settings.chat_template.clone();
    with_vocabulary(service, &name.clone(), arrival, move |Vocabulary { header, tokenizer }, preset| {
        let found = frontend::chat_template(header, tokenizer, chosen.as_ref(), preset.template.as_deref())?;
        let template = found.as_ref().map(|(template, _)| template);
        let encoded = Prompter { name: &name, preset, header, tokenizer, template, model: None }.encode(prompt)?;
        Ok(json_response(&json!({ "input_tokens": encoded.prompt.len() })))
    })
    .await
}
