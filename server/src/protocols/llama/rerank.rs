//! Reranking, in Jina's form, which is also Cohere's, or in that of Hugging Face's Text Embeddings Inference.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::embedding::RerankRequest;
use crate::failure::{Failure, Outcome, blocking};
use crate::http::body::Posted;
use crate::http::response::{joined, json_response};
use crate::protocols::sampling::target;
use crate::service::Service;

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"a document should be a text, or {"text": ...}"#)]
enum Document {
    Text(String),
    Object { text: String },
}

pub async fn rerank(State(service): State<Arc<Service>>, Posted { mut fields, arrival }: Posted) -> Outcome<Response> {
    fields.refuse("rank_fields", "send each document as one text")?;
    fields.refuse("max_tokens_per_doc", r#"set "truncate": true to cut what does not fit"#)?;
    fields.refuse("truncate_prompt_tokens", r#"set "truncate": true to cut what does not fit"#)?;
    fields.refuse("max_chunks_per_doc", "split the documents before sending them")?;
    fields.refuse("instruction", "the model's own is used")?;
    if fields.text("truncation_direction")?.is_some_and(|side| !side.eq_ignore_ascii_case("right")) {
        return Err(Failure::bad_request("truncation_direction should be right"));
    }
    let (is_jina, documents): (_, Vec<Document>) = match (fields.take("documents")?, fields.take("texts")?) {
        (Some(documents), _) => (true, documents),
        (None, Some(texts)) => (false, texts),
        (None, None) => return Err(Failure::bad_request("documents is required")),
    };
    let documents =
        Vec::from_iter(documents.into_iter().map(|(Document::Text(text) | Document::Object { text })| text));
    // Cohere's and vLLM's clients send 0 for all.
    let most = fields.take("top_n")?.filter(|&most| most > 0).unwrap_or(usize::MAX);
    let returns_texts = fields.or_default(if is_jina { "return_documents" } else { "return_text" })?;
    let (texts, is_raw) =
        (if returns_texts { documents.clone() } else { Vec::new() }, fields.take::<bool>("raw_scores")?);
    let (query, truncates) = (fields.required_text("query")?, fields.or_default("truncate")?);
    let target = target(&service, &mut fields).await?;
    let model = target.name.clone();
    let scores = RerankRequest { target, query, documents, truncates }.rank(&service, arrival).await?;

    blocking(move || {
        let mut ranked = Vec::from_iter(scores.log_odds.into_iter().enumerate());
        ranked.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        let result = |(index, log_odds): (usize, f32)| {
            // The default is llama-server's, so that a threshold which was chosen there still holds.
            let log_odds = f64::from(log_odds);
            let score = if is_raw.unwrap_or(!scores.is_yes_or_no) { log_odds } else { 1.0 / (1.0 + (-log_odds).exp()) };
            let text = texts.get(index).map_or(json!({}), |text| json!({ "text": text }));
            match (is_jina, returns_texts) {
                (true, true) => json!({ "index": index, "relevance_score": score, "document": text }),
                (true, false) => json!({ "index": index, "relevance_score": score }),
                (false, _) => joined(json!({ "index": index, "score": score }), text),
            }
        };
        let results: Value = ranked.into_iter().take(most).map(result).collect();
        let usage = json!({ "prompt_tokens": scores.tokens, "total_tokens": scores.tokens });
        Ok(json_response(&match is_jina {
            true => json!({ "model": model, "object": "list", "usage": usage, "results": results }),
            false => results,
        }))
    })
    .await
}
