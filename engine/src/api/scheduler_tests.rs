//! Requests that share a model, against the same ones alone.

use std::collections::BTreeMap;
use std::time::Duration;

use super::tests::{ON_CPU, ON_GPU, assert_close, load, options, prompt};
use crate::testing::END;
use crate::{
    Ending, Error, Event, EventKind, Model, Pooling, ReplySplitter, Request, RequestId, Sampling, Scheduler, Summary,
};

pub(super) fn request(model: &Model, prompt: &[u32], limit: usize) -> Request {
    let mut request = Request::new(prompt.to_vec(), ReplySplitter::raw(model.tokenizer().unwrap()));
    (request.sampling, request.limit) = (Sampling { seed: prompt.len() as u64, ..Sampling::default() }, limit);
    request
}

/// A salt that keeps what other tests have left in a model's cache out of sight.
pub(super) fn own_salt() -> Option<String> {
    Some(crate::frontend::random().to_string())
}

fn with_salt(mut request: Request, salt: &Option<String>) -> Request {
    request.cache_salt.clone_from(salt);
    request
}

/// What a session generates for such a request.
pub(super) fn alone(model: &Model, prompt: &[u32], limit: usize) -> Vec<u32> {
    let (rules, mut session) = (request(model, prompt, limit).sampling, model.session().unwrap());
    let all: Vec<_> = session.generate(prompt, &rules, limit).unwrap().map(Result::unwrap).collect();
    all.split_inclusive(|&token| token == END).next().unwrap().to_vec()
}

/// Polls with so little time that a step is cut into many slices.
pub(super) fn in_frames(scheduler: &mut Scheduler) -> Vec<Event> {
    std::thread::sleep(Duration::from_micros(200));
    scheduler.poll(Duration::from_micros(300))
}

/// The summaries, in the order that the requests were made. Nothing may fail.
pub(super) fn finish(scheduler: &mut Scheduler, mut advance: impl FnMut(&mut Scheduler) -> Vec<Event>) -> Vec<Summary> {
    let mut summaries = BTreeMap::<RequestId, _>::new();
    while !scheduler.is_idle() {
        for Event { id, kind } in advance(scheduler) {
            assert!(!summaries.contains_key(&id), "{kind:?} after the end");
            match kind {
                EventKind::Finished(summary) => drop(summaries.insert(id, summary)),
                EventKind::Failed(error) => panic!("{error}"),
                _ => {}
            }
        }
    }
    summaries.into_values().collect()
}

/// Three requests on two sessions, and then the next turn of the last, which rewrites the end of its prompt.
pub(super) fn assert_serves_as_alone(
    model: &Model,
    reference: &Model,
    mut advance: impl FnMut(&mut Scheduler) -> Vec<Event>,
) {
    let prompts = [prompt(40)[1..].to_vec(), vec![5], prompt(35)];
    let (mut scheduler, salt) = (Scheduler::new(model, 2).unwrap(), own_salt());
    let salted = |prompt: &[u32], limit| with_salt(request(model, prompt, limit), &salt);
    for (prompt, limit) in prompts.iter().zip([6, 4, 20]) {
        scheduler.submit(salted(prompt, limit)).unwrap();
    }
    let generated: Vec<_> = finish(&mut scheduler, &mut advance).into_iter().map(|summary| summary.written).collect();
    assert_eq!(generated, [(0, 6), (1, 4), (2, 20)].map(|(index, limit)| alone(reference, &prompts[index], limit)));

    let next = [&prompt(33)[..], &[4, 5, 6]].concat();
    scheduler.submit(salted(&next, 3)).unwrap();
    let summary = finish(&mut scheduler, &mut advance).remove(0);
    assert!((16..=32).contains(&summary.reused_tokens), "{summary:?}");
    assert_eq!(summary.written, alone(reference, &next, 3));
}

#[test]
fn requests_get_what_they_would_alone() {
    for model in [&ON_CPU, &ON_GPU] {
        assert_serves_as_alone(model, &ON_CPU, Scheduler::step);
        assert_serves_as_alone(model, &ON_CPU, in_frames);
    }
}

/// Counts each request's tokens, and forbids the end.
fn counted(mut request: Request, tokens: std::sync::mpsc::Sender<usize>, name: usize) -> Request {
    request.cache_salt = own_salt();
    request.mask = Some(Box::new(move |_: &[u32], logits: &mut [f32]| {
        logits[END as usize] = f32::NEG_INFINITY;
        tokens.send(name).unwrap();
    }));
    request
}

