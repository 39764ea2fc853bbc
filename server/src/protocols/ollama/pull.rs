//! `/api/pull`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use onecopy_store::catalog::{self, Entry};
use onecopy_store::model::StoreKind;
use serde_json::{Value, json};

use super::model_name;
use super::progress::{Progress, status};
use crate::failure::Outcome;
use crate::http::body::Posted;
use crate::service::Service;

pub async fn pull(State(service): State<Arc<Service>>, Posted { mut fields, .. }: Posted) -> Outcome<Response> {
    let (name, streams) = (model_name(&mut fields)?, fields.take("stream")?.unwrap_or(true));
    drop(fields);
    let progress = match service.catalog.find_weights(&name).await {
        // Only our own downloads are updated, and not one to which the operator gave a name.
        Ok((entry, weights)) if entry.store != StoreKind::Cache || service.catalog.is_operators(&weights) => {
            Progress::done(vec![status("pulling manifest"), whole(&entry)])
        }
        Err(failure) if service.catalog.is_named_by_operator(&name) => return Err(failure),
        found => {
            let before = found.ok().map(|(entry, _)| entry.digest);
            Progress::of(service, move |service, observer| {
                let entry = catalog::pull(&service.catalog.environment, &name, observer)?;
                Ok((before.as_ref() == Some(&entry.digest)).then(|| whole(&entry)))
            })
            .await?
        }
    };
    progress.respond(streams).await
}

/// The progress of a model that needed no download. Clients wait for a `total` and a `completed`.
fn whole(entry: &Entry) -> Value {
    let (status, digest) = (format!("pulling {:.12}", entry.digest), format!("sha256:{}", entry.digest));
    json!({ "status": status, "digest": digest, "total": entry.size, "completed": entry.size })
}
