//! How much memory a model has, and how it gives that back: to its caller, to other models, and when idle.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use super::{Model, Shared};
use crate::plan::{Amounts, Plan};
use crate::platform::Instant;
use crate::runtime::{Executors, Runner};
use crate::state::{Holder, IDLE};

/// An idle model keeps a prefix and its tower for this long, and its last prefix for good.
const PREFIX_LIFE: Duration = Duration::from_secs(600);

/// What another model has asked for while the runner was busy.
#[derive(Default)]
pub struct Demand {
    /// The part of the spare memory to give back, until that has been done.
    part: Option<f64>,
    made: Option<Instant>,
}

impl Model {
    /// The longest text that it has the memory for now, if no other request or session has any. That is
    /// [the plan's context](Plan::context), unless other models or programs have taken memory since.
    pub fn context_that_fits(&self) -> usize {
        self.0.pools.longest_text()
    }

    /// The bytes that it holds in the CPU's layers and in checkpoints now, as its plan counts them.
    pub fn cpu_bytes(&self) -> u64 {
        self.0.pools.cpu_bytes() + self.small_model().map_or(0, Self::cpu_bytes) + self.tower_bytes()[1]
    }

    /// Forgets the prompts and answers that are kept for later requests, and frees all the memory that no request or
    /// session has. It waits for the GPUs.
    pub fn clear_cache(&self) {
        self.small_model().into_iter().for_each(Self::clear_cache);
        self.0.eyes.iter().for_each(|eyes| _ = eyes.resident.unload(|_| true));
        let runner = &mut *self.runner();
        self.0.pools.prefixes().0.clear();
        if self.0.finish_resizes(runner) && self.0.pools.tighten(runner) {
            self.0.finish_resizes(runner);
        }
    }

    /// Takes the writing of its prefixes to the disk a page further, and returns whether there may be more to write. It
    /// never waits for the disk. It is to be called when no request is running, since it may read a page from a GPU.
    #[doc(hidden)]
    pub fn save_prompts(&self) -> io::Result<bool> {
        let Some(disk) = &self.0.pools.disk else { return Ok(false) };
        self.runner().block_on(|runner| disk.save_next(&self.0.pools, runner)).map_err(io::Error::other)?
    }

    /// Frees what an idle model should not keep: most of its free pages, old prefixes, and any that other programs need
    /// the memory of. It is to be called every few seconds.
    #[doc(hidden)]
    pub fn rest(&self) {
        self.small_model().into_iter().for_each(Self::rest);
        let is_needless = |used: Instant| used.elapsed() > PREFIX_LIFE || self.0.pools.account.is_overdrawn();
        self.0.eyes.iter().for_each(|eyes| _ = eyes.resident.unload(is_needless));
        let (runner, pools) = (&mut *self.runner(), &self.0.pools);
        let has_expired = pools.prefixes().expire(PREFIX_LIFE);
        if has_expired {
            pools.tighten(runner);
        } else {
            pools.trim(runner);
        }
        self.0.finish_resizes(runner);
        while pools.spare().0.iter().any(|(_, bytes)| bytes > 0)
            && pools.account.is_overdrawn()
            && self.0.give_back_with(0.0, runner)
        {}
    }
}

impl Shared {
    fn demand(&self) -> MutexGuard<'_, Demand> {
        self.demand.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether all are done. If a device has failed, the next batch says so.
    fn finish_resizes(&self, runner: &mut Executors) -> bool {
        matches!(runner.block_if_possible(|runner| self.pools.finish_resizes(runner)), Poll::Ready(Ok(())))
    }

    fn give_back_with(&self, part: f64, runner: &mut Executors) -> bool {
        self.finish_resizes(runner) && self.pools.give_back(part, runner) && self.finish_resizes(runner)
    }

    /// Does what had to be put off until the runner was free and allowed to wait.
    pub(super) fn tidy(&self, runner: &mut Executors) {
        let demanded = self.demand().part.take();
        demanded.map(|part| self.give_back_with(part, runner));
        if self.finish_resizes(runner) && self.has_lost_a_tenant.swap(false, Ordering::Relaxed) {
            self.pools.trim(runner);
            self.finish_resizes(runner);
        }
    }
}

impl Holder for Shared {
    fn spare(&self) -> (Amounts, Option<Instant>) {
        self.pools.spare()
    }

    /// The caller has its own model's runner, so waiting for this one could be a deadlock.
    fn give_back(&self, part: f64) -> bool {
        let Some(mut runner) = self.try_runner() else {
            *self.demand() = Demand { part: Some(part), made: Some(Instant::now()) };
            return false;
        };
        self.demand().part = None;
        let allowance = runner.devices.allowance.take();
        let has_given = self.give_back_with(part, &mut runner);
        runner.devices.allowance = allowance;
        has_given
    }

    /// It counts as working if it was too busy to give memory back just now, so that whoever asked tries again.
    fn is_working(&self) -> bool {
        let Some(runner) = self.try_runner() else { return true };
        runner.last_work().max(self.demand().made).is_some_and(|time| time.elapsed() < IDLE)
    }

    /// Two plans for one load differ in the memory that they found free.
    fn has_plan(&self, plan: &Plan) -> bool {
        let weights =
            |plan: &Plan| Vec::from_iter(plan.devices.iter().map(|device| (device.index, device.bytes.weights)));
        weights(&self.plan) == weights(plan)
    }
}
