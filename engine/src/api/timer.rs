//! Times prefill and decode, on the same path that a real prompt takes.

use std::fmt;

use serde::Serialize;

use super::{Model, Session};
use crate::platform::Instant;
use crate::schedule::draft::Drafters;
use crate::schedule::{Batcher, Completion, Goal, Lane, Masked};
use crate::{RequestId, Result, Sampling};

/// Enough to compile the tiles of a long prompt.
const WARM_UP_TOKENS: usize = 128;

/// What is timed. It displays as llama-bench names it: `pp512`, `tg128 @ d8192`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Test {
    /// The work.
    pub phase: Phase,
    /// The tokens that each sequence already has.
    pub depth: usize,
}

/// The work of one run.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "each variant documents its fields")]
pub enum Phase {
    /// A prompt of so many `tokens`, until the token after it is back on the host.
    Prefill { tokens: usize },
    /// So many `tokens` for each of several `sequences`, which share their batches.
    Decode { tokens: usize, sequences: usize },
}

impl Phase {
    /// The tokens of each sequence's prompt, those that it generates, and the number of sequences.
    fn sizes(self) -> (usize, usize, usize) {
        match self {
            Self::Prefill { tokens } => (tokens, 1, 1),
            Self::Decode { tokens, sequences } => (1, tokens, sequences),
        }
    }

    /// The tokens of all its sequences.
    pub fn tokens(self) -> usize {
        let (prompt, generate, sequences) = self.sizes();
        prompt * generate * sequences
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.phase {
            Phase::Prefill { tokens } => write!(f, "pp{tokens}"),
            Phase::Decode { tokens, sequences: 1 } => write!(f, "tg{tokens}"),
            Phase::Decode { tokens, sequences } => write!(f, "tg{tokens} x{sequences}"),
        }?;
        if self.depth > 0 { write!(f, " @ d{}", self.depth) } else { Ok(()) }
    }
}

/// The speed of several runs.
#[derive(Debug, Clone, Serialize)]
pub struct Rate {
    /// The tokens in one run.
    pub tokens: usize,
    /// The median.
    pub tokens_per_second: f64,
    /// Half the distance from the slowest run to the fastest, as a share of the median.
    pub spread: f64,
    /// Each run's tokens a second, in order.
    pub runs: Vec<f64>,
}

impl Rate {
    /// There must be at least one run.
    pub fn new(tokens: usize, runs: Vec<f64>) -> Self {
        let mut sorted = runs.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        Self { tokens, tokens_per_second: median, spread: (sorted[last] - sorted[0]) / 2.0 / median, runs }
    }
}

/// Runs tests on a model. No run reuses another's work, and no two sequences share any of their KV caches.
pub struct Timer {
    model: Model,
    /// Each session, with the depth at which it has a checkpoint.
    sessions: Vec<(Session, usize)>,
}

impl Timer {
    /// It takes a session for each sequence when a test first needs that.
    pub fn new(model: &Model) -> Self {
        Self { model: model.clone(), sessions: Vec::new() }
    }

    /// Whether prefill and decode give the same logits. They share almost no code, and a fast wrong answer is no result.
    pub fn is_sane(&mut self) -> Result<bool> {
        /// Rounding to bytes costs a few percent. Unrelated logits differ by 140%.
        const MOST_DIFFERENCE: f32 = 0.3;
        let prompt = self.tokens(0..12.min(self.model.plan().context));
        self.go_to(0, 1)?;
        let session = &mut self.sessions[0].0;
        let at_once = session.logits(&prompt)?;
        session.rewind(0)?;
        let one_by_one = prompt.iter().try_fold(Vec::new(), |_, &token| session.logits(&[token]))?;
        let length = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
        let difference = length(&mut at_once.iter().zip(&one_by_one).map(|(a, b)| a - b));
        let size = length(&mut one_by_one.iter().copied());
        // A GPU that has done nothing gives zeros both times.
        Ok(difference <= MOST_DIFFERENCE * size && (size > 0.0 || self.model.kernel_choices().is_empty()))
    }

    /// Compiles the kernels that a test needs, some of which serve only at depth.
    pub fn warm_up(&mut self, Test { phase, depth }: Test) -> Result<()> {
        let phase = match phase {
            Phase::Prefill { tokens } => Phase::Prefill { tokens: tokens.min(WARM_UP_TOKENS) },
            Phase::Decode { tokens, sequences } => Phase::Decode { tokens: tokens.min(2), sequences },
        };
        self.run(Test { phase, depth }).map(drop)
    }

