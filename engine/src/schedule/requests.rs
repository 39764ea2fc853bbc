//! A scheduler's requests, from their submission to their last event.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use rayon::prelude::*;

use super::batcher::Report;
use super::job::{Job, Task};
use super::slots::{self, Slot};
use super::{Batcher, Event, EventKind, Host, Lane, Limits, Request, RequestId, USUAL_CHUNK};
use crate::program::Outcome;
use crate::runtime::Runner;
use crate::state::{Admission, Pools, SequenceState};
use crate::{Pooling, Result};

pub struct Requests {
    limits: Limits,
    pools: Arc<Pools>,
    slots: Vec<Slot>,
    most_slots: usize,
    growth: Growth,
    waiting: VecDeque<Job>,
    batcher: Batcher,
    /// How many requests and batches there have been.
    submitted: u64,
    batches: u64,
}

/// Whether to try for more sequences.
enum Growth {
    Allowed,
    /// The pools are part of the way to their new size.
    UnderWay(Admission),
    /// There was no memory, so it is not tried again until the next request.
    Refused,
}

impl Requests {
    /// Starts with one sequence, and makes more as requests need them, up to `most_slots`.
    pub fn shared(limits: Limits, first: SequenceState, most_slots: usize) -> Self {
        Self::new(limits, Slot::new(first), most_slots, Some(USUAL_CHUNK))
    }

    /// One sequence for one client, whose requests may reuse every token. `chunk` is as for [`Batcher::new`].
    pub fn for_one_client(limits: Limits, state: SequenceState, chunk: Option<Duration>) -> Self {
        Self::new(limits, Slot::for_one_client(state), 1, chunk)
    }

    fn new(limits: Limits, slot: Slot, most_slots: usize, chunk: Option<Duration>) -> Self {
        Self {
            limits,
            pools: slot.state.pools().clone(),
            slots: vec![slot],
            most_slots,
            growth: Growth::Allowed,
            waiting: VecDeque::new(),
            batcher: Batcher::new(chunk),
            submitted: 0,
            batches: 0,
        }
    }

    pub fn submit(&mut self, request: Request, host: &impl Host) -> Result<RequestId> {
        Task::generate(&self.limits, request).map(|task| self.queue(task, host))
    }

    pub fn submit_embedding(&mut self, tokens: Vec<u32>, pooling: Pooling, host: &impl Host) -> Result<RequestId> {
        Task::embed(&self.limits, tokens, pooling).map(|task| self.queue(task, host))
    }

    fn queue(&mut self, task: Task, host: &impl Host) -> RequestId {
        self.submitted += 1;
        if let Growth::Refused = self.growth {
            self.growth = Growth::Allowed;
        }
        self.waiting.push_back(Job::new(RequestId(self.submitted), task, host.now()));
        RequestId(self.submitted)
    }

    /// Stops a request, and returns the last events that it would have had if its limit had been here. Its slot is
    /// free at once, even if it is in a batch, since the runner takes later batches after that one.
    pub fn cancel(&mut self, id: RequestId, host: &impl Host) -> Vec<Event> {
        let running = |slot: &mut Slot| Some((slot.job.take_if(|job| job.id == id)?, slot.state.tokens().len()));
        let found = self.slots.iter_mut().find_map(running).or_else(|| {
            let place = self.waiting.iter().position(|job| job.id == id)?;
            Some((self.waiting.remove(place)?, 0))
        });
        if self.waiting.is_empty() {
            self.growth = Growth::Allowed;
        }
        if self.running() == 0 {
            self.batcher.abandon();
        }
        let kinds = found.into_iter().flat_map(|(job, prefilled)| job.cut_short(prefilled, host.now()));
        kinds.map(|kind| Event { id, kind }).collect()
    }

