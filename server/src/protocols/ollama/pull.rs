//! `/api/pull`.

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use onecopy_store::catalog::{self, Entry};
use onecopy_store::model::StoreKind;
use onecopy_store::{Event, Observer};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{STREAM_TYPE, error_body, line, model_name};
use crate::failure::{Failure, Outcome};
use crate::http::body::Posted;
use crate::http::response::{json_response, stream_response};
use crate::service::Service;

/// Lines of progress that may wait for a client before the download does.
const BACKLOG: usize = 64;

pub async fn pull(State(service): State<Arc<Service>>, Posted { mut fields, .. }: Posted) -> Outcome<Response> {
    let (name, streams) = (model_name(&mut fields)?, fields.take("stream")?.unwrap_or(true));
    drop(fields);
    let (sender, mut lines) = mpsc::channel::<Outcome<Value>>(BACKLOG);
    match service.catalog.find_weights(&name).await {
        // Only our own copies are updated, and not one to which the operator gave a name.
        Ok((entry, weights)) if entry.store != StoreKind::Cache || service.catalog.is_operators(&weights) => {
            for progress in [status("pulling manifest"), whole(&entry), status("success")] {
                let _ = sender.try_send(Ok(progress));
            }
            drop(sender);
        }
        Err(failure) if service.catalog.is_named_by_operator(&name) => return Err(failure),
        found => {
            let before = found.ok().map(|(entry, _)| entry.digest);
            let places = (service.join_queue()?, service.pulls.clone().acquire_owned().await);
            tokio::task::spawn_blocking(move || {
                let (_places, progress) = (places, sender.clone());
                // A client that leaves cancels the download. What has arrived is kept for the next.
                let observer =
                    Observer::new(move |event| match line_of(event).map(|line| progress.blocking_send(Ok(line))) {
                        Some(Err(_)) => ControlFlow::Break(()),
                        _ => ControlFlow::Continue(()),
                    });
                let ending = match catalog::pull(&service.catalog.environment, &name, &observer) {
                    Ok(entry) if before.as_ref() == Some(&entry.digest) => {
                        vec![Ok(whole(&entry)), Ok(status("success"))]
                    }
                    Ok(_) => vec![Ok(status("success"))],
                    Err(error) => vec![Err(error.into())],
                };
                let _ = ending.into_iter().try_for_each(|line| sender.blocking_send(line));
            });
        }
    }

    let mut last = lines.recv().await.unwrap_or_else(|| Err(Failure::internal("the download did not begin")))?;
    if streams {
        let all = stream::iter([Ok(last)]).chain(stream::poll_fn(move |context| lines.poll_recv(context)));
        let written = all.map(|each| line(&each.unwrap_or_else(|failure| error_body(&failure))));
        return Ok(stream_response(STREAM_TYPE, written));
    }
    while let Some(next) = lines.recv().await {
        last = next?;
    }
    Ok(json_response(&last))
}

fn status(text: &str) -> Value {
    json!({ "status": text })
}

/// The progress of a model that needed no download. Clients wait for a `total` and a `completed`.
fn whole(entry: &Entry) -> Value {
    let (status, digest) = (format!("pulling {:.12}", entry.digest), format!("sha256:{}", entry.digest));
    json!({ "status": status, "digest": digest, "total": entry.size, "completed": entry.size })
}

/// Ollama's line of progress for an event, if it has one.
fn line_of(event: Event<'_>) -> Option<Value> {
    match event {
        Event::Notice(text) | Event::Status(text) => Some(status(text)),
        // A client that does not stream sees only the last line, so the operator is told too.
        Event::Warning(text) => {
            log::warn!("{text}");
            Some(status(&format!("warning: {text}")))
        }
        Event::Advanced { status, digest: Some(digest), completed, total } => {
            Some(json!({ "status": status, "digest": digest, "total": total, "completed": completed }))
        }
        Event::Advanced { status, digest: None, completed, total } => {
            Some(json!({ "status": status, "total": total, "completed": completed }))
        }
        Event::Started { .. } | Event::Resumed { .. } | Event::Ended => None,
    }
}