    /// Brings the sequences of `test` to its depth, which [`Self::run`] would otherwise do before it starts its clock.
    pub fn prepare(&mut self, test: Test) -> Result<()> {
        self.go_to(test.depth, test.phase.sizes().2)
    }

    /// The tokens a second of one run.
    pub fn run(&mut self, test: Test) -> Result<f64> {
        let (prompt, generate, sequences) = test.phase.sizes();
        self.prepare(test)?;
        let (prompt, started) = (self.tokens(0..prompt), Instant::now());
        match &mut self.sessions[..sequences] {
            [(only, _)] => only.generate(&prompt, &Sampling::greedy(), generate)?.try_for_each(|token| token.map(drop)),
            several => decode_together(&self.model, several, &prompt, generate),
        }?;
        Ok(test.phase.tokens() as f64 / started.elapsed().as_secs_f64())
    }

    /// Ids from all over the vocabulary.
    fn tokens(&self, positions: std::ops::Range<usize>) -> Vec<u32> {
        positions.map(|position| ((position as u64 * 7919 + 13) % self.model.vocabulary() as u64) as u32).collect()
    }

    fn go_to(&mut self, depth: usize, sequences: usize) -> Result<()> {
        for index in 0..sequences {
            if index == self.sessions.len() {
                self.sessions.push((self.model.session()?, 0));
            }
            let more = self.tokens(self.sessions[index].1..depth);
            let (session, reached) = &mut self.sessions[index];
            session.rewind(depth.min(*reached))?;
            if !more.is_empty() {
                session.feed(&more)?;
            }
            if std::mem::replace(reached, depth) != depth {
                session.checkpoint();
            }
        }
        Ok(())
    }
}

/// Generates `limit` tokens in each session, in the batches that a scheduler would make.
fn decode_together(model: &Model, sessions: &mut [(Session, usize)], prompt: &[u32], limit: usize) -> Result<()> {
    let (mut batcher, mut texts) = (Batcher::new(None), Vec::new());
    for (session, _) in sessions {
        let completion =
            Completion::new(&model.0.limits, [session.tokens(), prompt].concat(), Sampling::greedy(), limit)?;
        session.state.aim_at(completion.len());
        texts.push((&mut session.state, completion, Drafters::default()));
    }
    while texts.iter().any(|(_, completion, _)| !completion.is_at_limit()) {
        let unfinished = (0..).zip(&mut texts).filter(|(_, (_, completion, _))| !completion.is_at_limit());
        let mut lanes = Vec::from_iter(unfinished.map(|(id, (state, completion, drafters))| Lane {
            id: RequestId(id),
            state,
            goal: Goal::Generate { completion, masked: Masked::Never, drafters },
        }));
        for report in model.runner().block_on(|runner| batcher.poll(runner, model, &mut lanes, false)) {
            let (state, completion, _) = &mut texts[report.id.0 as usize];
            for outcome in report.outcomes {
                completion.accept(outcome?, state, None, &[])?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use super::*;
    use crate::Options;
    use crate::synthetic::Shape;

    #[test]
    fn a_rate_is_the_median_with_half_the_range() {
        let odd = Rate::new(100, vec![50.0, 100.0, 10.0]);
        assert_eq!((odd.tokens_per_second, odd.spread, odd.runs), (50.0, 0.9, vec![50.0, 100.0, 10.0]));
        assert_eq!(Rate::new(100, vec![100.0, 50.0]).tokens_per_second, 75.0);
    }

    #[test]
    fn each_of_several_sequences_decodes_what_it_would_alone_at_every_depth() {
        for kind in ["llama", "qwen35"] {
            let options = Options { context: Some(64), ..Options::default() };
            let model =
                Model::load(Shape::small(kind).build().unwrap(), &options, |_| ControlFlow::Continue(())).unwrap();
            let (mut alone, mut together) = (Timer::new(&model), Timer::new(&model));
            for depth in [20, 20, 0, 9, 30] {
                alone.run(Test { phase: Phase::Decode { tokens: 5, sequences: 1 }, depth }).unwrap();
                together.run(Test { phase: Phase::Decode { tokens: 5, sequences: 3 }, depth }).unwrap();
                let expected = alone.sessions[0].0.tokens();
                assert_eq!(expected.len(), depth + 5);
                assert_eq!(Vec::from_iter(together.sessions.iter().map(|(each, _)| each.tokens())), [expected; 3]);
            }
        }
    }
}
