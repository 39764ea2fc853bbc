//! One pass over the weights, for the next tokens of one or more sessions.

use std::task::{Poll, ready};

use super::Session;
use super::pass::{Goal, Output, Pass};
use crate::Result;
use crate::runtime::runner::Runner;
use crate::sample::require_finite;

/// The tokens that a step takes of some feeds, before it has a goal.
pub struct Cut {
    tokens: Vec<u32>,
    /// Of the first feeds. The others get none.
    pub counts: Vec<usize>,
}

impl Cut {
    /// Takes from each of `feeds` in turn: `most` in all, or as many as the runner allows. Each feed is a session's
    /// length and one or more tokens that it has admitted.
    pub fn new(runner: &mut Runner, feeds: &[(usize, &[u32])], most: usize) -> Result<Self> {
        let deepest = feeds.iter().map(|&(position, _)| position).max().unwrap_or(0);
        let limit = runner.step_limit(deepest, feeds.iter().map(|(_, own)| own.len()).sum(), most)?;
        let (mut tokens, mut counts) = (Vec::with_capacity(limit), Vec::new());
        for (_, own) in feeds {
            let count = own.len().min(limit - tokens.len());
            tokens.extend_from_slice(&own[..count]);
            counts.extend((count > 0).then_some(count));
        }
        Ok(Self { tokens, counts })
    }

    /// The last row of each feed for which `wanted` holds, given its index and its count.
    pub fn last_rows(&self, wanted: impl Fn(usize, usize) -> bool) -> Vec<usize> {
        let mut end = 0;
        let row = |(feed, &count): (usize, &usize)| {
            end += count;
            wanted(feed, count).then_some(end - 1)
        };
        self.counts.iter().enumerate().filter_map(row).collect()
    }

    pub fn toward(self, goal: Goal, runner: &mut Runner) -> Step {
        Step { pass: runner.new_pass(self.tokens, goal), counts: self.counts, is_launched: false }
    }
}

/// Dropped before it is launched, it has changed nothing.
pub struct Step {
    pub pass: Pass,
    /// For each session.
    pub counts: Vec<usize>,
    is_launched: bool,
}

impl Step {
    /// Of a pass that has been launched on one token, which its session now has.
    pub fn queued_ahead(pass: Pass) -> Self {
        Self { pass, counts: vec![1], is_launched: true }
    }

    /// Once this is ready, `sessions` have the tokens.
    pub fn launch(&mut self, runner: &mut Runner, sessions: &mut [&mut Session]) -> Poll<Result<()>> {
        if !self.is_launched {
            let mut sequences = Vec::with_capacity(sessions.len());
            for (session, &count) in sessions.iter_mut().zip(&self.counts) {
                sequences.push(ready!(session.begin(runner, count))?);
            }
            ready!(runner.launch(&mut self.pass, &mut sequences))?;
            let mut rest = &self.pass.tokens[..];
            for (session, &count) in sessions.iter_mut().zip(&self.counts) {
                session.commit(rest.split_off(..count).expect("the counts add up to the tokens"));
            }
            self.is_launched = true;
        }
        Poll::Ready(Ok(()))
    }

    pub fn poll(&mut self, runner: &mut Runner, sessions: &mut [&mut Session]) -> Poll<Result<Output>> {
        ready!(self.launch(runner, sessions))?;
        runner.collect(&mut self.pass)
    }

    /// Runs it to its end, and gives `each` the rows that were its goal, a few at a time.
    pub fn run(
        &mut self,
        runner: &mut Runner,
        sessions: &mut [&mut Session],
        mut each: impl FnMut(&[f32]),
    ) -> Result<()> {
        loop {
            if let Output::Rows(rows) = runner.block_on(|runner| self.poll(runner, sessions))? {
                require_finite(&rows)?;
                each(&rows);
            }
            if !self.pass.has_more() {
                return Ok(());
            }
        }
    }
}
