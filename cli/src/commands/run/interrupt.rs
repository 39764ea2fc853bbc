//! Lets Ctrl-C stop an answer, or the reading of a long prompt, and not the program.

use std::time::Instant;

use anyhow::Result;
use onecopy::Session;

use crate::ctrl_c::Catch;

/// A prompt is read in pieces of about this long, with a look at the keyboard between them.
const PIECE_SECONDS: f64 = 1.0;
/// Fewer tokens would waste a pass over the weights.
const MIN_PIECE: usize = 32;

pub struct Interrupt {
    ctrl_c: Catch,
    piece: usize,
    /// More tokens would be no faster.
    batch: usize,
}

impl Interrupt {
    pub fn new(batch: usize) -> Result<Self> {
        Ok(Self { ctrl_c: Catch::new()?, piece: MIN_PIECE, batch })
    }

    pub fn reset(&self) {
        self.ctrl_c.reset();
    }

    pub fn is_pressed(&self) -> bool {
        self.ctrl_c.is_pressed()
    }

    /// Feeds the session all but the last piece of `prompt`, unless Ctrl-C comes first. That piece is never a few
    /// tokens: it holds the opening of the reply, which the next turn may rewrite.
    pub fn feed_most(&mut self, session: &mut Session, prompt: &[u32]) -> onecopy::Result<()> {
        while prompt.len() - session.tokens().len() >= self.piece + MIN_PIECE && !self.is_pressed() {
            let started = Instant::now();
            session.feed(&prompt[session.tokens().len()..][..self.piece])?;
            let affordable = (self.piece as f64 * PIECE_SECONDS / started.elapsed().as_secs_f64()) as usize;
            self.piece = (affordable.min(self.batch) / MIN_PIECE).max(1) * MIN_PIECE;
        }
        Ok(())
    }
}
