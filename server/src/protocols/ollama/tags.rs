//! `/api/tags`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use axum::extract::State;
use axum::response::Response;
use onecopy::frontend;
use onecopy_store::catalog::Entry;
use onecopy_store::model::{Preview, family_number};
use serde_json::{Value, json};

use super::models::listed;
use super::timestamp;
use crate::failure::{Outcome, blocking};
use crate::http::response::{joined, json_response};
use crate::service::Service;

/// What the last listing found of each model, by its digest. Clients ask every few seconds, and a model's capabilities take
/// its whole vocabulary to find.
#[derive(Default)]
pub struct KnownTraits(Mutex<HashMap<String, Traits>>);

#[derive(Clone, Default)]
struct Traits {
    capabilities: Vec<&'static str>,
    model_context: Option<usize>,
    width: Option<usize>,
}

impl Traits {
    fn of(entry: &Entry, service: &Service) -> Option<Self> {
        let Preview { header, preset, .. } = entry.model.preview().ok()?;
        let chosen = service.pool.settings.chat_template.as_ref();
        Some(Self {
            capabilities: frontend::capabilities(&header, chosen, preset.template.as_deref()),
            model_context: frontend::model_context(&header).ok().or_else(|| family_number(&header, "context_length")),
            width: family_number(&header, "embedding_length"),
        })
    }
}

pub async fn tags(State(service): State<Arc<Service>>) -> Outcome<Response> {
    let entries = service.catalog.entries().await?;
    blocking(move || {
        let mut known = service.known_traits.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (earlier, mut models) = (std::mem::take(&mut *known), Vec::new());
        for entry in entries {
            let found = earlier.get(&entry.digest).cloned().or_else(|| Traits::of(&entry, &service));
            known.extend(found.clone().map(|traits| (entry.digest.clone(), traits)));
            models.push(tag(&entry, found.unwrap_or_default(), &service));
        }
        Ok(json_response(&json!({ "models": models })))
    })
    .await
}

fn tag(entry: &Entry, Traits { capabilities, model_context, width }: Traits, service: &Service) -> Value {
    let set = service.pool.usual_context(entry.model.preset()).map_or(usize::MAX, |usual| usual.tokens);
    let mut tag = listed(entry, entry.size);
    for (key, number) in [("context_length", model_context.map(|most| most.min(set))), ("embedding_length", width)] {
        number.inspect(|&number| tag["details"][key] = number.into());
    }
    joined(tag, json!({ "modified_at": timestamp(entry.modified), "capabilities": capabilities }))
}
