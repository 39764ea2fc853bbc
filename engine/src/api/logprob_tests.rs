//! Log-probabilities and biases, against `f64` arithmetic on a session's logits.

use super::scheduler_tests::{in_frames, request};
use super::tests::{ON_CPU, ON_GPU, all_logits, prompt};
use crate::{Error, Event, EventKind, Logprobs, Model, Request, Scheduler, Summary};

/// Each request's log-probabilities and its summary. Nothing may fail.
fn served(
    model: &Model,
    requests: Vec<Request>,
    advance: fn(&mut Scheduler) -> Vec<Event>,
) -> Vec<(Vec<Logprobs>, Summary)> {
    let mut scheduler = Scheduler::new(model, 8).unwrap();
    let ids = Vec::from_iter(requests.into_iter().map(|request| scheduler.submit(request).unwrap()));
    let mut all = vec![(Vec::new(), None); ids.len()];
    while !scheduler.is_idle() {
        for Event { id, kind } in advance(&mut scheduler) {
            let (logprobs, summary) = &mut all[ids.binary_search(&id).unwrap()];
            match kind {
                EventKind::Logprobs(next) => logprobs.push(next),
                EventKind::Finished(end) => *summary = Some(end),
                EventKind::Failed(error) => panic!("{error}"),
                _ => {}
            }
        }
    }
    all.into_iter().map(|(logprobs, summary)| (logprobs, summary.unwrap())).collect()
}

#[test]
fn logprobs_are_the_models_own_whoever_samples() {
    // The first prompt takes several batches, each with more rows than a GPU samples at a time.
    let cases =
        [(150, true, 3), (40, true, 0), (1, true, 2), (2, true, 0), (30, false, 6), (31, false, 6), (32, false, 6)];
    for (model, advance) in
        [(&ON_CPU, Scheduler::step as fn(&mut _) -> _), (&ON_GPU, Scheduler::step), (&ON_GPU, in_frames)]
    {
        let mut requests = Vec::from_iter(cases.map(|(len, scores_prompt, limit)| {
            let mut request = request(model, &prompt(len), limit);
            (request.logprobs, request.scores_prompt) = (Some(3), scores_prompt);
            request
        }));
        requests[5].sampling.presence_penalty = -9.0;
        requests[6].logit_bias = vec![(77, 100.0)];
        for ((len, scores_prompt, _), (got, summary)) in cases.into_iter().zip(served(model, requests, advance)) {
            let (text, first) = ([prompt(len), summary.written].concat(), if scores_prompt { 1 } else { len });
            let logits = all_logits(&ON_CPU, &text, 64);
            assert_eq!(got.len(), text.len() - first);
            for (at, got) in (first..).zip(got) {
                let logits = Vec::from_iter(logits[(at - 1) * 333..][..333].iter().map(|&logit| f64::from(logit)));
                let log_mass = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
                let is_near = |logprob: f32, logit: f64| (f64::from(logprob) + log_mass - logit).abs() < 0.01;
                assert_eq!((got.token, got.is_prompt, got.top.len()), (text[at], at < len, 3));
                assert!(is_near(got.logprob, logits[text[at] as usize]), "{got:?}");
                let mut sorted = logits.clone();
                sorted.sort_by(|a, b| b.total_cmp(a));
                for ((token, logprob), logit) in got.top.into_iter().zip(sorted) {
                    assert!(is_near(logprob, logit) && is_near(logprob, logits[token as usize]));
                }
            }
        }
    }
}

#[test]
fn a_bias_forces_or_forbids_tokens_and_a_wrong_one_is_refused() {
    let biased = |bias: Vec<(u32, f32)>| {
        let mut request = request(&ON_CPU, &prompt(9), 3);
        request.logit_bias = bias;
        request
    };
    let all_but =
        |spared| Vec::from_iter((0..333).filter(|&token| token != spared).map(|token| (token, f32::NEG_INFINITY)));
    for model in [&ON_CPU, &ON_GPU] {
        let requests = [vec![(7, 100.0)], vec![(8, f32::MAX), (8, f32::MAX)], all_but(9)].map(biased);
        let written = served(model, requests.into(), Scheduler::step).into_iter().map(|(_, summary)| summary.written);
        assert_eq!(Vec::from_iter(written), [[7; 3], [8; 3], [9; 3]]);
    }
    let mut scheduler = Scheduler::new(&ON_CPU, 1).unwrap();
    assert!(matches!(scheduler.submit(biased(vec![(333, 1.0)])), Err(Error::NoSuchToken { .. })));
    let mut too_many = biased(Vec::new());
    too_many.logprobs = Some(21);
    for wrong in [biased(vec![(1, f32::NAN)]), biased(all_but(333)), too_many] {
        assert!(matches!(scheduler.submit(wrong), Err(Error::InvalidOption(_))));
    }
}
