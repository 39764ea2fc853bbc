//! Gives the memory of dropped sessions back.

use std::ops::Deref;
use std::sync::Arc;

use super::Model;
use crate::runtime::Executors;
use crate::state::PageMemory;

/// A model, as held by something that has sequences in its pools. It must be dropped after them, so its field comes last.
pub struct Tenant {
    model: Model,
}

impl Tenant {
    pub fn of(model: &Model) -> Self {
        Self { model: model.clone() }
    }
}

impl Deref for Tenant {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}

impl Drop for Tenant {
    /// Shrinking waits for the GPUs. So where this may be a frame, it is left to the next call that is allowed to wait.
    fn drop(&mut self) {
        let shared = &self.0;
        let is_in_an_app = shared.gpus.iter().any(|(gpu, _)| gpu.adopted.is_some());
        if let Ok(mut runner) = shared.runner.try_lock()
            && runner.devices.allowance.is_none()
            && !is_in_an_app
            && Arc::strong_count(shared) > 1
        {
            self.shrink_pools(&mut runner);
        }
    }
}

impl Model {
    /// Shrinks the pools that are much too large. If that fails, they only stay so.
    pub(super) fn shrink_pools(&self, runner: &mut Executors) {
        self.0.pools.trim(|keeping, pages, used| drop(runner.block_on(|runner| runner.resize(keeping, pages, used))));
    }
}
