//! The scheduler's decisions, on the fake runner and its clock.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::task::Poll;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fake::{Fake, KEEPINGS, LIMITS, next_token};
use super::{Event, EventKind, Host, Request, RequestId, Requests, Summary};
use crate::program::{Arithmetic, Batch, Input, Keeping, Wanted};
use crate::sample::Draw;
use crate::synthetic::Shape;
use crate::{Pooling, ReplySplitter, Sampling, Tokenizer, testing};

static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::new(testing::with_text(&Shape::small("llama")).header().metadata()).unwrap());

struct Server {
    fake: Fake,
    requests: Requests,
    summaries: BTreeMap<RequestId, Summary>,
    embeddings: Vec<Vec<f32>>,
}

impl Server {
    fn new(keepings: &[Keeping], slots: usize) -> Self {
        let mut fake = Fake::new(keepings);
        let requests = Requests::shared(LIMITS, fake.sequence(), slots);
        Self { fake, requests, summaries: BTreeMap::new(), embeddings: Vec::new() }
    }

    fn submit(&mut self, prompt: &[u32], limit: usize, is_masked: bool) -> RequestId {
        let mut request = Request::new(prompt.to_vec(), ReplySplitter::raw(&TOKENIZER));
        let only_ten = |_: &[u32], logits: &mut [f32]| logits[10] = 100.0;
        (request.limit, request.mask) = (limit, is_masked.then(|| Box::new(only_ten) as _));
        self.requests.submit(request, &self.fake.clock).unwrap()
    }

    fn poll(&mut self) {
        let (clock, may_wait, mut events) = (self.fake.clock.clone(), !self.fake.stalls, Vec::new());
        if let Poll::Ready(reports) = self.requests.advance(&mut self.fake, may_wait, &clock, &mut events) {
            self.requests.conclude(reports, may_wait, &clock, &mut events);
        }
        for Event { id, kind } in events {
            assert!(!self.summaries.contains_key(&id), "{kind:?} after the end");
            match kind {
                EventKind::Finished(summary) => drop(self.summaries.insert(id, summary)),
                EventKind::Embedding(embedding) => self.embeddings.push(embedding),
                EventKind::Failed(error) => panic!("{error}"),
                EventKind::Text(_) => {}
            }
        }
    }

    fn finish(&mut self) {
        while self.requests.running() + self.requests.waiting() > 0 {
            self.poll();
        }
    }

    /// Each batch's sequences, and whether it was queued ahead.
    fn shapes(&self) -> Vec<(usize, bool)> {
        let shape =
            |(_, batch): &(_, Batch)| (batch.sequences.len(), matches!(batch.sequences[0].input, Input::Sampled(_)));
        self.fake.log.iter().map(shape).collect()
    }
}

/// What the fake model generates.
fn expected(prompt: &[u32], limit: usize) -> Vec<u32> {
    let mut text = prompt.to_vec();
    (0..limit).for_each(|_| text.push(next_token(&text, &Draw::after(Sampling::default(), &text, 0))));
    text.split_off(prompt.len())
}

#[test]
fn thirty_two_requests_decode_in_one_batch_that_is_queued_ahead() {
    let mut server = Server::new(&KEEPINGS, 32);
    let limit = |token| if token < 20 { 3 } else { 5 };
    let ids = Vec::from_iter((0..32).map(|token| server.submit(&[token], limit(token), false)));
    server.poll();
    assert_eq!(server.shapes(), [(32, false), (32, true)]);
    assert_eq!(server.fake.resizes, KEEPINGS.len());
    server.finish();
    assert_eq!(server.shapes(), [(32, false), (32, true), (32, true), (12, true), (12, true)]);
    assert!(server.fake.log.iter().all(|(_, batch)| batch.arithmetic == Arithmetic::MatVec));
    (0..).zip(ids).for_each(|(token, id)| assert_eq!(server.summaries[&id].written, expected(&[token], limit(token))));
}

#[test]
fn further_requests_take_turns() {
    let mut server = Server::new(&KEEPINGS[..1], 48);
    (0..48).for_each(|token| _ = server.submit(&[token], 2, false));
    server.finish();
    assert_eq!(server.shapes(), [(32, false); 3]);
}

#[test]
fn only_a_masked_request_reads_its_logits_back() {
    let mut server = Server::new(&KEEPINGS[..1], 2);
    let [free, masked] = [(4, false), (2, true)].map(|(limit, is_masked)| server.submit(&[7], limit, is_masked));
    server.finish();
    assert_eq!(server.shapes(), [(2, false), (2, false), (1, false), (1, true)]);
    let wanted = Vec::from_iter(server.fake.log[0].1.sequences.iter().map(|sequence| &sequence.wanted));
    assert!(matches!(wanted[..], [Wanted::Tokens(_), Wanted::Logits(1)]));
    assert_eq!([free, masked].map(|id| server.summaries[&id].written.clone()), [expected(&[7], 4), vec![10; 2]]);
}

