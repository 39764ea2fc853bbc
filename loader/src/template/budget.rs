//! The work and memory that rendering may take, which grow with the conversation.

use std::time::Duration;

use web_time::Instant;

/// The largest source of a template.
pub const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The cause that is given when a template runs out of its budget.
pub const EXHAUSTED: &str = "it does far more work than a conversation of this size needs";

#[derive(Clone, Copy)]
pub struct Budget {
    /// The work that is allowed. One unit buys an instruction or 64 allocated bytes, and a microsecond.
    pub fuel: u64,
    /// The largest size of the prompt, and of any one value.
    pub bytes: usize,
}

impl Budget {
    pub const BASE: Self = Self { fuel: 1_000_000, bytes: 1 << 20 };

    /// Makes room for one more of the caller's strings, with its markup and escapes.
    pub fn allow(&mut self, text: &str) {
        self.fuel += 2000 + text.len() as u64;
        self.bytes += 512 + 8 * text.len();
    }

    /// When a render that starts now must have ended.
    pub fn deadline(self) -> Instant {
        Instant::now() + Duration::from_micros(self.fuel)
    }
}
