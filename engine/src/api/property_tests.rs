//! Whatever is done to a session, and to the others beside it, it goes on as a fresh one with its tokens would.

use std::ops::ControlFlow;

use onecopy_loader::quant::Format;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::guess_tests::assert_guesses_change_nothing;
use super::scheduler_tests::{in_frames, request};
use super::tests::{assert_close, options};
use crate::synthetic::Shape;
use crate::{Error, Event, EventKind, Model, Options, RequestId, Sampling, Scheduler, Session, testing};

/// Four pages, of which a window holds two.
const CONTEXT: usize = 1000;
const MOST_SESSIONS: usize = 4;
const ACTS: usize = 70;

struct World<'a> {
    model: &'a Model,
    reference: &'a Model,
    random: ChaCha8Rng,
    sessions: Vec<Session>,
    /// It is polled now and then, so its batches are left half done while the sessions run theirs.
    scheduler: Scheduler,
    prompts: Vec<(RequestId, Vec<u32>)>,
}

impl World<'_> {
    /// Up to `most` tokens, and often just a few.
    fn tokens(&mut self, most: usize) -> Vec<u32> {
        let count = [1, 3, 8, 40, 300, 300][self.random.random_range(0..6)];
        (0..self.random.random_range(1..=count).min(most)).map(|_| self.random.random_range(3..333)).collect()
    }

    fn assert_logits(&self, got: &[f32], text: &[u32]) {
        assert_close(got, &self.reference.session().unwrap().logits(text).unwrap());
    }

    /// Each of the `generated` tokens must be the likeliest, or so near it that rounding may choose either.
    fn assert_greedy(&self, prompt: &[u32], generated: &[u32]) {
        let (text, mut tokens) = ([prompt, &generated[..generated.len() - 1]].concat(), generated.iter());
        let check = |logits: &[f32]| {
            let chosen = logits[*tokens.next().unwrap() as usize];
            assert!(logits.iter().all(|&logit| logit <= chosen + 0.01));
        };
        self.reference.session().unwrap().logits_from(&text, prompt.len() - 1, check).unwrap();
    }

    fn poll(&mut self) {
        for Event { id, kind } in in_frames(&mut self.scheduler) {
            match kind {
                EventKind::Finished(summary) => {
                    let (_, prompt) = self.prompts.iter().find(|(own, _)| *own == id).unwrap();
                    self.assert_greedy(prompt, &summary.written);
                }
                EventKind::Failed(error) => panic!("{error}"),
                _ => {}
            }
        }
    }

    fn act(&mut self) {
        // The session that is acted on is taken out meanwhile.
        let mut session = self.sessions.swap_remove(self.random.random_range(0..self.sessions.len()));
        if session.tokens().len() > CONTEXT - 20 {
            session.rewind(self.random.random_range(0..CONTEXT / 2)).unwrap();
        }
        let (before, act) = (session.tokens().to_vec(), self.random.random_range(0..12));
        let tokens = self.tokens(CONTEXT - 10 - before.len());
        let text = [&before[..], &tokens].concat();
        match act {
            0 => session.checkpoint(),
            1 => {
                let len = before.len().saturating_sub(tokens.len() * 2);
                let len = if self.random.random() { session.rewind_point(len) } else { len };
                session.rewind(len).unwrap();
                assert_eq!(session.tokens(), &before[..len]);
            }
            2 | 3 if self.sessions.len() + 1 == MOST_SESSIONS => return,
            2 if tokens.len() == 1 => self.sessions.push(self.model.session().unwrap()),
            2 | 3 => self.sessions.push(session.fork().unwrap()),
            // A generation is dropped with a step queued ahead.
            4 => {
                let generation = session.generate(&tokens, &Sampling::greedy(), 9).unwrap();
                let generated = Vec::from_iter(generation.take(3).map(Result::unwrap));
                self.assert_greedy(&text, &generated);
                assert_eq!(session.tokens(), [&text[..], &generated[..2]].concat());
            }
            5 => {
                let canceller = session.canceller();
                let fed = session.logits_from(&tokens, 0, |_| canceller.cancel()).and_then(|()| session.feed(&[3]));
                assert!(matches!(fed, Err(Error::Cancelled)) && text.starts_with(session.tokens()));
            }
            6 => {
                let others = self.sessions.iter_mut().filter(|other| other.tokens().len() < CONTEXT);
                let mut feeds =
                    Vec::from_iter(others.map(|other| (other, &[4][..])).chain([(&mut session, &tokens[..])]));
                let all = self.model.logits(&mut feeds).unwrap();
                let texts = Vec::from_iter(feeds.iter().map(|(session, _)| session.tokens().to_vec()));
                all.iter().zip(&texts).for_each(|(got, text)| self.assert_logits(got, text));
            }
            7 => {
                let mut request = request(self.model, &text, 6);
                request.sampling = Sampling::greedy();
                self.prompts.push((self.scheduler.submit(request).unwrap(), text));
            }
            8 if tokens.len() < 3 => self.prompts.last().into_iter().for_each(|&(id, _)| self.scheduler.cancel(id)),
            8 | 9 => session.feed(&tokens).unwrap(),
            _ => self.assert_logits(&session.logits(&tokens).unwrap(), &text),
        }
        self.sessions.push(session);
        (0..self.random.random_range(0..20)).for_each(|_| self.poll());
    }
}

/// Runs on the CPU, on a GPU, and with one of each kind of layer on either.
fn check(kind: &str) {
    // The reference prefills whole texts again and again, so the model is as narrow as it can be.
    let narrow = Shape { width: 32, hidden: 32, heads: 2, head_size: 32, rope_dimensions: 16, ..Shape::small(kind) };
    let narrow = Shape { delta_key_heads: 1, delta_value_heads: 2, delta_size: 32, ..narrow };
    let shape = Shape { layers: 4, format: Format::F16, richer_format: Format::F16, ..narrow };
    let load = |gpus, gpu_layers| {
        let options = Options { context: Some(CONTEXT), gpu_layers, ..options(gpus) };
        Model::load(testing::with_text(&shape), &options, |_| ControlFlow::Continue(())).unwrap()
    };
    let reference = &load(0, None);
    for (seed, model) in (1..).zip(&[load(0, None), load(1, None), load(1, Some(2))]) {
        let (random, scheduler) = (ChaCha8Rng::seed_from_u64(seed), Scheduler::new(model, 3).unwrap());
        let mut world = World {
            model,
            reference,
            random,
            sessions: vec![model.session().unwrap()],
            scheduler,
            prompts: Vec::new(),
        };
        (0..ACTS).for_each(|_| world.act());
        while !world.scheduler.is_idle() {
            world.poll();
        }
        drop(world);
        assert_guesses_change_nothing(model);
        model.clear_cache();
        assert!(model.0.pools.usage().iter().all(|[used, owed, _]| used + owed == 0));
    }
}

#[test]
fn plain() {
    check("llama");
}

#[test]
fn windowed() {
    check("gemma3");
}

#[test]
fn recurrent() {
    check("qwen35");
}
