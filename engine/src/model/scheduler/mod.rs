//! Serves many requests with one model.

mod job;
mod request;
mod sharing;
mod slots;
mod turn;

use std::collections::VecDeque;
use std::fmt;
use std::task::Poll;
use std::time::Duration;

use rayon::prelude::*;
pub use request::{Ending, Event, EventKind, Request, RequestId, Summary};

use self::job::{Job, Outcome, Task};
use self::sharing::Sharing;
pub(crate) use self::sharing::USUAL_CHUNK;
use self::slots::Slot;
use self::turn::Turn;
use crate::runtime::runner::{Allowance, Runner};
use crate::{Error, Model, Pooling, Result, Session, gpu};

/// The most sessions in a scheduler. Each has a KV cache, and far fewer fill any GPU.
const MAX_SESSIONS: usize = 256;

/// Serves many requests with one model, on the thread that calls it.
///
/// Requests decode together in one batch. A long prompt is prefilled in chunks, between which the others go on. Each
/// request gets the session that already has the most of its prompt, so a conversation's next turn prefills only what
/// is new. Unless a request continues all of an earlier prompt, it reuses only whole blocks of 16 tokens, so that it
/// cannot guess another's token by token. Requests for which there is no session wait, in order.
///
/// ```no_run
/// # fn serve(model: &onecopy::Model) -> onecopy::Result<()> {
/// use onecopy::{EventKind, ReplySplitter, Request, Scheduler};
///
/// let (tokenizer, mut scheduler) = (model.tokenizer()?, Scheduler::new(model, 4)?);
/// for text in ["One, two,", "Red, orange,"] {
///     let mut request = Request::new(tokenizer.encode(text), ReplySplitter::raw(tokenizer));
///     request.limit = 20;
///     scheduler.submit(request)?;
/// }
/// while !scheduler.is_idle() {
///     for event in scheduler.step() {
///         match event.kind {
///             EventKind::Text(part) => println!("{:?}: {}", event.id, part.answer),
///             EventKind::Failed(error) => return Err(error),
///             _ => {}
///         }
///     }
/// }
/// # Ok(()) }
/// ```
pub struct Scheduler {
    model: Model,
    slots: Vec<Slot>,
    most_sessions: usize,
    /// Whether to try for another session. After a refusal, it does not try again until the next request.
    may_grow: bool,
    waiting: VecDeque<Job>,
    /// The turn in progress, if a frame has left one unfinished.
    turn: Option<Turn>,
    sharing: Sharing,
    requests: u64,
    rounds: u64,
}

impl Scheduler {
    /// It takes one session now, and more as requests need them, up to `most_sessions` and while memory allows.
    pub fn new(model: &Model, most_sessions: usize) -> Result<Self> {
        if !(1..=MAX_SESSIONS).contains(&most_sessions) {
            let problem = format!("the number of sessions is {most_sessions}; it must be from 1 to {MAX_SESSIONS}");
            return Err(Error::InvalidOption(problem));
        }
        Ok(Self::starting_with(Slot::new(model.session()?), most_sessions, Some(USUAL_CHUNK)))
    }

    /// A scheduler of one session for one client, whose requests may thus reuse every token, those that `session`
    /// already has included.
    ///
    /// A step of prefill takes about `chunk`. With none it takes a whole batch, so that where a prompt is cut does not
    /// depend on the clock.
    #[doc(hidden)]
    pub fn for_one_client(session: Session, chunk: Option<Duration>) -> Self {
        Self::starting_with(Slot::for_one_client(session), 1, chunk)
    }

    fn starting_with(slot: Slot, most_sessions: usize, chunk: Option<Duration>) -> Self {
        Self {
            model: slot.session.model.clone(),
            slots: vec![slot],
            most_sessions,
            may_grow: true,
            waiting: VecDeque::new(),
            turn: None,
            sharing: Sharing::new(chunk),
            requests: 0,
            rounds: 0,
        }
    }

