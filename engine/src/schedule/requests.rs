//! A scheduler's requests, from their submission to their last event.

use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Duration;

use rayon::prelude::*;

use super::batcher::Report;
use super::job::{Job, Reuse, Task};
use super::slot::{Slot, Start};
use super::{Batcher, Ending, Event, EventKind, Host, Lane, Limits, Request, RequestId, USUAL_CHUNK};
use crate::platform::{Instant, unique_number};
use crate::program::Outcome;
use crate::runtime::Runner;
use crate::state::{Author, IDLE, Reservation, SequenceState, is_shortage};
use crate::{Pooling, Result};

/// Once pages have run out, no request starts for this many batches, unless another ends. Each try measures the machine.
const BATCHES_BETWEEN_TRIES: u64 = 16;
/// A request fails if it has run out of pages this often without a batch in between, though there seemed to be room.
const MOST_FALSE_STARTS: usize = 4;
/// While no request could run, pages are read from the disk for about this long at a time.
const RESTORING: Duration = Duration::from_millis(250);

pub struct Requests {
    limits: Limits,
    reservation: Reservation,
    /// The client that all requests are from, if they are from one.
    client: Option<u64>,
    slots: Vec<Slot>,
    most_slots: usize,
    /// The oldest is first.
    waiting: VecDeque<Job>,
    batcher: Batcher,
    /// How many requests and batches there have been.
    submitted: u64,
    batches: u64,
    /// The number of batches before which no request starts beside the running ones.
    next_try: u64,
    /// Whether the last batch has been asked for and is not done. If it waits for a pool, no new request takes its pages.
    is_under_way: bool,
}

/// What comes of trying to start a request.
enum Try {
    Starts(Box<Start>),
    /// These are its last events.
    Ends(Vec<EventKind>),
    /// It asks for less now.
    Again,
    /// It waits for another's prefill.
    LetsOthersPass,
    /// It waits for a slot or for memory, and so do all after it.
    Waits,
}

impl Requests {
    /// Runs up to `most_slots` requests at once.
    pub fn shared(limits: Limits, reservation: Reservation, most_slots: usize) -> Self {
        Self {
            limits,
            reservation,
            client: None,
            slots: Vec::new(),
            most_slots,
            waiting: VecDeque::new(),
            batcher: Batcher::new(Some(USUAL_CHUNK)),
            submitted: 0,
            batches: 0,
            next_try: 0,
            is_under_way: false,
        }
    }

    /// Runs the requests of one client, who may reuse every token of them and of `state`. `chunk` is as for
    /// [`Batcher::new`].
    pub fn for_one_client(limits: Limits, mut state: SequenceState, chunk: Option<Duration>) -> Self {
        let (client, reservation, len) = (Some(unique_number()), state.reservation().clone(), state.cached());
        reservation.pools().prefixes().keep(&mut state, &Author { salt: None, client }, len, false);
        Self { client, batcher: Batcher::new(chunk), ..Self::shared(limits, reservation, 1) }
    }

    pub fn submit(&mut self, mut request: Request, host: &impl Host) -> Result<RequestId> {
        let salt = request.cache_salt.take();
        Task::generate(&self.limits, request, host.encoder()).map(|task| self.queue(task, salt, host))
    }

    pub fn submit_embedding(&mut self, tokens: Vec<u32>, pooling: Pooling, host: &impl Host) -> Result<RequestId> {
        Task::embed(&self.limits, tokens, pooling).map(|task| self.queue(task, None, host))
    }

    fn queue(&mut self, task: Task, salt: Option<String>, host: &impl Host) -> RequestId {
        self.submitted += 1;
        // A request that has had to give up its pages may take back every one of its tokens.
        let author = Author { salt, client: self.client.or_else(|| Some(unique_number())) };
        self.waiting.push_back(Job::new(RequestId(self.submitted), task, author, host.now()));
        RequestId(self.submitted)
    }

    /// Stops a request, and returns the last events that it would have had if its limit had been here. Its slot is
    /// free at once, even if it is in a batch, since the runner takes later batches after that one.
    pub fn cancel(&mut self, id: RequestId, host: &impl Host) -> Vec<Event> {
        let running = self.remove(id).map(|slot| (slot.state.tokens().len(), slot.leave()));
        let found = running.or_else(|| {
            let place = self.waiting.iter().position(|job| job.id == id)?;
            Some((0, self.waiting.remove(place)?))
        });
        if self.slots.is_empty() {
            self.batcher.abandon();
            self.is_under_way = false;
        }
        let kinds = found.into_iter().flat_map(|(prefilled, job)| job.cut_short(Ending::Limit, prefilled, host.now()));
        kinds.map(|kind| Event { id, kind }).collect()
    }

