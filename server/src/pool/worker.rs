//! The thread that runs one model's requests through the engine's scheduler.
//!
//! It never waits for a client. What a slow one has not read stays in its channel, which the context's length bounds.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use onecopy::{
    Error, Event, EventKind, Logprobs, Model, Pooling, Reply, Request, RequestId, Scheduler, Summary, frontend,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::failure::{Failure, Outcome};
use crate::metrics::Metrics;

/// How long an idle model waits for a request between two pages that it writes to the disk, and once it has none to write.
const WHILE_SAVING: Duration = Duration::from_millis(1);
const WHILE_RESTING: Duration = Duration::from_secs(2);
/// How long an unload waits for the prompt cache to be written. The program's end waits a little longer than this.
const LAST_SAVE: Duration = Duration::from_secs(8);

/// What a model's thread is asked to do.
pub enum Submission {
    Generate(Box<Request>),
    Embed(Vec<u32>, Pooling),
}

pub enum Update {
    Text(Reply),
    Logprobs(Logprobs),
    Embedding(Vec<f32>),
    Finished(Summary),
}

/// What comes of a submission. Dropping it cancels the submission.
pub struct Updates(UnboundedReceiver<Outcome<Update>>);

impl Updates {
    pub async fn next(&mut self) -> Outcome<Update> {
        self.0.recv().await.unwrap_or_else(|| Err(Failure::internal("the model's thread has ended")))
    }
}

type Order = (Submission, Client);

struct Client {
    /// This keeps the model loaded for as long as it works, however long the answer then takes to send.
    lease: Arc<dyn Send + Sync>,
    updates: UnboundedSender<Outcome<Update>>,
}

impl Client {
    /// The lease goes first, so that a client that has its answer finds the model idle.
    fn end(self, last: Outcome<Update>) {
        drop(self.lease);
        let _ = self.updates.send(last);
    }
}

/// The scheduler's counts, as of its last step.
#[derive(Default)]
pub struct Occupancy {
    pub running: AtomicUsize,
    pub waiting: AtomicUsize,
}

pub struct Worker {
    /// This is `None` only during the drop.
    thread: Option<(mpsc::Sender<Order>, JoinHandle<()>)>,
    pub occupancy: Arc<Occupancy>,
}

impl Worker {
    /// `on_fault` hears that the model can no longer be used, before any client does.
    pub fn start(
        model: &Model,
        parallel: usize,
        metrics: Arc<Metrics>,
        on_fault: impl FnOnce(&Fault) + Send + 'static,
    ) -> Result<Self> {
        let ((sender, orders), occupancy) = (mpsc::channel(), Arc::<Occupancy>::default());
        let scheduler = Scheduler::new(model, parallel)?;
        let mut driver = Driver {
            model: model.clone(),
            scheduler,
            orders,
            clients: HashMap::new(),
            refused: None,
            has_warned: false,
            occupancy: occupancy.clone(),
            metrics,
        };
        let work = move || {
            let Err(fault) = catch_unwind(AssertUnwindSafe(|| driver.work())).unwrap_or(Err(Fault::Crash)) else {
                return;
            };
            on_fault(&fault);
            let failure = match fault {
                Fault::Device(cause) => Failure::unavailable(cause),
                Fault::Crash => Failure::internal("the model's thread crashed; the next request loads it again"),
            };
            let known = driver.clients.into_values().chain(driver.refused);
            known.chain(driver.orders.iter().map(|(_, client)| client)).for_each(|each| each.end(Err(failure.clone())));
        };
        let thread = thread::Builder::new().name("model".into()).spawn(work).context("cannot start a thread")?;
        Ok(Self { thread: Some((sender, thread)), occupancy })
    }

    /// `lease` is dropped when the submission ends.
    pub fn submit(&self, lease: Arc<dyn Send + Sync>, submission: Submission) -> Updates {
        let (updates, receiver) = unbounded_channel();
        if let Some((orders, _)) = &self.thread {
            // If the thread has ended, so do the updates.
            let _ = orders.send((submission, Client { lease, updates }));
        }
        Updates(receiver)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((orders, thread)) = self.thread.take() {
            drop(orders);
            let _ = thread.join();
        }
    }
}

/// Why a model can no longer be used.
pub enum Fault {
    Device(String),
    /// A bug of ours, which says nothing of the device.
    Crash,
}