    /// Queues `request`. What is wrong with it, such as a prompt longer than the context, is an error here.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        Task::generate(&self.model, request).map(|task| self.queue(task))
    }

    /// Queues what [`Model::embed`] does.
    pub fn submit_embedding(&mut self, tokens: Vec<u32>, pooling: Pooling) -> Result<RequestId> {
        Task::embed(&self.model, tokens, pooling).map(|task| self.queue(task))
    }

    fn queue(&mut self, task: Task) -> RequestId {
        (self.requests, self.may_grow) = (self.requests + 1, true);
        self.waiting.push_back(Job::new(RequestId(self.requests), task));
        RequestId(self.requests)
    }

    /// Stops a request, which has no more events. Its session keeps its KV cache. A request that has ended is left
    /// alone.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|job| job.id != id);
        let Some(slot) = self.slots.iter().position(|slot| slot.job.as_ref().is_some_and(|job| job.id == id)) else {
            return;
        };
        match &mut self.turn {
            Some(turn) if turn.slots.contains(&slot) => turn.cancelled.push(slot),
            _ => self.slots[slot].job = None,
        }
        // A turn goes on while any of its requests wants it.
        if let Some(turn) = self.turn.take_if(|turn| turn.slots.iter().all(|slot| turn.cancelled.contains(slot))) {
            turn.slots.into_iter().for_each(|slot| self.slots[slot].job = None);
        }
    }

    /// As [`Self::cancel`], but gives the last events that the request would have had if its limit had been here.
    #[doc(hidden)]
    pub fn cut_short(&mut self, id: RequestId) -> Vec<Event> {
        let running = self.slots.iter().filter_map(|slot| Some((slot.job.as_ref()?, slot.session.tokens().len())));
        let found = running.chain(self.waiting.iter().map(|job| (job, 0))).find(|(job, _)| job.id == id);
        let kinds = found.map(|(job, prefilled)| job.cut_short(prefilled)).unwrap_or_default();
        self.cancel(id);
        kinds.into_iter().map(|kind| Event { id, kind }).collect()
    }

    /// Whether it has no request.
    pub fn is_idle(&self) -> bool {
        self.running() + self.waiting() == 0
    }

    /// How many requests have a session.
    pub fn running(&self) -> usize {
        let is_cancelled = |slot| self.turn.as_ref().is_some_and(|turn| turn.cancelled.contains(&slot));
        (0..self.slots.len()).filter(|&slot| self.slots[slot].job.is_some() && !is_cancelled(slot)).count()
    }

    /// How many requests are waiting for a session.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Takes one pass over the weights, and waits for it: a token for each request that is decoding, or up to about two
    /// seconds of prefill. If it is idle, this returns at once.
    pub fn step(&mut self) -> Vec<Event> {
        let (model, mut events) = (self.model.clone(), Vec::new());
        if !self.is_idle() {
            let outcomes = model.runner().block_on(|runner| self.advance(runner, &mut events));
            self.conclude(outcomes, true, &mut events);
        }
        events
    }

    /// Collects what the GPU has finished, and gives it about `allowance` of further work. It never waits for the GPU.
    ///
    /// Call it once a frame. See [`Chat::poll`](crate::Chat::poll) for what the allowance means.
    pub fn poll(&mut self, allowance: Duration) -> Vec<Event> {
        let (model, mut events) = (self.model.clone(), Vec::new());
        let allowance = Allowance::starting_now(allowance);
        let mut has_time = true;
        while let Some(mut runner) = model.runner_within(allowance) {
            runner.gpus().for_each(gpu::Executor::look);
            // Queueing for a GPU takes no time, so once the allowance is spent only the CPU's work is put off.
            runner.has_computed = !has_time;
            let progress = if self.is_idle() { Poll::Pending } else { self.advance(&mut runner, &mut events) };
            let Poll::Ready(outcomes) = progress else {
                runner.gpus().for_each(|gpu| gpu.release(allowance.time));
                break;
            };
            drop(runner);
            self.conclude(outcomes, false, &mut events);
            has_time = !allowance.is_spent();
        }
        events
    }

    /// Takes the present turn further, or the next. Ready with the outcome for each of its slots.
    fn advance(&mut self, runner: &mut Runner, events: &mut Vec<Event>) -> Poll<Result<Vec<Outcome>>> {
        if self.turn.is_none() {
            self.seat(runner, events);
            self.turn = Turn::choose(&self.slots, &mut self.sharing, !self.waiting.is_empty());
        }
        self.turn.as_mut().map_or(Poll::Ready(Ok(Vec::new())), |turn| turn.poll(runner, &mut self.slots))
    }

    /// Gives waiting requests their sessions.
    fn seat(&mut self, runner: &mut Runner, events: &mut Vec<Event>) {
        while let Some(job) = self.waiting.pop_front() {
            if let Some(kind) = job.skip() {
                events.push(Event { id: job.id, kind });
                continue;
            }
            let free = self.slots.iter().enumerate().filter(|(_, slot)| slot.job.is_none());
            let fits: Vec<_> = free.map(|(index, slot)| slot.fit(index, &job)).collect();
            match slots::harmless(&fits).or_else(|| self.grow(runner)).or_else(|| slots::stalest(&fits)) {
                Some(slot) => self.slots[slot].take(job),
                None => return self.waiting.push_front(job),
            }
        }
    }

    /// Adds a slot with a new session, and returns its index. Without the memory for one, requests wait for each other.
    fn grow(&mut self, runner: &mut Runner) -> Option<usize> {
        let has_room = self.may_grow && self.slots.len() < self.most_sessions && self.model.has_room_for_a_session();
        let session = has_room.then(|| self.model.session_with(runner).ok()).flatten();
        self.may_grow = session.is_some();
        self.slots.push(Slot::new(session?));
        Some(self.slots.len() - 1)
    }

    /// Ends the turn. The runner is free meanwhile, since masks are the caller's code.
    fn conclude(&mut self, outcomes: Result<Vec<Outcome>>, may_wait: bool, events: &mut Vec<Event>) {
        let Some(turn) = self.turn.take() else { return };
        turn.account(&mut self.sharing);
        turn.cancelled.iter().for_each(|&slot| self.slots[slot].job = None);
        self.rounds += 1;
        let mut slots = turn.pick_from(&mut self.slots);
        let news: Vec<_> = match outcomes {
            Err(error) => slots.iter().map(|_| vec![EventKind::Failed(error.clone())]).collect(),
            Ok(outcomes) => {
                let accept = |(slot, outcome): (&mut &mut Slot, _)| {
                    slot.job.as_mut().map(|job| job.accept(outcome, &slot.session)).unwrap_or_default()
                };
                // Sampling from a large vocabulary takes a millisecond, during which the GPU has nothing to do. But a
                // frame must not wait for rayon's pool, which the app may be keeping busy.
                if may_wait && slots.len() > 1 {
                    slots.par_iter_mut().zip(outcomes).map(accept).collect()
                } else {
                    slots.iter_mut().zip(outcomes).map(accept).collect()
                }
            }
        };
        for (slot, kinds) in slots.into_iter().zip(news) {
            slot.last_round = self.rounds;
            let Some(id) = slot.job.as_ref().map(|job| job.id) else { continue };
            if let Some(EventKind::Finished(_) | EventKind::Failed(_)) = kinds.last() {
                slot.job = None;
            }
            events.extend(kinds.into_iter().map(|kind| Event { id, kind }));
        }
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Scheduler");
        debug.field("running", &self.running()).field("waiting", &self.waiting()).finish_non_exhaustive()
    }
}