    /// Takes a request out of its slot, and gives up the room that was kept for it.
    fn remove(&mut self, id: RequestId) -> Option<Slot> {
        let slot = self.slots.remove(self.slots.iter().position(|slot| slot.job.id == id)?);
        self.reservation.expect_only(&aims(&self.slots));
        self.next_try = 0;
        Some(slot)
    }

    pub fn running(&self) -> usize {
        self.slots.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Takes the present batch further, or the next. Ready with the reports for [`Self::conclude`], of which there are none
    /// if every request waits for another scheduler or model, or for the tower.
    pub fn advance(
        &mut self,
        runner: &mut impl Runner,
        may_wait: bool,
        host: &impl Host,
        events: &mut Vec<Event>,
    ) -> Poll<Vec<Report>> {
        self.attend(host.now());
        if !self.is_under_way {
            let is_pending = self.seat(runner, host, events).is_pending() || self.restore(runner, host).is_pending();
            self.look(host, events);
            // Pools grow a layer in each frame, so there the running requests go on meanwhile.
            if is_pending && (may_wait || self.slots.is_empty()) {
                return Poll::Pending;
            }
        }
        self.attend(host.now());
        let lanes = self.slots.iter_mut().filter(|slot| !slot.is_restoring() && !slot.awaits_view).map(
            |Slot { state, job, drafters, last_batch, .. }| {
                (*last_batch, Lane { id: job.id, state, goal: job.task.goal(drafters) })
            },
        );
        let mut lanes = Vec::from_iter(lanes);
        lanes.sort_by_key(|(last_batch, lane)| (*last_batch, lane.id));
        let mut lanes = Vec::from_iter(lanes.into_iter().map(|(_, lane)| lane));
        let reports = self.batcher.poll(runner, host, &mut lanes, !self.waiting.is_empty());
        self.is_under_way = reports.is_pending();
        self.attend(host.now());
        reports
    }

    /// Takes in what the tower has encoded, and ends the requests whose images it could not.
    fn look(&mut self, host: &impl Host, events: &mut Vec<Event>) {
        let failures = self.slots.iter_mut().filter_map(|slot| Some((slot.job.id, slot.look(host).err()?)));
        for (id, error) in Vec::from_iter(failures) {
            self.remove(id).map(Slot::leave);
            events.push(Event { id, kind: EventKind::Failed(error) });
        }
    }

    fn attend(&mut self, now: Instant) {
        self.slots.iter_mut().for_each(|slot| slot.attend(now));
        self.waiting.iter().flat_map(|job| &job.place).for_each(|place| place.pulse.beat(now));
    }

    /// Gives waiting requests their pages, in order. One that waits for another's prefill lets later ones pass.
    fn seat(&mut self, runner: &mut impl Runner, host: &impl Host, events: &mut Vec<Event>) -> Poll<()> {
        let mut index = 0;
        while let Some(id) = self.waiting.get(index).map(|job| job.id) {
            match ready!(self.try_to_start(index, runner, host)) {
                Try::Starts(start) => {
                    let job = self.waiting.remove(index).expect("it is at this index");
                    self.slots.push(Slot::new(job, *start, self.client.is_some(), host));
                }
                Try::Ends(last_events) => {
                    events.extend(last_events.into_iter().map(|kind| Event { id, kind }));
                    self.waiting.remove(index);
                }
                Try::Again => {}
                Try::LetsOthersPass => index += 1,
                Try::Waits => break,
            }
        }
        Poll::Ready(())
    }

    fn try_to_start(&mut self, index: usize, runner: &mut impl Runner, host: &impl Host) -> Poll<Try> {
        let (job, reservation, now) = (&mut self.waiting[index], &self.reservation, host.now());
        if let Some(kind) = job.skip(now) {
            return Poll::Ready(Try::Ends(vec![kind]));
        }
        let is_too_soon = !self.slots.is_empty() && self.batches < self.next_try;
        if self.slots.len() == self.most_slots
            || is_too_soon
            || reservation.pools().account.is_preceded(job.arrived, now)
        {
            return Poll::Ready(Try::Waits);
        }
        let Some(start) = Start::find(job, reservation, now) else { return Poll::Ready(Try::LetsOthersPass) };
        let (len, mut all) = (job.tokens().len(), aims(&self.slots));
        all.push((&start.state, len));
        let Err(error) = ready!(reservation.expect(&all, job.false_starts, runner)) else {
            return Poll::Ready(Try::Starts(Box::new(start)));
        };
        job.place = Some(reservation.join_line(&all, job.arrived, now));
        drop(start);
        reservation.expect_only(&aims(&self.slots));
        let alone = reservation.pools().longest_text();
        Poll::Ready(match error {
            error if !is_shortage(&error) => Try::Ends(vec![EventKind::Failed(error)]),
            _ if len > alone => Try::Ends(job.refuse(alone, now)),
            _ if !self.slots.is_empty() || others_are_working(runner, host) => {
                self.next_try = self.batches + BATCHES_BETWEEN_TRIES;
                Try::Waits
            }
            _ if job.reuse != Reuse::Nothing => {
                job.reuse = Reuse::Nothing;
                Try::Again
            }
            _ => Try::Ends(job.refuse(reservation.longest_text(), now)),
        })
    }

    /// Reads a page from the disk for the first request that lacks any, or more if no other could run meanwhile. If that
    /// fails, the request starts again without the disk, and so meets any fault of a device's in a batch.
    fn restore(&mut self, runner: &mut impl Runner, host: &impl Host) -> Poll<()> {
        let started = host.now();
        while let Some(slot) = self.slots.iter_mut().find(|slot| slot.is_restoring()) {
            if !ready!(slot.restore(runner)).unwrap_or(false) {
                let id = slot.job.id;
                self.send_back(id).give_up_on_disk();
            }
            if !self.slots.iter().all(Slot::is_restoring) || host.now() - started > RESTORING {
                break;
            }
        }
        Poll::Ready(())
    }

    /// Has a request give up its pages and wait. It will find those that nobody has needed meanwhile.
    fn send_back(&mut self, id: RequestId) -> &mut Job {
        let slot = self.remove(id).expect("it has a slot");
        let is_false_start = slot.last_batch == 0 && self.slots.is_empty() && !slot.is_restoring();
        let (mut job, place) = (slot.leave(), self.waiting.partition_point(|earlier| earlier.id < id));
        job.false_starts += usize::from(is_false_start);
        self.waiting.insert(place, job);
        &mut self.waiting[place]
    }

    /// Turns a batch's reports into events. The runner should be free meanwhile, since masks are the caller's code.
    pub fn conclude(&mut self, mut reports: Vec<Report>, may_wait: bool, host: &impl Host, events: &mut Vec<Event>) {
        let has_run_out = reports.iter().any(|report| report.failure().is_some_and(is_shortage));
        let newest = self.slots.iter().map(|slot| &slot.job).max_by_key(|job| job.id);
        if let Some(job) = newest.filter(|job| has_run_out && job.false_starts < MOST_FALSE_STARTS) {
            self.send_back(job.id);
            self.next_try = self.batches + BATCHES_BETWEEN_TRIES;
            return;
        }
        self.batches += 1;
        let is_masked = |report: &&Report| matches!(report.outcomes[..], [Ok(Outcome::Logits(_)), ..]);
        let masked = reports.iter().filter(is_masked).count();
        let reported = self.slots.iter_mut().filter_map(|slot| {
            let place = reports.iter().position(|report| slot.job.id == report.id)?;
            Some((slot, reports.swap_remove(place)))
        });
        let accept = |(slot, report): (&mut Slot, Report)| {
            if report.failure().is_none() {
                slot.pass_marks();
            }
            let (id, kinds) = (report.id, slot.job.accept(report.outcomes, &mut slot.state, host.now()));
            (slot.last_batch, slot.job.false_starts) = (self.batches, 0);
            kinds.into_iter().map(move |kind| Event { id, kind })
        };
        let first = events.len();
        // A mask takes a millisecond on a large vocabulary, during which the GPU has nothing to do. But a frame must
        // not wait for rayon's pool, which the app may be keeping busy.
        if may_wait && masked > 1 {
            events.par_extend(Vec::from_iter(reported).into_par_iter().flat_map_iter(accept));
        } else {
            events.extend(reported.flat_map(accept));
        }
        for Event { id, kind } in &events[first..] {
            if kind.is_last() {
                self.remove(*id).map(Slot::leave);
            }
        }
    }
}

/// Each slot's sequence, with the length that it must reach before its next token.
fn aims(slots: &[Slot]) -> Vec<(&SequenceState, usize)> {
    slots.iter().map(|slot| (&slot.state, slot.job.tokens().len())).collect()
}

/// Whether any other scheduler, session or model is at work.
fn others_are_working(runner: &impl Runner, host: &impl Host) -> bool {
    runner.last_work().is_some_and(|time| host.now() - time < IDLE) || host.others_are_working()
}
