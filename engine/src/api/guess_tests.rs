//! Tentative batches from a scripted drafter, against plain decoding.

use std::ops::ControlFlow;

use super::tests::{assert_close, options, prompt};
use crate::program::{Arithmetic, Input, MAX_GUESS, Outcome, Wanted};
use crate::runtime::Runner;
use crate::sample::Draw;
use crate::schedule::{Feed, submit};
use crate::synthetic::{KINDS, Shape};
use crate::{Model, Sampling, Session, testing};

/// How many tokens the drafter guesses each time, and how many of the first are right.
const SCRIPT: [(usize, usize); 8] =
    [(3, 1), (MAX_GUESS - 1, MAX_GUESS - 1), (MAX_GUESS - 1, 0), (0, 0), (9, 8), (1, 1), (12, 4), (2, 0)];

/// Runs `guess` tentatively in one batch, and returns the token that is sampled after each of its tokens.
pub(super) fn verify(session: &mut Session, guess: &[u32], rules: Sampling) -> Vec<u32> {
    let (text, mut sampled) = ([session.tokens(), guess].concat(), Vec::new());
    let draws = Vec::from_iter((session.tokens().len()..text.len()).map(|last| Draw::after(rules, &text[..=last], 0)));
    let runner = &mut *session.model.runner();
    let ticket = runner.block_on(|runner| {
        let (input, wanted) = (Input::Tokens(guess.to_vec()), Wanted::Tokens(draws.clone()));
        submit(runner, vec![Feed { state: &mut session.state, input, wanted, is_tentative: true }], Arithmetic::MatVec)
    });
    let (ticket, token) =
        (
            ticket.unwrap(),
            |outcome| if let Ok(Outcome::Token(token)) = outcome { token } else { panic!("{outcome:?}") },
        );
    runner.block_on(|runner| runner.poll(&ticket, &mut |_, outcome| sampled.push(token(outcome)))).unwrap();
    sampled
}

/// Each guess takes one batch, and nothing is fed again. The guesses cross the end of the first page.
pub(super) fn assert_guesses_change_nothing(model: &Model) {
    let rules = Sampling { repeat_penalty: 1.5, repeat_last_n: 5, seed: 3, ..Sampling::default() };
    let (mut session, mut text) = (model.session().unwrap(), prompt(245));
    session.feed(&text[..244]).unwrap();
    let all = SCRIPT.iter().map(|(_, right)| right + 1).sum();
    text.extend(session.fork().unwrap().generate(&text[244..], &rules, all).unwrap().map(Result::unwrap));

    for (guessed, right) in SCRIPT {
        let len = session.tokens().len();
        let wrong = (0..guessed - right).map(|index| (text[len + 1 + right] + 1 + index as u32) % 333);
        let guess = Vec::from_iter(text[len..=len + right].iter().copied().chain(wrong));
        // A guess of which nothing is accepted leaves no trace either.
        verify(&mut session, &[7, 8, 9], rules);
        session.state.commit(&[]);

        let sampled = verify(&mut session, &guess, rules);
        let accepted = 1 + guess[1..].iter().zip(&sampled).take_while(|(guessed, sampled)| guessed == sampled).count();
        assert_eq!((accepted, &sampled[..accepted]), (1 + right, &text[len + 1..][..1 + right]));
        session.state.commit(&guess[..accepted]);
        if right == 8 {
            session.checkpoint();
        }
    }
    // A fork and a checkpoint both take along the tokens that recurrent state has yet to fold in.
    let (mut fork, checkpoint) = (session.fork().unwrap(), session.tokens().len() - 8);
    assert_eq!((session.tokens(), session.rewind_point(checkpoint)), (&text[..text.len() - 1], checkpoint));
    session.rewind(checkpoint).unwrap();
    for session in [&mut fork, &mut session] {
        let got = session.logits(&[5]).unwrap();
        assert_close(&got, &model.session().unwrap().logits(session.tokens()).unwrap());
    }
}

fn check(kind: &str, gpus: usize) {
    let model = Model::load(testing::with_text(&Shape::small(kind)), &options(gpus), |_| ControlFlow::Continue(()));
    assert_guesses_change_nothing(&model.unwrap());
}

#[test]
fn every_family_on_the_cpu() {
    KINDS.iter().for_each(|kind| check(kind, 0));
}

/// Compiling is slow, so the other families have this check in the tests that load them on a GPU anyway.
#[test]
fn qwen3_on_a_gpu() {
    ["qwen3", "qwen3moe"].into_iter().for_each(|kind| check(kind, 1));
}
