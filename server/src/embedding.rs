//! A request for embeddings, in terms of no protocol.

use std::collections::VecDeque;

use onecopy::Pooling;
use serde_json::Value;

use crate::admission::{Admitted, Preparation, Target};
use crate::failure::{Failure, Outcome};
use crate::http::body::Arrival;
use crate::pool::{Lease, Submission, Update};
use crate::service::Service;

/// This is OpenAI's limit too.
const MAX_INPUTS: usize = 2048;

/// Reads a text or a list of them. Token ids would be OpenAI's and not the model's, so they are refused.
pub fn inputs(value: Value) -> Outcome<Vec<String>> {
    let one = |value| match value {
        Value::String(text) => Ok(text),
        _ => Err(Failure::bad_request(
            "input should be text or a list of texts, not token ids; in LangChain, set check_embedding_ctx_length=False",
        )),
    };
    match value {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) if items.len() > MAX_INPUTS && items[0].is_string() => {
            Err(Failure::bad_request(format!("input has {} items; the most is {MAX_INPUTS}", items.len())))
        }
        Value::Array(items) => items.into_iter().map(one).collect(),
        value => Ok(vec![one(value)?]),
    }
}

pub struct EmbeddingRequest {
    pub target: Target,
    pub inputs: Vec<String>,
    /// Whether an input that is too long is cut, and not refused.
    pub truncates: bool,
    /// How many of the first dimensions to keep.
    pub dimensions: Option<usize>,
    pub normalises: bool,
}

pub struct Embeddings {
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
    pub request: Admitted,
}

impl EmbeddingRequest {
    pub async fn embed(self, service: &Service, arrival: Arrival) -> Outcome<Embeddings> {
        let Self { target, inputs, truncates, dimensions, normalises } = self;
        let prepare = move |loaded: &Lease| {
            loaded.warn_if_unwritable(&inputs);
            let inputs = Vec::from_iter(inputs.iter().map(|text| loaded.tokenizer.encode_for_embedding(text)));
            let (longest, context) = (inputs.iter().map(Vec::len).max().unwrap_or(0), loaded.context());
            if let Some(tokens) = loaded.context_to_ask_for(&context, longest, 0, truncates) {
                return Ok(Preparation::Crowded(tokens));
            }
            let fitted = |(index, tokens)| fitted(loaded, context.tokens(), index, tokens, truncates);
            inputs.into_iter().enumerate().map(fitted).collect::<Outcome<Vec<_>>>().map(Preparation::Ready)
        };
        let (request, lease, inputs) = target.admit_and_prepare(service, arrival, prepare).await?;
        let tokens = inputs.iter().map(Vec::len).sum();
        let pooling = lease.model.pooling().unwrap_or(Pooling::Last);

        // Only a few are handed over at a time, so that other clients' requests get in between.
        let (mut unsent, mut sent, mut vectors) = (inputs.into_iter(), VecDeque::new(), Vec::new());
        loop {
            let more = unsent.by_ref().take(service.pool.parallel() - sent.len());
            sent.extend(more.map(|tokens| lease.submit(Submission::Embed(tokens, pooling))));
            let Some(updates) = sent.front_mut() else { return Ok(Embeddings { vectors, tokens, request }) };
            match updates.next().await? {
                Update::Embedding(vector) => vectors.push(shaped(vector, dimensions, normalises)?),
                Update::Finished(_) => drop(sent.pop_front()),
                Update::Text(_) | Update::Logprobs(_) => {}
            }
        }
    }
}

fn fitted(loaded: &Lease, most: usize, index: usize, mut tokens: Vec<u32>, truncates: bool) -> Outcome<Vec<u32>> {
    match tokens.len() {
        0 => return Err(Failure::bad_request(format!("input {index} is empty"))),
        count if count <= most => {}
        count if truncates => {
            // A closing EOS stays, since its state is the embedding.
            let closing = usize::from(loaded.tokenizer.is_end(tokens[count - 1]));
            tokens.drain(most - closing..count - closing);
        }
        count => return Err(loaded.too_long(&format!("input {index}"), count, false)),
    }
    Ok(tokens)
}

fn shaped(mut vector: Vec<f32>, dimensions: Option<usize>, normalises: bool) -> Outcome<Vec<f32>> {
    match (dimensions, vector.len()) {
        (Some(asked), width) if asked > width => {
            return Err(Failure::bad_request(format!("dimensions is {asked}, and the model has {width}")));
        }
        (asked, width) => vector.truncate(asked.unwrap_or(width)),
    }
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    if normalises && length > 0.0 {
        vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    }
    Ok(vector)
}