    pub fn running(&self) -> usize {
        self.slots.iter().filter(|slot| slot.job.is_some()).count()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Takes the present batch further, or the next. Ready with the reports for [`Self::conclude`].
    pub fn advance(
        &mut self,
        runner: &mut impl Runner,
        may_wait: bool,
        host: &impl Host,
        events: &mut Vec<Event>,
    ) -> Poll<Vec<Report>> {
        if !self.batcher.is_busy() || matches!(self.growth, Growth::UnderWay(_)) {
            // Pools grow a layer in each frame, so there the running requests go on meanwhile.
            if self.seat(runner, host, events).is_pending() && (may_wait || self.running() == 0) {
                return Poll::Pending;
            }
        }
        let lanes = self.slots.iter_mut().filter_map(|Slot { state, job, last_batch, .. }| {
            let job = job.as_mut()?;
            Some((*last_batch, Lane { id: job.id, state, goal: job.task.goal() }))
        });
        let mut lanes = Vec::from_iter(lanes);
        lanes.sort_by_key(|(last_batch, lane)| (*last_batch, lane.id));
        let mut lanes = Vec::from_iter(lanes.into_iter().map(|(_, lane)| lane));
        self.batcher.poll(runner, host, &mut lanes, !self.waiting.is_empty())
    }

    /// Gives waiting requests their sequences.
    fn seat(&mut self, runner: &mut impl Runner, host: &impl Host, events: &mut Vec<Event>) -> Poll<()> {
        while let Some(job) = self.waiting.front() {
            if let Some(kind) = job.skip(host.now()) {
                events.push(Event { id: job.id, kind });
                self.waiting.pop_front();
                continue;
            }
            let free = self.slots.iter().enumerate().filter(|(_, slot)| slot.job.is_none());
            let fits: Vec<_> = free.map(|(index, slot)| slot.fit(index, job)).collect();
            let slot = match slots::harmless(&fits) {
                None => ready!(self.grow(runner, host)).or_else(|| slots::stalest(&fits)),
                harmless => harmless,
            };
            let Some(slot) = slot else { return Poll::Ready(()) };
            self.slots[slot].take(self.waiting.pop_front().expect("it is at the front"), host.now());
        }
        self.growth = Growth::Allowed;
        Poll::Ready(())
    }

    /// Adds slots with new sequences, and returns the first one's index. There is one for each request that lacks a
    /// slot, or as many as memory allows. With none, requests wait for each other.
    fn grow(&mut self, runner: &mut impl Runner, host: &impl Host) -> Poll<Option<usize>> {
        let first = self.slots.len();
        let admit = |mut count: usize| {
            while count > 0 && !host.has_room_for(count) {
                count /= 2;
            }
            if count == 0 { Growth::Refused } else { Growth::UnderWay(Admission::new(&self.pools, count)) }
        };
        if let Growth::Allowed = self.growth {
            let lacking = (self.running() + self.waiting()).saturating_sub(first);
            self.growth = admit(lacking.max(1).min(self.most_slots - first));
        }
        while let Growth::UnderWay(admission) = &mut self.growth {
            self.growth = match ready!(admission.poll(runner)) {
                Ok(sequences) => {
                    self.slots.extend(sequences.into_iter().map(Slot::new));
                    Growth::Allowed
                }
                Err(_) => admit(admission.count() / 2),
            };
        }
        Poll::Ready((first < self.slots.len()).then_some(first))
    }

    /// Turns a batch's reports into events. The runner should be free meanwhile, since masks are the caller's code.
    pub fn conclude(&mut self, mut reports: Vec<Report>, may_wait: bool, host: &impl Host, events: &mut Vec<Event>) {
        self.batches += 1;
        let masked = reports.iter().filter(|(_, report)| matches!(report, Ok(Some(Outcome::Logits(_))))).count();
        let reported = self.slots.iter_mut().filter_map(|slot| {
            let place = reports.iter().position(|(id, _)| slot.job.as_ref().is_some_and(|job| job.id == *id))?;
            Some((slot, reports.swap_remove(place)))
        });
        let accept = |(slot, (id, report)): (&mut Slot, Report)| {
            let kinds = match (report, &mut slot.job) {
                (Err(error), _) => vec![EventKind::Failed(error)],
                (Ok(Some(outcome)), Some(job)) => job.accept(outcome, slot.state.cached(), host.now()),
                (Ok(_), _) => Vec::new(),
            };
            slot.last_batch = self.batches;
            if let Some(EventKind::Finished(_) | EventKind::Failed(_)) = kinds.last() {
                slot.job = None;
            }
            kinds.into_iter().map(move |kind| Event { id, kind })
        };
        // A mask takes a millisecond on a large vocabulary, during which the GPU has nothing to do. But a frame must
        // not wait for rayon's pool, which the app may be keeping busy.
        if may_wait && masked > 1 {
            events.par_extend(Vec::from_iter(reported).into_par_iter().flat_map_iter(accept));
        } else {
            events.extend(reported.flat_map(accept));
        }
    }
}