#[test]
fn decoding_requests_share_each_pass_and_go_on_during_a_long_prefill() {
    let (mut scheduler, (sender, tokens)) = (Scheduler::new(&ON_CPU, 35).unwrap(), std::sync::mpsc::channel());
    let submit = |scheduler: &mut Scheduler, name: usize, prompt: &[u32], limit| {
        scheduler.submit(counted(request(&ON_CPU, prompt, limit), sender.clone(), name)).unwrap()
    };
    (0..34).for_each(|name| _ = submit(&mut scheduler, name, &[10 + name as u32], 300));
    // Thirty-two share a pass, and the two that were left out come first in the next.
    let [first, second] = [(); 2].map(|()| (scheduler.step(), tokens.try_iter().collect::<Vec<_>>()).1);
    assert!(first.len() == 32 && second.len() == 32 && second.contains(&32) && second.contains(&33));

    submit(&mut scheduler, 34, &prompt(300), 1);
    let (mut chunks, mut was_prefilling) = (0, false);
    loop {
        scheduler.step();
        let generated: Vec<_> = tokens.try_iter().collect();
        let is_prefilling = generated.len() < 32;
        assert!(!(is_prefilling && was_prefilling), "two chunks of the prompt in a row");
        (chunks, was_prefilling) = (chunks + usize::from(is_prefilling), is_prefilling);
        if generated.contains(&34) {
            break;
        }
    }
    assert!(chunks >= 5);
}

/// With masks, the last round of the output stage samples some rows and reads back the others, and one more follows.
#[test]
fn thirty_two_requests_with_their_own_rules_get_what_they_would_alone() {
    // Some are deep enough that their attention is split.
    let prompts = Vec::from_iter((0..32).map(|index| prompt(if index % 11 == 0 { 290 } else { 45 })[index..].to_vec()));
    let generated = |model: &Model, sessions, masked: usize| {
        let mut scheduler = Scheduler::new(model, sessions).unwrap();
        for (index, prompt) in prompts.iter().enumerate() {
            let mut request = with_salt(request(model, prompt, 6 + index % 3), &own_salt());
            (request.sampling.repeat_last_n, request.sampling.presence_penalty) = (index % 4, 5.0);
            request.mask = (index < masked).then(|| Box::new(|_: &[u32], _: &mut [f32]| ()) as _);
            scheduler.submit(request).unwrap();
        }
        Vec::from_iter(finish(&mut scheduler, Scheduler::step).into_iter().map(|summary| summary.written))
    };
    let expected = generated(&ON_CPU, 1, 0);
    for (model, masked) in [(&ON_CPU, 5), (&ON_GPU, 0), (&ON_GPU, 13)] {
        assert_eq!(generated(model, 32, masked), expected);
    }
}

#[test]
fn every_conversation_is_kept_however_few_run_at_once() {
    let mut scheduler = Scheduler::new(&load(&options(0)), 1).unwrap();
    let mut turn = |prompt: &[u32]| {
        scheduler.submit(request(&ON_CPU, prompt, 5)).unwrap();
        finish(&mut scheduler, Scheduler::step).remove(0)
    };
    // They share their first tokens, as any two chats do.
    let mut chats = [7, 8, 9].map(|own| [&prompt(4)[..], &[own; 30]].concat());
    for round in 0..3 {
        for chat in &mut chats {
            let summary = turn(chat);
            // The last token of the answer, and the three that follow it.
            assert_eq!(summary.prompt_tokens - summary.reused_tokens, if round == 0 { 34 } else { 4 });
            chat.extend(summary.written.into_iter().chain([20, 21, 22]));
        }
    }
}

#[test]
fn only_who_knows_all_of_a_prompt_reuses_more_than_whole_blocks() {
    let (model, first) = (load(&options(0)), prompt(37));
    let answer = alone(&ON_CPU, &first, 20);
    let all = [&first[..], &answer].concat();
    assert_eq!(all.len(), 57);
    let reused = |salts: [Option<&str>; 2], second: Vec<u32>| {
        model.clear_cache();
        let mut scheduler = Scheduler::new(&model, 1).unwrap();
        for ((prompt, limit), salt) in [(&first, 20), (&second, 1)].into_iter().zip(salts) {
            let mut salted = request(&ON_CPU, prompt, limit);
            salted.cache_salt = salt.map(Into::into);
            scheduler.submit(salted).unwrap();
        }
        finish(&mut scheduler, Scheduler::step)[1].reused_tokens
    };
    let guess = |right: usize| [&all[..right], &[(all[right] + 1) % 333; 2]].concat();
    let by_right_tokens = [15, 16, 31, 36, 37, 47, 48, 55, 56].map(|right| reused([None; 2], guess(right)));
    assert_eq!(by_right_tokens, [0, 16, 16, 32, 37, 37, 48, 48, 56]);
    assert_eq!([first.clone(), prompt(35)].map(|second| reused([None; 2], second)), [36, 32]);
    let salts = [[Some("a"), Some("a")], [Some("a"), Some("b")], [Some("a"), None], [None, Some("")]];
    assert_eq!(salts.map(|salts| reused(salts, all.clone())), [56, 0, 0, 0]);
}

