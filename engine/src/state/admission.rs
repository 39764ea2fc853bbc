//! Makes new sequences, each with room reserved for a whole context.

use std::sync::Arc;
use std::task::{Poll, ready};

use super::reservation::Reservation;
use super::table::Table;
use super::{PageMemory, Pools, SequenceState};
use crate::Result;

/// Sequences for which the pools are growing, once for all of them. Dropping it gives up what has been reserved.
pub struct Admission {
    pools: Arc<Pools>,
    /// Each sequence's tables, in as many pools as have grown.
    tables: Vec<Vec<Table>>,
}

impl Admission {
    /// `count` must be at least 1.
    pub fn new(pools: &Arc<Pools>, count: usize) -> Self {
        Self { pools: pools.clone(), tables: vec![Vec::new(); count] }
    }

    pub fn count(&self) -> usize {
        self.tables.len()
    }

    /// Ready with all the sequences, or with none.
    pub fn poll(&mut self, memory: &mut impl PageMemory) -> Poll<Result<Vec<SequenceState>>> {
        for pool in &self.pools.each[self.tables[0].len()..] {
            let reservations = ready!(Reservation::several(pool, self.tables.len(), memory))?;
            self.tables.iter_mut().zip(reservations).for_each(|(tables, own)| tables.push(Table::new(own)));
        }
        let sequence = |tables: &mut Vec<Table>| SequenceState::new(self.pools.clone(), std::mem::take(tables));
        Poll::Ready(Ok(self.tables.iter_mut().map(sequence).collect()))
    }
}
