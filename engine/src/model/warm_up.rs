//! Runs every kind of step once before anybody waits for it.

use std::task::ready;

use super::Model;
use super::pass::Goal;
use crate::program::{MAX_LOGIT_ROWS, MAX_MATVEC_TOKENS, Sequence};
use crate::sample::Draw;
use crate::{Result, Sampling, gpu};

/// A step of this many tokens goes through the matmul kernels.
const MANY: usize = 32;
/// A position that is deep enough that attention is split, and takes a share of the time that can be measured.
const DEPTH: usize = 1024;

impl Model {
    /// Compiles and times every kernel now, so that no [`poll`](crate::Chat::poll) has to. It takes a dozen short steps,
    /// and a session meanwhile. A load onto [the caller's device](crate::device::Gpu::adopt) ends with this.
    pub fn warm_up(&self) -> Result<()> {
        self.warm_up_while(|| Ok(()))
    }

    /// As [`Self::warm_up`], but it calls `go_on` before each step, and stops at an error.
    pub(super) fn warm_up_while(&self, go_on: impl Fn() -> Result<()>) -> Result<()> {
        let (mut session, plan, rules) = (self.session()?, self.plan(), Sampling::default());
        let draw = Draw { rules: &rules, recent: &[], noise: rules.noise(0) };
        // The first time round a driver may still be compiling, so only the second is timed.
        for wait in [gpu::Executor::wait, gpu::Executor::rehearse] {
            for (depth, count) in
                [0, DEPTH].into_iter().flat_map(|depth| [1, MAX_MATVEC_TOKENS, MANY].map(|n| (depth, n)))
            {
                go_on()?;
                let runner = &mut *self.runner();
                let count = count.min(plan.batch);
                let goal = match (depth, count) {
                    (0, 1) if runner.samples_on_gpu() => Goal::token(&draw),
                    (0, 1..=MAX_LOGIT_ROWS) => Goal::Logits((0..count).collect()),
                    // At a depth the cache holds rubbish, from which no token can be sampled.
                    _ => Goal::Logits(Vec::new()),
                };
                // Tokens that were all alike would all choose the same experts.
                let mut pass = runner.new_pass((0..count).map(|at| (at % self.vocabulary()) as u32).collect(), goal);
                let position = depth.min(plan.context - count);
                let sequences = &mut [Sequence { cache: session.caches(), position, tokens: count, bank: 0 }];
                runner.block_with(wait, |runner| {
                    ready!(runner.launch(&mut pass, sequences))?;
                    runner.collect(&mut pass)
                })?;
            }
        }
        Ok(())
    }
}
