//! What runs batches, as the scheduler sees it.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::task::Poll;

use super::Allowance;
use crate::Result;
use crate::platform::Instant;
use crate::program::{Arithmetic, Batch, Outcome};
use crate::state::PageMemory;

/// Runs batches in the order in which they are submitted.
///
/// Nothing here waits for a GPU. It is [`Poll::Pending`] instead, and is to be asked again.
pub trait Runner: PageMemory {
    /// How many of the tokens of `sequences` one batch should take, if no more than `most` are wished for. Each sequence
    /// is the positions that it has yet to cache. An encoder takes only whole sequences, and at least one.
    fn batch_limit(&mut self, sequences: &[Range<usize>], most: usize, arithmetic: Arithmetic) -> Result<usize>;

    /// Whether a long batch streams weights to a GPU. Halving such a batch saves little of its time.
    fn streams(&self) -> bool {
        false
    }

    /// Whether the model has a draft head with a KV cache of its own.
    fn has_head_with_cache(&self) -> bool {
        false
    }

    /// The time that the present frame may spend, or `None` while the caller can wait.
    fn allowance(&self) -> Option<Allowance> {
        None
    }

    /// When it last took any batch further.
    fn last_work(&self) -> Option<Instant>;

    /// Whether the next batch can take the tokens that this one samples, before the host has seen them.
    fn can_follow(&self, ticket: &Ticket) -> bool;

    /// Takes a batch. If this fails, the batch has changed nothing. Otherwise the batch runs, even
    /// if its ticket is dropped, or else the runner fails for good: its sequences count on their tokens being cached.
    ///
    /// For a caller that can wait, layers on the CPU may run within this call.
    fn submit(&mut self, batch: Batch) -> Result<Ticket>;

    /// Gives `each` the batch's outcomes as they come, with their sequences' indices. Ready once the batch is done.
    fn poll(&mut self, ticket: &Ticket, each: &mut dyn FnMut(usize, Result<Outcome>)) -> Poll<Result<()>>;
}

/// The claim to one batch's outcomes.
#[derive(Default)]
pub struct Ticket(Arc<()>);

/// The runner's half of a [`Ticket`].
#[derive(Clone, Default)]
pub struct Stub(Weak<()>);

impl Ticket {
    pub fn stub(&self) -> Stub {
        Stub(Arc::downgrade(&self.0))
    }
}

impl Stub {
    pub fn is_of(&self, ticket: &Ticket) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&ticket.0)
    }

    /// Whether its ticket has been dropped, so that nobody will ask for the outcomes.
    pub fn is_abandoned(&self) -> bool {
        self.0.strong_count() == 0
    }
}