#[test]
fn a_text_that_was_embedded_is_reused_by_nobody() {
    let mut scheduler = Scheduler::new(&load(&options(0)), 1).unwrap();
    scheduler.submit_embedding(prompt(40), Pooling::Mean).unwrap();
    scheduler.submit(request(&ON_CPU, &prompt(50), 1)).unwrap();
    assert_eq!(finish(&mut scheduler, Scheduler::step)[1].reused_tokens, 0);
}

#[test]
fn a_request_that_is_cancelled_at_any_moment_spoils_no_other() {
    for (model, frames) in [0, 1, 2, 3, 5, 8, 13, 21, 34, 55].into_iter().flat_map(|n| [(&ON_CPU, n), (&ON_GPU, n)]) {
        let mut scheduler = Scheduler::new(model, 2).unwrap();
        let unwanted = scheduler.submit(request(model, &prompt(20), 100)).unwrap();
        let wanted = (frames % 2 == 1).then(|| scheduler.submit(request(model, &prompt(30)[9..], 60)).unwrap());
        (0..frames).for_each(|_| drop(in_frames(&mut scheduler)));
        scheduler.cancel(unwanted);
        assert_eq!(scheduler.running() + scheduler.waiting(), usize::from(wanted.is_some()));
        scheduler.submit(request(model, &prompt(24), 4)).unwrap();
        let generated: Vec<_> = finish(&mut scheduler, Scheduler::step).into_iter().map(|end| end.written).collect();
        let others = wanted.map(|_| alone(&ON_CPU, &prompt(30)[9..], 60));
        assert_eq!(generated, others.into_iter().chain([alone(&ON_CPU, &prompt(24), 4)]).collect::<Vec<_>>());
    }
}

#[test]
fn embeddings_are_made_together_and_among_decoding_requests() {
    for model in [&ON_CPU, &ON_GPU] {
        let mut scheduler = Scheduler::new(model, 3).unwrap();
        scheduler.submit(request(model, &prompt(9), 9)).unwrap();
        let texts =
            [(prompt(20), Pooling::Last), (prompt(150), Pooling::Mean), (prompt(9)[3..].to_vec(), Pooling::First)];
        let ids = texts.clone().map(|(tokens, pooling)| scheduler.submit_embedding(tokens, pooling).unwrap());
        let mut vectors = BTreeMap::new();
        while !scheduler.is_idle() {
            for event in scheduler.step() {
                if let EventKind::Embedding(vector) = event.kind {
                    vectors.insert(event.id, vector);
                }
            }
        }
        for (id, (tokens, pooling)) in ids.iter().zip(texts) {
            assert_close(&vectors[id], &ON_CPU.embed(&tokens, pooling).unwrap());
        }
    }
}

#[test]
fn every_end_is_told() {
    assert!(Scheduler::new(&ON_CPU, 0).is_err());
    let mut scheduler = Scheduler::new(&ON_CPU, 1).unwrap();
    assert!(scheduler.step().is_empty() && in_frames(&mut scheduler).is_empty());
    let mut submit = |prompt: &[u32], limit| scheduler.submit(request(&ON_CPU, prompt, limit));
    assert!(matches!(submit(&prompt(321), 1), Err(Error::ContextFull { needed: 321, context: 320 })));
    assert!(matches!(submit(&[], 1), Err(Error::EmptyPrompt)));
    assert!(matches!(submit(&[333], 1), Err(Error::NoSuchToken { .. })));
    [(3, 0), (3, 2), (318, 9)].into_iter().for_each(|(len, limit)| _ = submit(&prompt(len), limit).unwrap());
    let masked = |value: f32| {
        let mask = move |_: &[u32], logits: &mut [f32]| {
            logits.fill(f32::NEG_INFINITY);
            logits[END as usize] = value;
        };
        let mut request = request(&ON_CPU, &[1], 9);
        request.mask = Some(Box::new(mask));
        request
    };
    scheduler.submit(masked(0.0)).unwrap();
    let ends: Vec<_> =
        finish(&mut scheduler, Scheduler::step).iter().map(|end| (end.ending, end.written.len())).collect();
    assert_eq!(ends, [(Ending::Limit, 0), (Ending::Limit, 2), (Ending::ContextFull, 3), (Ending::Complete, 1)]);

    scheduler.submit(masked(f32::NEG_INFINITY)).unwrap();
    assert!(scheduler.poll(Duration::ZERO).is_empty());
    assert!(matches!(scheduler.step()[..], [Event { kind: EventKind::Failed(Error::Masked(_)), .. }]));
    assert!(scheduler.is_idle());
}
