//! A model's executors, which all its sequences take turns with. They are the [`Runner`] of a real model.
//!
//! A caller that can wait uses [`Executors::block_on`]. One that cannot gives the GPUs a frame's work and comes back.

use std::ops::Range;
use std::task::{Poll, ready};

use super::devices::{Allowance, Devices};
use super::flight::Flight;
use super::head::LoadedHead;
use super::moves::{Direction, Moves};
use super::runner::{Runner, Stub, Ticket};
use super::span::Span;
use crate::plan::Target;
use crate::platform::{CAN_WAIT, Instant};
use crate::program::{
    Arithmetic, Batch, CUT_MULTIPLE, Keeping, MATVEC_TILE, MAX_SEQUENCES, Outcome, Sequence, first_rows,
};
use crate::state::{PageMemory, StoredPage};
use crate::{Error, Result, gpu};

pub struct Executors {
    pub devices: Devices,
    /// The moves of pages that come before the next batch.
    moves: Moves,
    /// The batches whose outcomes are yet to be taken. Each begins once all before it are launched.
    flights: Vec<Flight>,
    /// The last batch that sampled any token.
    last_to_sample: Stub,
    /// After one error, every later call fails with it.
    failure: Option<Error>,
    /// Whether work has begun and not returned, which is found only after a panic.
    is_working: bool,
    last_work: Option<Instant>,
    batch: usize,
    span: Span,
}

impl Executors {
    pub fn new(devices: Devices, batch: usize) -> Self {
        Self {
            devices,
            moves: Moves::default(),
            flights: Vec::new(),
            last_to_sample: Stub::default(),
            failure: None,
            is_working: false,
            last_work: None,
            batch,
            span: Span::default(),
        }
    }

    /// Repeats `work` until it is ready, waiting for the GPUs in between. In a browser that fails them for good.
    pub fn block_on<T>(&mut self, mut work: impl FnMut(&mut Self) -> Poll<T>) -> T {
        loop {
            match work(self) {
                Poll::Ready(result) => return result,
                Poll::Pending => self.devices.gpus().for_each(gpu::Executor::wait),
            }
        }
    }

    /// As [`Self::block_on`], but in a browser it is pending once nothing more can be done without waiting.
    pub fn block_if_possible<T>(&mut self, work: impl FnMut(&mut Self) -> Poll<T>) -> Poll<T> {
        self.block_with(gpu::Executor::wait_if_possible, work)
    }

    pub fn block_with<T>(
        &mut self,
        wait: fn(&mut gpu::Executor),
        mut work: impl FnMut(&mut Self) -> Poll<T>,
    ) -> Poll<T> {
        loop {
            let outcome = work(self);
            if outcome.is_ready() {
                return outcome;
            }
            let has_moved = |gpu: &mut gpu::Executor| {
                let before = gpu.progress();
                wait(gpu);
                gpu.progress() != before
            };
            if self.devices.gpus().map(has_moved).filter(|&has_moved| has_moved).count() == 0 && !CAN_WAIT {
                return Poll::Pending;
            }
        }
    }

    /// Takes the flight at `index` a little further, or else the first before it that is not launched.
    fn advance(&mut self, index: usize) -> Poll<Result<()>> {
        let next = self.flights[..index].iter().position(|flight| !flight.is_launched()).unwrap_or(index);
        let progress = self.unless_failed(|this| this.flights[next].advance(&mut this.devices));
        self.last_work = Some(Instant::now());
        progress
    }

    fn unless_failed(&mut self, work: impl FnOnce(&mut Self) -> Poll<Result<()>>) -> Poll<Result<()>> {
        if self.is_working {
            self.failure.get_or_insert(Error::Device { device: "the model".into(), cause: "a step panicked".into() });
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        self.is_working = true;
        let progress = work(self);
        self.is_working = false;
        progress.map_err(|error| self.failure.insert(error).clone())
    }
}

impl Runner for Executors {
    fn batch_limit(&mut self, sequences: &[Range<usize>], most: usize, arithmetic: Arithmetic) -> Result<usize> {
        /// The CPU's stages cannot be cut, so they get few tokens in a frame.
        const ON_CPU_IN_A_FRAME: usize = 16;
        let (batch, devices) = (self.batch, &mut self.devices);
        let (allowance, is_matmul) =
            (devices.allowance.map(|allowance| allowance.time), arithmetic == Arithmetic::Matmul);
        let rows: usize = sequences.iter().map(Range::len).sum();
        let wished = rows.min(most).min(batch).min(if is_matmul { batch } else { MAX_SEQUENCES });
        let paced = |devices: &mut Devices, rows: usize| {
            devices.gpus().try_fold(rows, |rows, gpu| gpu.step_limit(sequences, rows, arithmetic, allowance))
        };
        if devices.encoder.is_some() {
            let (limit, mut texts) = (paced(devices, wished)?, sequences.iter().map(Range::len));
            let ends = std::iter::successors(texts.next(), |end| Some(end + texts.next()?));
            return Ok(ends.take_while(|&end| end <= limit).last().unwrap_or(sequences[0].len()));
        }
        if allowance.is_some() && devices.cpu.kernels().is_some() {
            let streams_all = |devices: &Devices, rows: usize| {
                is_matmul && devices.streams_all(rows, &Vec::from_iter(first_rows(sequences, rows)))
            };
            let limit = if streams_all(devices, wished) { paced(devices, wished)? } else { wished };
            return if streams_all(devices, limit) { Ok(limit) } else { paced(devices, limit.min(ON_CPU_IN_A_FRAME)) };
        }
        if allowance.is_some() || !is_matmul {
            return paced(devices, wished);
        }
        // A few tokens left over would go through other kernels, and then timing would change the last digits.
        let evened = |rows: usize, limit: usize| match rows - limit {
            1..=MATVEC_TILE if rows <= batch => rows,
            1..=MATVEC_TILE if limit > 2 * MATVEC_TILE + 1 => rows - (MATVEC_TILE + 1),
            _ => limit,
        };
        if devices.gpus().next().is_none() {
            return Ok(evened(rows, wished));
        }
        let most = (most / CUT_MULTIPLE).max(1) * CUT_MULTIPLE;
        // Each part of a span streams all of its weights again, so a span that has to be short is not made longer.
        let whole = rows.min(batch).min(if devices.ring().is_some() { most } else { batch });
        let cut = |left| Ok(evened(left, paced(devices, left)?.min(most)));
        self.span.next_part(sequences[0].start, rows, evened(rows, whole), cut)
    }

