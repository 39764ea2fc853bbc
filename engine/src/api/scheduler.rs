//! Serves many requests with one model.

use std::fmt;
use std::task::Poll;
use std::time::Duration;

use super::tenant::Tenant;
use crate::program::MAX_SEQUENCES;
use crate::runtime::Allowance;
use crate::schedule::Requests;
use crate::{Error, Event, Model, Pooling, Request, RequestId, Result, Session, gpu};

/// The most requests that a scheduler runs at once. Far fewer fill any GPU.
const MAX_SESSIONS: usize = 256;
/// How long a step sleeps if all its requests wait for another scheduler or model.
const PAUSE: Duration = Duration::from_millis(2);

/// Serves many requests with one model, on the thread that calls it.
///
/// Up to 32 requests decode in one batch. A long prompt is prefilled in chunks, between which the others go on.
///
/// All the schedulers and chats of a model share one cache, so a request prefills only what none of them has read.
/// Unless it continues all of an earlier prompt, it reuses only whole blocks of 16 tokens, so that it cannot guess
/// another's token by token.
///
/// When memory runs out, requests wait, in order, and the newest may be prefilled again. One that would not fit even
/// alone fails with [`Error::ContextFull`].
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
    requests: Requests,
    model: Tenant,
}

impl Scheduler {
    /// It runs up to `most_sessions` requests at once, while memory allows. It reserves what one
    /// [session](Model::session) does, and takes more as requests fill that. An encoder's texts take no memory of their
    /// own, so 32 of those share a pass in any case.
    pub fn new(model: &Model, most_sessions: usize) -> Result<Self> {
        if !(1..=MAX_SESSIONS).contains(&most_sessions) {
            let problem = format!("the number of sessions is {most_sessions}; it must be from 1 to {MAX_SESSIONS}");
            return Err(Error::InvalidOption(problem));
        }
        let most_sessions = if model.0.limits.is_encoder { MAX_SEQUENCES } else { most_sessions };
        let Session { model, state, .. } = model.session()?;
        Ok(Self {
            requests: Requests::shared(model.0.limits.clone(), state.reservation().clone(), most_sessions),
            model,
        })
    }

    /// A scheduler for one client, whose requests may thus reuse every token, those that `session`
    /// already has included.
    ///
    /// A step of prefill takes about `chunk`. With none it takes a whole batch, so that where a prompt is cut does not
    /// depend on the clock.
    #[doc(hidden)]
    pub fn for_one_client(session: Session, chunk: Option<Duration>) -> Self {
        let Session { model, state, .. } = session;
        Self { requests: Requests::for_one_client(model.0.limits.clone(), state, chunk), model }
    }

    /// Queues `request`. What is wrong with it, such as a prompt longer than the context, is an error here.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        self.requests.submit(request, &*self.model)
    }

    /// Queues what [`Model::embed`] does.
    pub fn submit_embedding(&mut self, tokens: Vec<u32>, pooling: Pooling) -> Result<RequestId> {
        self.requests.submit_embedding(tokens, pooling, &*self.model)
    }

    /// Stops a request, which has no more events. What it has read stays in the cache. A request that has ended is left
    /// alone.
    pub fn cancel(&mut self, id: RequestId) {
        self.cut_short(id);
    }

    /// As [`Self::cancel`], but gives the last events that the request would have had if its limit had been here.
    #[doc(hidden)]
    pub fn cut_short(&mut self, id: RequestId) -> Vec<Event> {
        self.requests.cancel(id, &*self.model)
    }

    /// Whether it has no request.
    pub fn is_idle(&self) -> bool {
        self.running() + self.waiting() == 0
    }

    /// How many requests are being prefilled or decoded.
    pub fn running(&self) -> usize {
        self.requests.running()
    }

    /// How many requests are waiting for their turn, or for memory.
    pub fn waiting(&self) -> usize {
        self.requests.waiting()
    }

    /// Takes one pass over the weights, and waits for it: a token or more for each request that is decoding, or up to
    /// about two seconds of prefill. If it is idle, this returns at once.
    pub fn step(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        if !self.is_idle() {
            let reports =
                self.model.runner().block_on(|runner| self.requests.advance(runner, true, &*self.model, &mut events));
            if reports.is_empty() && events.is_empty() {
                std::thread::sleep(PAUSE);
            }
            self.admit_tower(if reports.is_empty() { gpu::SUBMISSION } else { PAUSE });
            self.requests.conclude(reports, true, &*self.model, &mut events);
        }
        events
    }

    /// Collects what the GPU has finished, and gives it about `allowance` of further work. It never waits for the GPU.
    ///
    /// Call it once a frame. See [`Chat::poll`](crate::Chat::poll) for what the allowance means.
    pub fn poll(&mut self, allowance: Duration) -> Vec<Event> {
        let (mut allowance, mut events) = (Allowance::starting_now(allowance), Vec::new());
        while let Some(mut runner) = self.model.runner_within(allowance) {
            runner.devices.gpus().for_each(gpu::Executor::look);
            let progress = if self.is_idle() {
                Poll::Pending
            } else {
                self.requests.advance(&mut *runner, false, &*self.model, &mut events)
            };
            let reports = if let Poll::Ready(reports) = progress { reports } else { Vec::new() };
            if reports.is_empty() {
                runner.devices.gpus().for_each(|gpu| gpu.release(allowance.time));
                break;
            }
            drop(runner);
            // A batch that found no pages took no time, so a frame would never end if it tried again.
            let has_failed = reports.iter().all(|report| report.failure().is_some());
            self.requests.conclude(reports, false, &*self.model, &mut events);
            if has_failed {
                break;
            }
            allowance = allowance.after_a_batch();
        }
        self.admit_tower(allowance.time);
        events
    }

    /// Lets the tower submit to an app's own device for this `time`, if it has work for that.
    fn admit_tower(&self, time: Duration) {
        if let Some(eyes) = self.model.0.eyes.as_ref().filter(|_| !time.is_zero()) {
            eyes.resident.gate.open_for(time);
        }
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Scheduler");
        debug.field("running", &self.running()).field("waiting", &self.waiting()).finish_non_exhaustive()
    }
}
