//! The lines of progress with which a pull or a creation answers.

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::response::Response;
use futures_util::{StreamExt, stream};
use onecopy_store::{Event, Observer};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{STREAM_TYPE, error_body, line};
use crate::failure::{Failure, Outcome};
use crate::http::response::{json_response, stream_response};
use crate::service::Service;

/// Lines of progress that may wait for a client before the work does.
const BACKLOG: usize = 64;

pub struct Progress(mpsc::Receiver<Outcome<Value>>);

impl Progress {
    /// The progress of work that needed no doing. `success` follows these few `lines`.
    pub fn done(lines: Vec<Value>) -> Self {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        lines.into_iter().chain([status("success")]).for_each(|line| drop(sender.try_send(Ok(line))));
        Self(receiver)
    }

    /// Does `work` on another thread, when it is its turn. `success` follows the line that it may give.
    pub async fn of(
        service: Arc<Service>,
        work: impl FnOnce(&Service, &Observer) -> Outcome<Option<Value>> + Send + 'static,
    ) -> Outcome<Self> {
        let places = (service.join_queue()?, service.transfers.clone().acquire_owned().await);
        let (sender, receiver) = mpsc::channel(BACKLOG);
        tokio::task::spawn_blocking(move || {
            let (_places, progress) = (places, sender.clone());
            // A client that leaves cancels the work. What has been downloaded is kept for the next.
            let observer =
                Observer::new(move |event| match line_of(event).map(|line| progress.blocking_send(Ok(line))) {
                    Some(Err(_)) => ControlFlow::Break(()),
                    _ => ControlFlow::Continue(()),
                });
            let ending = match work(&service, &observer) {
                Ok(last) => last.into_iter().chain([status("success")]).map(Ok).collect(),
                Err(failure) => vec![Err(failure)],
            };
            let _ = ending.into_iter().try_for_each(|line| sender.blocking_send(line));
        });
        Ok(Self(receiver))
    }

    /// Every line, or else the last. A failure before the first has its own status.
    pub async fn respond(self, streams: bool) -> Outcome<Response> {
        let Self(mut lines) = self;
        let mut last = lines.recv().await.unwrap_or_else(|| Err(Failure::internal("the work did not begin")))?;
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
}

pub fn status(text: &str) -> Value {
    json!({ "status": text })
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
