//! A scheduler on the fake runner, and all that its requests have been answered.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::task::Poll;

use super::fake::{Fake, LIMITS, next_token};
use super::{Event, EventKind, Limits, Request, RequestId, Requests, Summary};
use crate::program::{Batch, Input, Keeping};
use crate::sample::Draw;
use crate::synthetic::Shape;
use crate::{Error, ReplySplitter, Sampling, Tokenizer, testing};

static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::new(testing::with_text(&Shape::small("llama")).header().metadata()).unwrap());

pub struct Server {
    pub fake: Fake,
    pub requests: Requests,
    pub summaries: BTreeMap<RequestId, Summary>,
    pub failures: BTreeMap<RequestId, Error>,
    pub embeddings: Vec<Vec<f32>>,
}

pub fn request(prompt: &[u32], limit: usize) -> Request {
    let mut request = Request::new(prompt.to_vec(), ReplySplitter::raw(&TOKENIZER));
    request.limit = limit;
    request
}

/// What the fake model generates.
pub fn expected(prompt: &[u32], limit: usize) -> Vec<u32> {
    let mut text = prompt.to_vec();
    (0..limit).for_each(|_| text.push(next_token(&text, &Draw::after(Sampling::default(), &text, 0))));
    text.split_off(prompt.len())
}

/// A text of `len` tokens that has no block in common with another `topic`'s.
pub fn text(topic: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| 3 + (topic * 7 + at * (topic + 1)) % 330).collect()
}

impl Server {
    pub fn new(keepings: &[Keeping], slots: usize) -> Self {
        Self::on(Fake::new(keepings), slots)
    }

    pub fn on(mut fake: Fake, slots: usize) -> Self {
        let limits = Limits { context: fake.pools.capacity.context, ..LIMITS };
        let requests = Requests::shared(limits, fake.reservation(), slots);
        Self { fake, requests, summaries: BTreeMap::new(), failures: BTreeMap::new(), embeddings: Vec::new() }
    }

    /// Goes on with a new scheduler on the same model, and returns the old one.
    pub fn take_another_scheduler(&mut self) -> Requests {
        self.summaries.clear();
        std::mem::replace(&mut self.requests, Requests::shared(LIMITS, self.fake.reservation(), 1))
    }

    pub fn submit(&mut self, prompt: &[u32], limit: usize, is_masked: bool) -> RequestId {
        let mut request = request(prompt, limit);
        let only_ten = |_: &[u32], logits: &mut [f32]| logits[10] = 100.0;
        request.mask = is_masked.then(|| Box::new(only_ten) as _);
        self.requests.submit(request, &self.fake.clock).unwrap()
    }

    pub fn poll(&mut self) {
        let (clock, may_wait, mut events) = (self.fake.clock.clone(), !self.fake.stalls, Vec::new());
        if let Poll::Ready(reports) = self.requests.advance(&mut self.fake, may_wait, &clock, &mut events) {
            self.requests.conclude(reports, may_wait, &clock, &mut events);
        }
        for Event { id, kind } in events {
            assert!(!self.summaries.contains_key(&id) && !self.failures.contains_key(&id), "{kind:?} after the end");
            match kind {
                EventKind::Finished(summary) => drop(self.summaries.insert(id, summary)),
                EventKind::Embedding(embedding) => self.embeddings.push(embedding),
                EventKind::Failed(error) => drop(self.failures.insert(id, error)),
                EventKind::Text(_) | EventKind::Logprobs(_) => {}
            }
        }
    }

    pub fn finish(&mut self) {
        for _ in 0..100_000 {
            if self.requests.running() + self.requests.waiting() == 0 {
                return;
            }
            self.poll();
        }
        panic!("the requests never end");
    }

    /// Answers `prompt` as the model would alone, and returns how many of its tokens were reused.
    #[track_caller]
    pub fn reused(&mut self, prompt: &[u32], limit: usize) -> usize {
        let id = self.submit(prompt, limit, false);
        self.finish();
        assert_eq!(self.summaries[&id].written, expected(prompt, limit));
        self.summaries[&id].reused_tokens
    }

    /// How many rows all its batches have had.
    pub fn rows(&self) -> usize {
        self.fake.log.iter().map(|(_, batch)| batch.rows()).sum()
    }

    /// Each batch's sequences, and whether it was queued ahead.
    pub fn shapes(&self) -> Vec<(usize, bool)> {
        let shape =
            |(_, batch): &(_, Batch)| (batch.sequences.len(), matches!(batch.sequences[0].input, Input::Sampled(_)));
        self.fake.log.iter().map(shape).collect()
    }
}