#[test]
fn a_prompt_has_its_own_arithmetic_whoever_comes_with_it() {
    let mut server = Server::new(&KEEPINGS[..1], 8);
    [5, 30, 8, 9, 6, 1].into_iter().for_each(|len| _ = server.submit(&vec![len as u32; len], 1, false));
    server.finish();
    let lens = |batch: &Batch| Vec::from_iter(batch.sequences.iter().map(|sequence| sequence.tokens()));
    let batches = Vec::from_iter(server.fake.log.iter().map(|(_, batch)| (lens(batch), batch.arithmetic)));
    let (matvec, matmul) = (Arithmetic::MatVec, Arithmetic::Matmul);
    assert_eq!(batches, [(vec![5, 8, 6], matvec), (vec![1], matvec), (vec![30, 9], matmul)]);
}

#[test]
fn a_long_prompt_and_decoding_share_the_clock() {
    let mut server = Server::new(&KEEPINGS[..1], 2);
    let started = server.fake.clock.now();
    server.submit(&[7], 1000, false);
    let long = server.submit(&[8; 1900], 1, false);
    while !server.summaries.contains_key(&long) {
        server.poll();
    }
    let chunks = Vec::from_iter(server.fake.log.iter().filter(|(_, batch)| batch.rows() > 1));
    let alone = Duration::from_millis(1900 + 10 * chunks.len() as u64);
    let (took, longest) = (server.summaries[&long].prefill, chunks.iter().map(|(_, batch)| batch.rows()).max());
    assert_eq!(took, server.fake.clock.now() - started);
    assert!((1.8..2.2).contains(&took.div_duration_f64(alone)) && longest <= Some(250), "{took:?}, {longest:?}");
}

#[test]
fn in_frames_a_request_goes_on_while_the_pools_grow_for_another() {
    let mut server = Server::new(&KEEPINGS, 2);
    server.fake.stalls = true;
    let ids = [4, 5].map(|token| server.submit(&[token], 3, false));
    server.poll();
    assert_eq!((server.shapes()[0], server.requests.waiting()), ((1, false), 1));
    server.finish();
    assert_eq!(ids.map(|id| server.summaries[&id].written.clone()), [4, 5].map(|token| expected(&[token], 3)));
}

#[test]
fn without_the_memory_for_a_sequence_a_request_waits() {
    let mut server = Server::new(&KEEPINGS, 4);
    server.fake.room = 2;
    let ids = [4, 5, 6].map(|token| server.submit(&[token], 3, false));
    server.poll();
    assert_eq!((server.requests.running(), server.requests.waiting()), (2, 1));
    server.finish();
    assert_eq!(ids.map(|id| server.summaries[&id].written.clone()), [4, 5, 6].map(|token| expected(&[token], 3)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_request_gets_its_own_text_whatever_comes_and_goes(
        kinds in 1..=KEEPINGS.len(),
        slots in 1..5_usize,
        stalls: bool,
        acts in prop::collection::vec((0..8, 1..900_usize, 0..40_usize), 0..40),
    ) {
        let mut server = Server::new(&KEEPINGS[..kinds], slots);
        server.fake.stalls = stalls;
        let (mut texts, mut wanted, mut embeddings) = (vec![vec![5]], Vec::new(), 0);
        for (act, long, short) in acts {
            match act {
                // A prompt continues or rewrites an earlier text.
                0..=3 => {
                    let earlier = &texts[long % texts.len()];
                    let kept = earlier.len().min(1000).saturating_sub(if act == 0 { short } else { 0 });
                    let added = (0..if act == 1 { long } else { 1 + long % 12 }).map(|at| (at * long % 333) as u32);
                    let prompt = Vec::from_iter(earlier[..kept].iter().copied().chain(added));
                    let reply = if act == 3 { vec![10; short] } else { expected(&prompt, short) };
                    texts.push([&prompt[..], &reply].concat());
                    wanted.push((server.submit(&prompt, short, act == 3), reply));
                }
                4 if !wanted.is_empty() => {
                    let (id, _) = wanted.swap_remove(long % wanted.len());
                    server.requests.cancel(id, &server.fake.clock);
                }
                5 => {
                    server.requests.submit_embedding(vec![9; long], Pooling::Mean, &server.fake.clock).unwrap();
                    embeddings += 1;
                }
                _ => (0..short).for_each(|_| server.poll()),
            }
        }
        server.finish();
        for (id, reply) in wanted {
            prop_assert_eq!(&server.summaries[&id].written, &reply);
        }
        prop_assert_eq!(server.embeddings, vec![vec![9.0]; embeddings]);
        drop(server.requests);
        prop_assert_eq!(server.fake.pools.usage(), vec![(0, 0); kinds]);
    }
}
