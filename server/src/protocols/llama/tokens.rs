//! `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use onecopy::Tokenizer;
use serde::Serialize;
use serde_json::json;

use crate::failure::{Failure, Outcome};
use crate::http::body::Posted;
use crate::http::response::json_response;
use crate::protocols::sampling::target;
use crate::service::Service;
use crate::vocabulary::{Vocabulary, markers, with_vocabulary};

/// A text may have millions of tokens, so the answer is not built of `Value`s.
#[derive(Serialize)]
struct Tokens<T> {
    tokens: Vec<T>,
}

#[derive(Serialize)]
struct Spelled<'a> {
    id: u32,
    piece: Piece<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Piece<'a> {
    Text(&'a str),
    /// This is a part of a character.
    Bytes(&'a [u8]),
}

pub async fn tokenize(
    State(service): State<Arc<Service>>,
    Posted { mut fields, arrival }: Posted,
) -> Outcome<Response> {
    let (content, with_pieces): (String, bool) = (fields.or_default("content")?, fields.or_default("with_pieces")?);
    let (adds_special, parses_special) =
        (fields.or_default("add_special")?, fields.take("parse_special")?.unwrap_or(true));
    let name = target(&service, &mut fields).await?.name;
    with_vocabulary(service, &name, arrival, move |Vocabulary { tokenizer, .. }, _| {
        let tokens = encode(tokenizer, &content, adds_special, parses_special);
        if !with_pieces {
            return Ok(json_response(&Tokens { tokens }));
        }
        let piece = |bytes| str::from_utf8(bytes).map_or(Piece::Bytes(bytes), Piece::Text);
        let spelled = tokens.into_iter().map(|id| Spelled { id, piece: piece(tokenizer.spelled_piece(id)) });
        Ok(json_response(&Tokens { tokens: spelled.collect() }))
    })
    .await
}

fn encode(tokenizer: &Tokenizer, text: &str, adds_special: bool, parses_special: bool) -> Vec<u32> {
    let [opening, closing] = markers(tokenizer);
    let mut tokens = if parses_special { tokenizer.encode(text) } else { tokenizer.encode_plain(text) };
    // A prompt gets its BOS unless it spells one.
    if parses_special && !text.as_bytes().starts_with(&tokenizer.decode(&opening)) {
        tokens.drain(..opening.len());
    }
    if adds_special { [opening, tokens, closing].concat() } else { tokens }
}

pub async fn detokenize(
    State(service): State<Arc<Service>>,
    Posted { mut fields, arrival }: Posted,
) -> Outcome<Response> {
    let (tokens, name): (Vec<u32>, _) = (fields.or_default("tokens")?, target(&service, &mut fields).await?.name);
    with_vocabulary(service, &name, arrival, move |Vocabulary { tokenizer, .. }, _| {
        match tokens.iter().find(|&&id| id as usize >= tokenizer.len()) {
            Some(id) => {
                Err(Failure::bad_request(format!("there is no token {id}; the vocabulary has {}", tokenizer.len())))
            }
            None => Ok(json_response(&json!({ "content": String::from_utf8_lossy(&tokenizer.decode(&tokens)) }))),
        }
    })
    .await
}
