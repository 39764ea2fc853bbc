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
use super::images::read_with;
use super::sampling;
use super::translation::{Routes, respond};
use crate::conversation::{Conversation, Prompter};
use crate::failure::{Failure, Outcome};
use crate::http::body::{Illustrated, Posted};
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

async fn create(State(service): State<Arc<Service>>, request: Illustrated) -> Outcome<Response> {
    let (mut posted, Chat { prompt, form, calls_once }) = read_with(request, request::chat).await?;
    let fields = &mut posted.fields;
    let streams = fields.or_default("stream")?;
    let mut conversation = sampling::conversation(&service, fields, vec![prompt]).await?;
    conversation.overrides.limit = sampling::limit(fields, &["max_tokens"], true)?;
    let blocks = Blocks::new(&conversation.target.name);
    respond(service, posted, Conversation { form, calls_once, streams_calls: streams, ..conversation }, blocks, streams)
        .await
}

async fn count_tokens(State(service): State<Arc<Service>>, request: Illustrated) -> Outcome<Response> {
    let (Posted { mut fields, arrival }, Chat { prompt, .. }) = read_with(request, request::chat).await?;
    let name = sampling::target(&service, &mut fields).await?.name;
    let (chosen, companions) = (service.pool.settings.chat_template.clone(), service.pool.companions.clone());
    with_vocabulary(service, &name.clone(), arrival, move |Vocabulary { header, tokenizer }, preset| {
        let found = frontend::chat_template(header, tokenizer, chosen.as_ref(), preset.template.as_deref())?;
        let template = found.as_ref().map(|(template, _)| template);
        // Agents count often, so the projector is opened only for a prompt that has images.
        let tokenizer = match prompt.images().is_empty() {
            true => tokenizer,
            false => &companions.vision_for(header, preset).tokenizer(tokenizer.clone(), header)?,
        };
        let encoded = Prompter { name: &name, preset, header, tokenizer, template, model: None }.encode(prompt)?;
        Ok(json_response(&json!({ "input_tokens": encoded.prompt.len() })))
    })
    .await
}
