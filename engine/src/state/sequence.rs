//! One sequence's tokens, and the pages that cache them.

use std::ops::Range;
use std::sync::Arc;

use super::hidden::LastHidden;
use super::table::{Entry, Table};
use super::{Obstacle, PageMemory, Pools, Reservation, Views};
use crate::program::{Input, Keeping, MAX_GUESS, Pages, Sequence, Wanted};

/// A clone is a fork. It shares every page, and either of the two copies a page before writing to it.
#[derive(Clone)]
pub struct SequenceState {
    tokens: Vec<u32>,
    /// How many of the tokens the pages have: all, unless they are being prefilled again.
    cached: usize,
    /// Whether the pages were filled with RoPE's factors for a long text.
    is_long: bool,
    tables: Vec<Table>,
    /// The lengths to keep within reach, oldest first.
    checkpoints: Vec<usize>,
    /// The step that was last prepared, until it is committed. Preparing another gives it up.
    open: Option<OpenStep>,
    reservation: Reservation,
    pub hidden: LastHidden,
    pub views: Views,
}

#[derive(Clone, Copy)]
struct OpenStep {
    /// Its tokens that have not been committed.
    tokens: usize,
    is_guess: bool,
    /// Whether any of a guess has been.
    has_begun: bool,
}

impl SequenceState {
    /// An empty sequence.
    pub fn new(reservation: &Reservation) -> Self {
        let tables = reservation.pools().each.iter().map(|pool| Table::new(pool.keeping));
        Self::of(reservation, Vec::new(), false, tables.collect())
    }

    /// A sequence whose `tables`, one for each pool, have cached its `tokens`.
    pub(super) fn of(reservation: &Reservation, tokens: Vec<u32>, is_long: bool, tables: Vec<Table>) -> Self {
        let (cached, reservation, (hidden, views)) = (tokens.len(), reservation.clone(), Default::default());
        Self { tokens, cached, is_long, tables, checkpoints: Vec::new(), open: None, reservation, hidden, views }
    }

    pub fn reservation(&self) -> &Reservation {
        &self.reservation
    }

    pub fn pools(&self) -> &Arc<Pools> {
        self.reservation.pools()
    }

    /// Its cached tokens, whether they have RoPE's long factors, and tables that share their pages. It must never be
    /// forked afterwards, since both would then add to its last page.
    pub(super) fn lend(&mut self) -> (Vec<u32>, bool, Vec<Table>) {
        let tables = self.tables.iter_mut().map(|table| table.lend(self.cached)).collect();
        (self.tokens[..self.cached].to_vec(), self.is_long, tables)
    }

    pub(super) fn tables(&self) -> &[Table] {
        &self.tables
    }

    /// Gives it a page that has been filled for it.
    pub(super) fn insert(&mut self, keeping: Keeping, key: usize, entry: Entry) {
        let table = self.tables.iter_mut().find(|table| table.keeping == keeping).expect("each pool has a table");
        table.entries.insert(key, entry);
    }

