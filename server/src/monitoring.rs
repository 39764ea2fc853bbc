//! `/health`, and `/metrics` in Prometheus's text format.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::http::response::json_response;
use crate::metrics::BUCKETS;
use crate::pool::Loaded;
use crate::service::Service;

pub async fn health(State(service): State<Arc<Service>>) -> Response {
    match service.pool.fault() {
        None => json_response(&json!({ "status": "ok" })),
        Some(error) => {
            let body = json!({ "status": "device_lost", "error": error });
            (StatusCode::SERVICE_UNAVAILABLE, json_response(&body)).into_response()
        }
    }
}

struct Page(String);

impl Page {
    /// Each sample is what follows the name (a suffix, or labels) and a value.
    fn add(&mut self, name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (String, impl Display)>) {
        self.0 += &format!("# HELP onecopy_{name} {help}\n# TYPE onecopy_{name} {kind}\n");
        self.0.extend(samples.into_iter().map(|(labels, value)| format!("onecopy_{name}{labels} {value}\n")));
    }

    fn counter(&mut self, name: &str, help: &str, value: impl Display) {
        self.add(&format!("{name}_total"), "counter", help, [(String::new(), value)]);
    }

    fn gauge(&mut self, name: &str, help: &str, value: usize) {
        self.add(name, "gauge", help, [(String::new(), value)]);
    }
}

pub async fn metrics(State(service): State<Arc<Service>>) -> Response {
    let (totals, mut page) = (service.metrics.count(|totals| totals.clone()), Page(String::new()));
    let responses = totals.responses.iter();
    let responses = responses.map(|((route, status), n)| (format!(r#"{{route="{route}",status="{status}"}}"#), n));
    page.add("responses_total", "counter", "HTTP responses that were begun.", responses);
    page.counter("requests_cancelled", "Requests whose client left while a model had them.", totals.cancelled);
    page.counter("prompt_tokens", "Tokens in the prompts of finished requests.", totals.prompt_tokens);
    page.counter("prompt_tokens_reused", "Those of them that were already in a cache.", totals.reused_tokens);
    page.counter("generated_tokens", "Tokens written for finished requests.", totals.generated_tokens);
    page.counter("draft_tokens", "Tokens that were guessed for them.", totals.drafted_tokens);
    page.counter("draft_tokens_accepted", "Those that were right, and so saved a pass.", totals.accepted_tokens);
    page.counter("prefill_seconds", "Time that finished requests spent in prefill.", totals.prefill.as_secs_f64());
    page.counter("decode_seconds", "Time that finished requests spent in decode.", totals.decode.as_secs_f64());
    page.counter("model_loads", "Models that were loaded.", totals.loads);
    page.counter("device_faults", "Times that a device was lost or failed.", totals.faults);

    let bucket = |bound: f64| format!(r#"_bucket{{le="{}"}}"#, bound.to_string().replace("inf", "+Inf"));
    let buckets = BUCKETS.into_iter().map(bucket).zip(totals.waits.map(|count| count as f64));
    let whole =
        [("_sum".into(), totals.waited.as_secs_f64()), ("_count".into(), totals.waits[BUCKETS.len() - 1] as f64)];
    page.add("first_token_seconds", "histogram", "From a request's arrival to its first text.", buckets.chain(whole));

    page.gauge("healthy", "1 while /health answers 200.", service.pool.fault().is_none().into());
    let in_progress = service.queue_length - service.queue.available_permits();
    page.gauge("requests_in_progress", "Requests that have a place in the queue.", in_progress);
    page.gauge("requests_limit", "Places in the queue.", service.queue_length);
    page.gauge("body_bytes", "Memory that the bodies of requests in progress take.", service.bodies.bytes_in_use());
    let mut by_model = |name, help, value: fn(&Loaded) -> u64| {
        let label = |name: &str| name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let samples =
            service.pool.survey(|each| (format!(r#"{{model="{}"}}"#, label(&each.entry.name)), value(each.loaded)));
        page.add(name, "gauge", help, samples);
    };
    by_model("model_running", "Requests that a model is working on.", |loaded| {
        loaded.worker.occupancy.running.load(Ordering::Relaxed) as u64
    });
    by_model("model_waiting", "Requests that wait for a loaded model.", |loaded| {
        loaded.worker.occupancy.waiting.load(Ordering::Relaxed) as u64
    });
    by_model("model_gpu_bytes", "What a model holds on GPUs, its caches included.", |loaded| loaded.model.gpu_bytes());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0).into_response()
}
