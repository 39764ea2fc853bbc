//! Gives the memory of dropped sessions back.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Model;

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
        shared.has_lost_a_tenant.store(true, Ordering::Relaxed);
        if let Some(mut runner) = shared.try_runner()
            && runner.devices.allowance.is_none()
            && !self.is_in_an_app()
            && Arc::strong_count(shared) > 1
        {
            shared.tidy(&mut runner);
        }
    }
}
