//! The scheduler's batches, on the fake runner and its clock.

use std::time::Duration;

use super::Host;
use super::fake::KEEPINGS;
use super::fake_server::{Server, expected};
use crate::program::{Arithmetic, Batch, Wanted};

#[test]
fn thirty_two_requests_decode_in_one_batch_that_is_queued_ahead() {
    let mut server = Server::new(&KEEPINGS, 32);
    let limit = |token| if token < 20 { 3 } else { 5 };
    let ids = Vec::from_iter((0..32).map(|token| server.submit(&[token], limit(token), false)));
    server.poll();
    assert_eq!(server.shapes(), [(32, false), (32, true)]);
    assert!(server.fake.resizes <= 8 * KEEPINGS.len(), "{} resizes", server.fake.resizes);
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
    server.fake.room = 5;
    let ids = [4, 5, 6].map(|token| server.submit(&[token], 3, false));
    server.poll();
    assert_eq!((server.requests.running(), server.requests.waiting()), (2, 1));
    server.finish();
    assert_eq!(ids.map(|id| server.summaries[&id].written.clone()), [4, 5, 6].map(|token| expected(&[token], 3)));
}
