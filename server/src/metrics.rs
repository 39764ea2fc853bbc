//! The counts of what the server has done.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use onecopy::Summary;

/// The upper bounds of the histogram of waits for a first token, in seconds.
pub const BUCKETS: [f64; 10] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, f64::INFINITY];

#[derive(Default)]
pub struct Metrics(Mutex<Totals>);

#[derive(Default, Clone)]
pub struct Totals {
    pub cancelled: u64,
    pub loads: u64,
    pub faults: u64,
    /// The count of responses for each route and status.
    pub responses: BTreeMap<(&'static str, u16), u64>,
    pub prompt_tokens: usize,
    pub reused_tokens: usize,
    pub generated_tokens: usize,
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    pub prefill: Duration,
    pub decode: Duration,
    /// How many first tokens came within each of [`BUCKETS`].
    pub waits: [u64; BUCKETS.len()],
    pub waited: Duration,
}

impl Metrics {
    pub fn count<T>(&self, count: impl FnOnce(&mut Totals) -> T) -> T {
        count(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn count_response(&self, route: &'static str, status: StatusCode) {
        self.count(|totals| *totals.responses.entry((route, status.as_u16())).or_default() += 1);
    }

    pub fn count_work(&self, summary: &Summary) {
        self.count(|totals| {
            totals.prompt_tokens += summary.prompt_tokens;
            totals.reused_tokens += summary.reused_tokens;
            totals.generated_tokens += summary.written.len();
            totals.drafted_tokens += summary.drafts.drafted;
            totals.accepted_tokens += summary.drafts.accepted;
            totals.prefill += summary.prefill;
            totals.decode += summary.decode;
        });
    }

    pub fn count_first_token(&self, wait: Duration) {
        self.count(|totals| {
            totals.waited += wait;
            let buckets = totals.waits.iter_mut().zip(BUCKETS);
            buckets.for_each(|(count, bound)| *count += u64::from(wait.as_secs_f64() <= bound));
        });
    }
}
