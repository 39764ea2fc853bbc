//! `/api/pull`.

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use onecopy_store::{Event, Observer, catalog};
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
    match service.catalog.find(&name).await {
        Ok(entry) => {
            let (status, digest) = (format!("pulling {:.12}", entry.digest), format!("sha256:{}", entry.digest));
            let whole = json!({ "status": status, "digest": digest, "total": entry.size, "completed": entry.size });
            for progress in [json!({ "status": "pulling manifest" }), whole, json!({ "status": "success" })] {
                let _ = sender.try_send(Ok(progress));
            }
            drop(sender);
        }
        Err(failure) if service.catalog.is_named_by_operator(&name) => return Err(failure),
        Err(_) => {
            let places = (service.join_queue()?, service.pulls.clone().acquire_owned().await);
            tokio::task::spawn_blocking(move || {
                let (_places, progress) = (places, sender.clone());
                // A client that leaves cancels the download. What has arrived is kept for the next.
                let observer =
                    Observer::new(move |event| match line_of(event).map(|line| progress.blocking_send(Ok(line))) {
                        Some(Err(_)) => ControlFlow::Break(()),
                        _ => ControlFlow::Continue(()),
                    });
                if let Err(error) = catalog::pull(&service.catalog.environment, &name, &observer) {
                    let _ = sender.blocking_send(Err(error.into()));
                }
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

/// Ollama's line of progress for an event, if it has one.
fn line_of(event: Event<'_>) -> Option<Value> {
    match event {
        Event::Notice(status) | Event::Status(status) => Some(json!({ "status": status })),
        Event::Advanced { status, digest: Some(digest), completed, total } => {
            Some(json!({ "status": status, "digest": digest, "total": total, "completed": completed }))
        }
        Event::Advanced { status, digest: None, completed, total } => {
            Some(json!({ "status": status, "total": total, "completed": completed }))
        }
        Event::Started { .. } | Event::Resumed { .. } | Event::Ended => None,
    }
}
