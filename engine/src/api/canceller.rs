use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

/// Stops a [`Session`](crate::Session) or a [`Chat`](crate::Chat) from another thread.
#[derive(Debug, Clone)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Makes the call in progress, or else the next, end with [`Error::Cancelled`] before its next step.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Fails if [`Self::cancel`] has been called since the last check.
    pub(crate) fn check(&self) -> Result<()> {
        if self.0.swap(false, Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}
