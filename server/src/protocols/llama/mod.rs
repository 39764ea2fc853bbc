//! llama-server's own API.

mod infill;
mod rerank;
mod tokens;

use axum::routing::post;
use serde_json::{Value, json};

use super::translation::Routes;
use crate::failure::{Failure, TOO_LONG};

pub fn routes() -> Routes {
    let own = [
        ("/infill", post(infill::infill)),
        ("/tokenize", post(tokens::tokenize)),
        ("/detokenize", post(tokens::detokenize)),
    ];
    // Cohere's clients use the last.
    let reranking = ["/rerank", "/reranking", "/v1/rerank", "/v1/reranking", "/v2/rerank"];
    own.into_iter().chain(reranking.map(|path| (path, post(rerank::rerank)))).collect()
}

pub fn error_body(failure: &Failure) -> Value {
    let kind = match failure.status.as_u16() {
        _ if failure.code == Some(TOO_LONG) => "exceed_context_size_error",
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        503 => "unavailable_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "code": failure.status.as_u16(), "message": failure.message, "type": kind } })
}
