//! Log-probabilities as requests ask for them, and in the shapes that answers give them.

use serde_json::{Map, Value, json};

use crate::conversation::{Candidate, Scored};
use crate::failure::{Failure, Outcome};
use crate::http::fields::Fields;
use crate::http::response::joined;

/// How many of the likeliest tokens are asked for, by `logprobs`, `top_logprobs` or llama-server's `n_probs`. Only in
/// OpenAI's completions, where `zero_asks`, does a count of 0 ask for the sampled token's.
pub fn asked(fields: &mut Fields, zero_asks: bool) -> Outcome<Option<usize>> {
    let top = fields.take::<usize>("top_logprobs")?.max(fields.take("n_probs")?).filter(|&top| top > 0);
    Ok(match fields.or_default("logprobs")? {
        Value::Null => top,
        Value::Bool(asks) => asks.then(|| top.unwrap_or(0)),
        count => {
            let count =
                count.as_u64().ok_or_else(|| Failure::bad_request("logprobs should be true, false or a count"))?;
            top.or((count > 0 || zero_asks).then_some(count as usize))
        }
    })
}

/// An entry for each token but an end token, as in OpenAI's chats and in Ollama.
pub fn listed(tokens: &[Scored]) -> Vec<Value> {
    entries(tokens, |_| json!({}))
}

/// As [`listed`], and each token also has the fields that `more` gives.
pub fn entries(tokens: &[Scored], more: fn(&Candidate) -> Value) -> Vec<Value> {
    let entry = |token: &Candidate| {
        let text = String::from_utf8_lossy(&token.bytes);
        joined(more(token), json!({ "token": text, "logprob": token.logprob, "bytes": token.bytes }))
    };
    let with_top = |Scored { token, top, .. }: &Scored| {
        joined(entry(token), json!({ "top_logprobs": Value::from_iter(top.iter().map(entry)) }))
    };
    tokens.iter().filter(|scored| !scored.is_end).map(with_top).collect()
}

/// A list for each field, as in OpenAI's completions. An end token is among them, since evaluations count from the end.
pub fn columns(tokens: &[Scored]) -> Value {
    // Parts of characters would otherwise be one key.
    let name = |token: &Candidate| match str::from_utf8(&token.bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => token.bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}")),
    };
    let top = |scored: &Scored| {
        let mut likeliest = Map::new();
        for token in scored.top.iter().chain([&scored.token]) {
            likeliest.entry(name(token)).or_insert(token.logprob.into());
        }
        scored.token.logprob.map(|_| likeliest).into()
    };
    let column = |field: &dyn Fn(&Scored) -> Value| tokens.iter().map(field).collect::<Value>();
    Value::from_iter([
        ("tokens", column(&|scored| name(&scored.token).into())),
        ("token_logprobs", column(&|scored| scored.token.logprob.into())),
        ("top_logprobs", column(&top)),
        ("text_offset", column(&|scored| scored.offset.into())),
    ])
}
