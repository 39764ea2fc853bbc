//! Tells whether a scheduler that others wait for is still being called.

use std::sync::Mutex;
use std::time::Duration;

use super::lock;
use crate::platform::Instant;

/// Nobody waits for what has stood still for this long, since its caller may be the one who is waiting.
pub const IDLE: Duration = Duration::from_secs(1);

/// When a scheduler was last called.
pub struct Pulse(Mutex<Instant>);

impl Pulse {
    pub fn new(now: Instant) -> Self {
        Self(now.into())
    }

    pub fn beat(&self, now: Instant) {
        *lock(&self.0) = now;
    }

    pub fn is_alive(&self, now: Instant) -> bool {
        now.duration_since(*lock(&self.0)) < IDLE
    }
}