    /// How many more pages it takes from the pool at this index to reach `len` tokens.
    pub(super) fn lacks(&self, pool: usize, len: usize) -> usize {
        self.tables[pool].lacks(self.cached, len.max(self.cached), self.pools().capacity)
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many of its tokens the pages have.
    pub fn cached(&self) -> usize {
        self.cached
    }

    /// The positions of this many tokens after the cached ones.
    pub fn next_positions(&self, tokens: usize) -> Range<usize> {
        self.cached..self.cached + tokens
    }

    /// How many cached tokens are valid for a text of `len` tokens. Phi-3 rotates all of a text by other factors once
    /// it is long.
    pub fn cached_for(&self, len: usize) -> usize {
        if self.is_long == self.pools().is_long(len) { self.cached } else { 0 }
    }

    /// Empties the cache if it does not serve a text of `len` tokens.
    pub fn aim_at(&mut self, len: usize) {
        let is_long = self.pools().is_long(len);
        if std::mem::replace(&mut self.is_long, is_long) != is_long {
            self.truncate_cache(0);
        }
    }

    /// Whether it has recurrent state, which exists only between steps.
    pub fn is_recurrent(&self) -> bool {
        self.tables.iter().any(|table| table.keeping == Keeping::Recurrent)
    }

    /// Keeps `len` within reach, in place of the oldest checkpoint if there are too many. It may lie ahead, provided
    /// that with recurrent state a step will end there.
    pub fn checkpoint(&mut self, len: usize) {
        if len > 0 && !self.checkpoints.contains(&len) {
            self.checkpoints.push(len);
            self.checkpoints.drain(..self.checkpoints.len().saturating_sub(self.pools().checkpoints));
        }
    }

    /// The longest length, up to `len`, that it can go back to.
    pub fn rewind_point(&self, len: usize) -> usize {
        let len = len.min(self.cached);
        let points = self.checkpoints.iter().copied().filter(|&point| point < len).chain([len]);
        points.filter(|&point| self.tables.iter().all(|table| table.reaches(point))).max().unwrap_or(0)
    }

    /// Goes back to the rewind point for `len`, which takes no work until the next step.
    pub fn go_back(&mut self, len: usize) {
        let point = self.rewind_point(len);
        self.tokens.truncate(point);
        self.truncate_cache(point);
    }

    fn truncate_cache(&mut self, len: usize) {
        (self.cached, self.open) = (len, None);
        self.checkpoints.retain(|&point| point <= len);
        self.tables.iter_mut().for_each(|table| table.truncate(len));
    }

    /// Gets pages for a step of this many tokens after its cached ones. The sequence stays as long as it is until
    /// [`Self::commit`], so a step that is given up leaves no trace.
    ///
    /// Of a step that `is_tentative`, any first few tokens can be committed. Of another, all must be or none.
    pub fn prepare(&mut self, tokens: usize, is_tentative: bool, memory: &mut impl PageMemory) -> Result<(), Obstacle> {
        let capacity = self.pools().capacity;
        let (positions, is_guess) = (self.next_positions(tokens), is_tentative && tokens > 1);
        assert!(positions.end <= capacity.context && tokens <= capacity.batch && (!is_guess || tokens <= MAX_GUESS));
        // A window can go back by a batch, even from before a step that was queued ahead.
        let floor = positions.end.saturating_sub(capacity.batch + 1);
        self.open = None;
        for table in &mut self.tables {
            table.prepare(positions.clone(), floor, &self.checkpoints, &self.reservation, memory)?;
        }
        self.open = Some(OpenStep { tokens, is_guess, has_begun: false });
        Ok(())
    }

    /// Its part of a batch, for the step that has just been prepared.
    pub fn describe(&self, input: Input, wanted: Wanted) -> Sequence {
        let (OpenStep { tokens, is_guess, .. }, mut pages) = (self.open.expect("a step is open"), Pages::default());
        self.tables.iter().for_each(|table| table.describe(self.next_positions(tokens), is_guess, &mut pages));
        Sequence {
            input,
            position: self.cached,
            is_long: self.is_long,
            sight: self.views.sight(self.cached),
            pages,
            wanted,
        }
    }

    /// Whether some of a guess has been committed, and no step has been prepared since.
    pub fn is_within_a_guess(&self) -> bool {
        self.open.is_some_and(|step| step.has_begun)
    }

    /// A batch's sequence for the model's head, at positions that have been cached or prepared.
    pub fn describe_for_head(&self, position: usize, input: Input, wanted: Wanted) -> Sequence {
        let tables = self.tables.iter().filter(|table| table.keeping != Keeping::Recurrent);
        let pages = Pages { tables: tables.map(|table| table.page_table(position)).collect(), recurrence: None };
        Sequence { input, position, is_long: self.is_long, sight: self.views.sight(position), pages, wanted }
    }

    /// Takes the next tokens of the step that was last prepared, and has been submitted, as `accepted`. A guess can be
    /// committed a few at a time, and the rest is forgotten. Only the tables change, so it takes no pass over the weights
    /// and asks nothing of an executor.
    pub fn commit(&mut self, accepted: &[u32]) {
        let OpenStep { tokens, is_guess, has_begun } = self.open.take().expect("a step is open");
        assert!(accepted.len() <= tokens && (is_guess || accepted.is_empty() || accepted.len() == tokens));
        if is_guess && !accepted.is_empty() {
            let written = if has_begun { self.cached } else { self.cached + tokens };
            self.tables.iter_mut().for_each(|table| table.accept_guess(written, self.cached, accepted.len()));
            self.open = Some(OpenStep { tokens: tokens - accepted.len(), is_guess, has_begun: true });
        }
        self.tokens.extend(accepted.iter().skip(self.tokens.len() - self.cached));
        self.cached += accepted.len();
    }
}
