//! Requests for embeddings and for a reranker's scores, in terms of no protocol.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use onecopy::Pooling;
use serde_json::Value;

use crate::admission::{Admitted, Preparation, Target};
use crate::failure::{Failure, Outcome};
use crate::http::body::Arrival;
use crate::pool::{Lease, Submission, Update};
use crate::service::Service;
use crate::vocabulary::markers;

/// This is OpenAI's limit too.
const MAX_INPUTS: usize = 2048;
/// The query is read again with each document, so its bytes are counted that often.
const MAX_QUERY_BYTES: usize = 16 << 20;
/// Only about two passes of texts are handed over at a time, so that other clients' requests get in between.
const HANDED_TEXTS: usize = 64;
const HANDED_TOKENS: usize = 2048;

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

pub struct RerankRequest {
    pub target: Target,
    pub query: String,
    pub documents: Vec<String>,
    /// Whether a document that is too long is cut, and not refused.
    pub truncates: bool,
}

pub struct Scores {
    /// The log-odds that each document answers the query.
    pub log_odds: Vec<f32>,
    /// Whether the model chose between "yes" and "no", as Qwen3's does.
    pub is_yes_or_no: bool,
    pub tokens: usize,
}

/// The tokens of one input, and those of them that may be cut, which leaves its markers and any query.
type Input = (Vec<u32>, Range<usize>);

impl EmbeddingRequest {
    pub async fn embed(self, service: &Service, arrival: Arrival) -> Outcome<Embeddings> {
        let Self { target, inputs, truncates, dimensions, normalises } = self;
        let name = target.name.clone();
        let prepare = move |loaded: &Lease| {
            if loaded.model.pooling() == Some(Pooling::Rank) && !inputs.is_empty() {
                return Err(Failure::bad_request(format!(
                    "{name} is a reranker, and makes no embeddings; use /v1/rerank"
                )));
            }
            loaded.warn_if_unwritable(&inputs);
            let [opening, closing] = markers(&loaded.tokenizer).map(|tokens| tokens.len());
            let encode = |text: &String| {
                let tokens = loaded.tokenizer.encode_for_embedding(text);
                let own = opening..tokens.len() - closing;
                (tokens, own)
            };
            fitted(loaded, "input", inputs.iter().map(encode).collect(), truncates)
        };
        let (request, lease, inputs) = target.admit_and_prepare(service, arrival, prepare).await?;
        let tokens = inputs.iter().map(Vec::len).sum();
        let vectors = vectors(service, &lease, inputs, |vector| shaped(vector, dimensions, normalises)).await?;
        Ok(Embeddings { vectors, tokens, request })
    }
}

impl RerankRequest {
    pub async fn rank(self, service: &Service, arrival: Arrival) -> Outcome<Scores> {
        let Self { target, query, documents, truncates } = self;
        let (name, count) = (target.name.clone(), documents.len());
        if count > MAX_INPUTS {
            return Err(Failure::bad_request(format!("there are {count} documents; the most is {MAX_INPUTS}")));
        }
        if query.len() * count > MAX_QUERY_BYTES {
            let most = MAX_QUERY_BYTES / count;
            return Err(Failure::bad_request(format!(
                "query is too long: with {count} documents, the most is {most} bytes"
            )));
        }
        let prepare = move |loaded: &Lease| {
            if loaded.model.pooling() != Some(Pooling::Rank) {
                let hint = "a file of one that lacks its classifier is not either, so name its checkpoint";
                return Err(Failure::bad_request(format!(
                    "{name} is not a reranker; {hint}, such as Qwen/Qwen3-Reranker-0.6B"
                )));
            }
            loaded.warn_if_unwritable(&documents);
            let pairs = documents.iter().map(|document| loaded.tokenizer.encode_pair(&query, document));
            fitted(
                loaded,
                "the query with document",
                pairs.map(|pair| (pair.tokens, pair.document)).collect(),
                truncates,
            )
        };
        let (_request, lease, inputs) = target.admit_and_prepare(service, arrival, prepare).await?;
        let (metadata, tokens) = (lease.model.header().metadata(), inputs.iter().map(Vec::len).sum());
        let family: &str = metadata.get("general.architecture").ok().flatten().unwrap_or_default();
        let labels = metadata.get::<Vec<&str>>(&format!("{family}.classifier.output_labels"));
        let is_yes_or_no = matches!(labels, Ok(Some(labels)) if labels.len() == 2);
        Ok(Scores { log_odds: vectors(service, &lease, inputs, Ok).await?.concat(), is_yes_or_no, tokens })
    }
}

/// Cuts or refuses the inputs that are too long. `what` names one, before its index.
fn fitted(loaded: &Lease, what: &str, inputs: Vec<Input>, truncates: bool) -> Outcome<Preparation<Vec<Vec<u32>>>> {
    let (longest, context) = (inputs.iter().map(|(tokens, _)| tokens.len()).max().unwrap_or(0), loaded.context());
    if let Some(tokens) = loaded.context_to_ask_for(&context, longest, 0, truncates) {
        return Ok(Preparation::Crowded(tokens));
    }
    let fit = |(index, (mut tokens, own)): (usize, Input)| {
        let excess = tokens.len().saturating_sub(context.tokens());
        let can_cut = excess < own.len();
        if tokens.is_empty() {
            return Err(Failure::bad_request(format!("{what} {index} is empty")));
        }
        if excess > 0 && !(truncates && can_cut) {
            return Err(loaded.too_long(&format!("{what} {index}"), tokens.len(), can_cut));
        }
        tokens.drain(own.end - excess..own.end);
        Ok(tokens)
    };
    inputs.into_iter().enumerate().map(fit).collect::<Outcome<_>>().map(Preparation::Ready)
}

/// Each input's vector, as `finish` leaves it.
async fn vectors(
    service: &Service,
    lease: &Arc<Lease>,
    inputs: Vec<Vec<u32>>,
    finish: impl Fn(Vec<f32>) -> Outcome<Vec<f32>>,
) -> Outcome<Vec<Vec<f32>>> {
    let pooling = lease.model.pooling().unwrap_or(Pooling::Last);
    let (mut unsent, mut sent, mut handed, mut vectors) = (inputs.into_iter(), VecDeque::new(), 0, Vec::new());
    loop {
        while (sent.len() < service.pool.parallel() || sent.len() < HANDED_TEXTS && handed < HANDED_TOKENS)
            && let Some(tokens) = unsent.next()
        {
            handed += tokens.len();
            sent.push_back((tokens.len(), lease.submit(Submission::Embed(tokens, pooling))));
        }
        let Some((tokens, mut updates)) = sent.pop_front() else { return Ok(vectors) };
        loop {
            match updates.next().await? {
                Update::Embedding(vector) => vectors.push(finish(vector)?),
                Update::Finished(_) => break,
                Update::Text(_) | Update::Logprobs(_) => {}
            }
        }
        handed -= tokens;
    }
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