/// Whether a model cannot be trusted after this error.
pub fn is_fault(error: &Error) -> bool {
    matches!(error, Error::DeviceLost { .. } | Error::Device { .. })
}

/// Steps the scheduler, and passes each of its events to the client that it is for.
struct Driver {
    model: Model,
    scheduler: Scheduler,
    orders: mpsc::Receiver<Order>,
    clients: HashMap<RequestId, Client>,
    /// The client whose submission met a fault on its way in.
    refused: Option<Client>,
    /// Whether it has told of a failure to write the prompt cache.
    has_warned: bool,
    occupancy: Arc<Occupancy>,
    metrics: Arc<Metrics>,
}

impl Driver {
    /// Runs until the worker is dropped, or the device fails.
    fn work(&mut self) -> Result<(), Fault> {
        loop {
            if self.scheduler.is_idle() {
                let Some(order) = self.idle() else { return Ok(()) };
                self.admit(order)?;
            }
            while let Ok(order) = self.orders.try_recv() {
                self.admit(order)?;
            }
            for (id, _) in self.clients.extract_if(|_, client| client.updates.is_closed()) {
                self.scheduler.cancel(id);
                self.metrics.count(|totals| totals.cancelled += 1);
            }
            self.publish_occupancy();
            let events = self.scheduler.step();
            self.publish_occupancy();
            events.into_iter().try_for_each(|event| self.pass_on(event))?;
        }
    }

    /// Writes the prompt cache and gives memory back, until there is an order or the worker is dropped.
    fn idle(&mut self) -> Option<Order> {
        let mut is_saving = true;
        loop {
            match self.orders.recv_timeout(if is_saving { WHILE_SAVING } else { WHILE_RESTING }) {
                Ok(order) => return Some(order),
                Err(RecvTimeoutError::Timeout) if is_saving => is_saving = self.save(),
                Err(RecvTimeoutError::Timeout) => self.model.rest(),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let started = Instant::now();
        while started.elapsed() < LAST_SAVE && self.save() {
            thread::sleep(WHILE_SAVING);
        }
        None
    }

    /// Returns whether there may be more to write.
    fn save(&mut self) -> bool {
        self.model.save_prompts().unwrap_or_else(|error| {
            if !std::mem::replace(&mut self.has_warned, true) {
                log::warn!("cannot write the prompt cache ({error}), so some prompts will be read again");
            }
            false
        })
    }

    fn admit(&mut self, (submission, client): Order) -> Result<(), Fault> {
        let submitted = match submission {
            Submission::Generate(request) => self.scheduler.submit(*request),
            Submission::Embed(tokens, pooling) => self.scheduler.submit_embedding(tokens, pooling),
        };
        match submitted {
            Ok(id) => drop(self.clients.insert(id, client)),
            Err(error) if is_fault(&error) => {
                self.refused = Some(client);
                return Err(Fault::Device(error.to_string()));
            }
            Err(error) => client.end(Err(error.into())),
        }
        Ok(())
    }

    fn publish_occupancy(&self) {
        self.occupancy.running.store(self.scheduler.running(), Ordering::Relaxed);
        self.occupancy.waiting.store(self.scheduler.waiting(), Ordering::Relaxed);
    }

    fn pass_on(&mut self, event: Event) -> Result<(), Fault> {
        let update = match event.kind {
            EventKind::Text(reply) => Ok(Update::Text(reply)),
            EventKind::Logprobs(logprobs) => Ok(Update::Logprobs(logprobs)),
            EventKind::Embedding(vector) => Ok(Update::Embedding(vector)),
            EventKind::Finished(summary) => {
                self.metrics.count_work(&summary);
                let warnings =
                    [frontend::drafter_warning(&summary.drafts), frontend::tower_warning(&self.model, &summary)];
                warnings.iter().flatten().for_each(|warning| log::warn!("{warning}"));
                Ok(Update::Finished(summary))
            }
            EventKind::Failed(error) if is_fault(&error) => return Err(Fault::Device(error.to_string())),
            EventKind::Failed(error) => Err(error.into()),
            _ => return Ok(()),
        };
        match update {
            Ok(Update::Finished(_)) | Err(_) => drop(self.clients.remove(&event.id).map(|client| client.end(update))),
            Ok(_) => _ = self.clients.get(&event.id).map(|client| client.updates.send(update).is_ok()),
        }
        Ok(())
    }
}
