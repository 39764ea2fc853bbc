//! Runs every kind of step once before anybody waits for it.

use std::task::Poll;

use super::Model;
use crate::platform::CAN_WAIT;
use crate::program::{Arithmetic, Batch, Input, MATVEC_TILE, MAX_LOGIT_ROWS, Wanted};
use crate::runtime::{Executors, Runner};
use crate::sample::Draw;
use crate::schedule::{Feed, submit};
use crate::{Result, Sampling, gpu};

/// A step of this many tokens goes through the matmul kernels.
const MANY: usize = 32;
/// A position that is deep enough that attention is split, and takes a share of the time that can be measured. It is
/// within the pages that every model starts with.
const DEPTH: usize = 1024 - MANY;

impl Model {
    /// Compiles and times every kernel now, so that no [`poll`](crate::Chat::poll) has to. It takes a dozen short steps,
    /// and a session meanwhile. A load onto [the caller's device](crate::device::Gpu::adopt) ends with this.
    pub fn warm_up(&self) -> Result<()> {
        self.small_model().map_or(Ok(()), Self::warm_up)?;
        self.warm_up_while(|| Ok(()))
    }

    /// As [`Self::warm_up`], but it calls `go_on` before each step, and stops at an error.
    pub(super) fn warm_up_while(&self, go_on: impl Fn() -> Result<()>) -> Result<()> {
        if CAN_WAIT { pollster::block_on(self.warming_up(go_on)) } else { Err(gpu::cannot_wait()) }
    }

    /// The steps of a warm-up. Only in a browser is it ever pending.
    pub(super) async fn warming_up(&self, mut go_on: impl FnMut() -> Result<()>) -> Result<()> {
        let (mut session, plan) = (self.session()?, self.plan());
        let state = &mut session.state;
        self.runner().devices.gpus().try_for_each(gpu::Executor::compile_layers)?;
        let sampled = || Wanted::Tokens(vec![Draw::after(Sampling::default(), &[], 0)]);
        // The first time round a driver may still be compiling, so only the second is timed.
        for wait in [gpu::Executor::wait_if_possible, gpu::Executor::rehearse] {
            let depths = if self.0.limits.is_encoder { &[0][..] } else { &[0, DEPTH] };
            for (depth, count) in depths.iter().flat_map(|&depth| [1, MATVEC_TILE, MANY].map(|n| (depth, n))) {
                go_on()?;
                let count = count.min(plan.batch);
                let wanted = match (depth, count) {
                    _ if !self.0.limits.has_logits => Wanted::Hidden,
                    (0, 1) => sampled(),
                    (0, 1..=MAX_LOGIT_ROWS) => Wanted::Logits(count),
                    // A batch that wants nothing leaves out the last feed-forward network.
                    (0, _) => Wanted::Hidden,
                    (_, 1) => Wanted::Tokens(vec![Draw::given(0, 1)]),
                    _ => Wanted::Nothing,
                };
                // The depth is reached by steps that are never run, so its pages hold rubbish and outcomes mean nothing.
                state.go_back(0);
                for skipped in vec![0; depth.min(plan.context - count)].chunks(plan.batch) {
                    let mut prepare = |runner: &mut _| state.prepare(skipped.len(), false, runner);
                    self.until_ready(wait, |runner| self.0.pools.with_room(runner, &mut prepare)).await?;
                    state.commit(skipped);
                }
                // Tokens that were all alike would all choose the same experts.
                let input = Input::Tokens((0..count).map(|at| (at % self.vocabulary()) as u32).collect());
                let submit = |runner: &mut Executors| {
                    let feed = Feed { state, input: input.clone(), wanted: wanted.clone(), is_tentative: false };
                    submit(runner, vec![feed], Arithmetic::for_tokens(count))
                };
                let ticket = self.until_ready(wait, submit).await?;
                self.until_ready(wait, |runner| runner.poll(&ticket, &mut |_, _| ())).await?;
            }
            if self.has_head() {
                let (hidden, appends) = (vec![0.0; self.width()], self.runner().has_head_with_cache());
                let input = Input::Paired { tokens: vec![0], hidden, appends };
                let batch = Batch::of(state.describe_for_head(state.cached() - 1, input, sampled()));
                let ticket = self.runner().submit(batch)?;
                self.until_ready(wait, |runner| runner.poll(&ticket, &mut |_, _| ())).await?;
            }
        }
        Ok(())
    }

    /// Repeats `work` until it is ready. Where `wait` cannot wait, the GPUs are awaited.
    async fn until_ready<T>(
        &self,
        wait: fn(&mut gpu::Executor),
        mut work: impl FnMut(&mut Executors) -> Poll<Result<T>>,
    ) -> Result<T> {
        loop {
            let progress = self.runner().block_with(wait, &mut work);
            if let Poll::Ready(result) = progress {
                return result;
            }
            for (_, context) in &self.0.gpus {
                context.settled().await?;
            }
        }
    }
}
