//! Responses of JSON, whole or streamed.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde_json::Value;

use crate::failure::Failure;

/// Adds the fields of the object `more` to `object`.
pub fn joined(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

pub fn json_response(value: &impl serde::Serialize) -> Response {
    match serde_json::to_vec(value) {
        Ok(bytes) => ([(header::CONTENT_TYPE, "application/json; charset=utf-8")], bytes).into_response(),
        Err(error) => Failure::internal(format!("cannot write the answer: {error}")).into_response(),
    }
}

pub fn stream_response(content_type: &'static str, parts: impl Stream<Item = String> + Send + 'static) -> Response {
    // The last header tells nginx not to gather the parts.
    let headers = [("content-type", content_type), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(parts.map(Ok::<_, Infallible>))).into_response()
}