    fn streams(&self) -> bool {
        self.devices.ring().is_some()
    }

    fn has_head_with_cache(&self) -> bool {
        self.devices.head.as_ref().is_some_and(LoadedHead::has_cache)
    }

    fn allowance(&self) -> Option<Allowance> {
        self.devices.allowance
    }

    fn last_work(&self) -> Option<Instant> {
        self.last_work
    }

    fn can_follow(&self, ticket: &Ticket) -> bool {
        // Only a GPU that has both ends of the model holds a sampled token where the embedding can read it.
        matches!(self.devices.segments[..], [(Target::Gpu(_), _)]) && self.last_to_sample.is_of(ticket)
    }

    fn submit(&mut self, mut batch: Batch) -> Result<Ticket> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.flights.retain_mut(|flight| !flight.is_spent(&mut self.devices));
        let (ticket, index) = (Ticket::default(), self.flights.len());
        if self.devices.encoder.is_some() {
            batch.deal_scratch_pages();
        }
        let samples = batch.outputs().iter().any(|output| output.draw.is_some());
        let route = match (&self.devices.head, batch.arithmetic) {
            (Some(head), _) if batch.is_for_head() => head.segments.clone(),
            (_, Arithmetic::MatVec) => self.devices.segments.clone(),
            (_, Arithmetic::Matmul) => {
                let positions = Vec::from_iter(batch.sequences.iter().map(Sequence::positions));
                let span = self.span.submit(positions[0].start..positions[0].start + batch.rows());
                batch.uncut = (positions.len() == 1).then(|| span.clone());
                self.devices.route(span.len(), &positions)
            }
        };
        self.flights.push(Flight::new(batch, route, ticket.stub(), &mut self.moves, &mut self.devices)?);
        if samples {
            self.last_to_sample = ticket.stub();
        }
        // The layers are started now, so that a GPU has them while the host is busy. An error comes with the ticket.
        while !self.flights[index].is_past_its_layers() && matches!(self.advance(index), Poll::Ready(Ok(()))) {}
        Ok(ticket)
    }

    fn poll(&mut self, ticket: &Ticket, each: &mut dyn FnMut(usize, Result<Outcome>)) -> Poll<Result<()>> {
        let index = self.flights.iter().position(|flight| flight.stub.is_of(ticket)).expect("the batch is not done");
        loop {
            self.flights[index].outcomes.drain(..).for_each(|(sequence, outcome)| each(sequence, outcome));
            if self.flights[index].is_done() {
                self.flights.remove(index);
                return Poll::Ready(Ok(()));
            }
            ready!(self.advance(index))?;
        }
    }
}

impl PageMemory for Executors {
    fn resize(&mut self, keeping: Keeping, pages: usize, used: usize) -> Poll<Result<()>> {
        // What has yet to reach an executor may use a page that is free by now, and so would not be kept.
        ready!(self.flush())?;
        for gpu in self.devices.gpus() {
            ready!(gpu.resize(keeping, pages, used))?;
        }
        Poll::Ready(self.devices.cpu.pools.resize(keeping, pages, used))
    }

    fn copy(&mut self, keeping: Keeping, from: u32, to: u32) {
        self.moves.copy(keeping, from, to);
    }

    fn store(&mut self, keeping: Keeping, page: u32, stored: &StoredPage) -> Result<()> {
        self.moves.transfer(&self.devices, keeping, page, stored, Direction::ToRam)
    }

    fn load(&mut self, keeping: Keeping, stored: &StoredPage, page: u32) -> Result<()> {
        self.moves.transfer(&self.devices, keeping, page, stored, Direction::ToPool)
    }

    fn flush(&mut self) -> Poll<Result<()>> {
        while let Some(index) = self.flights.iter().position(|flight| !flight.is_launched()) {
            ready!(self.advance(index))?;
        }
        self.unless_failed(|this| this.moves.advance(&mut this.devices))
    }
}
