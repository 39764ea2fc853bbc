//! What a download or a conversion tells whoever waits for it.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::error::Error;

/// The time between two events of one job, and so between the chances to cancel it.
pub(crate) const INTERVAL: Duration = Duration::from_millis(100);

/// One piece of news of a download or a conversion.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "each variant documents its fields")]
pub enum Event<'a> {
    /// A line that a person should see, such as the cause of a wait.
    Notice(&'a str),
    /// Something was left undone, and the work goes on without it.
    Warning(&'a str),
    /// The stage that the work is at, in the words of Ollama's `/api/pull`. It is repeated while the work waits.
    Status(&'a str),
    /// A job of `total` bytes begins, which is long enough to be worth a progress bar.
    Started { title: &'a str, total: u64 },
    /// A job has done `completed` of its `total` bytes. A download has the `digest` of its file.
    Advanced { status: &'a str, digest: Option<&'a str>, completed: u64, total: u64 },
    /// A request has begun at the byte `completed`, so the bytes before that say nothing of the speed.
    Resumed { completed: u64 },
    /// The job has ended, whether or not it is complete.
    Ended,
}

type Callback = dyn FnMut(Event<'_>) -> ControlFlow<()>;

/// Whoever waits for a download or a conversion.
#[derive(Clone)]
pub struct Observer(Rc<RefCell<Callback>>);

impl Observer {
    /// If `callback` breaks, the work fails with [`Error::Cancelled`].
    pub fn new(callback: impl FnMut(Event<'_>) -> ControlFlow<()> + 'static) -> Self {
        Self(Rc::new(RefCell::new(callback)))
    }

    /// An observer that ignores every event.
    pub(crate) fn silent() -> Self {
        Self::new(|_| ControlFlow::Continue(()))
    }

    pub(crate) fn tell(&self, event: Event<'_>) -> Result<()> {
        self.0.borrow_mut()(event).continue_value().ok_or_else(|| Error::Cancelled.into())
    }

    pub(crate) fn say(&self, line: impl Display) -> Result<()> {
        self.tell(Event::Notice(&line.to_string()))
    }

    pub(crate) fn warn(&self, line: impl Display) -> Result<()> {
        self.tell(Event::Warning(&line.to_string()))
    }

    /// Turns a failure to delete what a download has made needless into a warning.
    pub(crate) fn tidied<T>(&self, result: Result<T>) -> Result<()> {
        result.map(drop).or_else(|error| self.warn(format_args!("files that are not needed are left: {error:#}")))
    }

    /// Says `why`, and waits until `ready` gives something.
    pub(crate) fn wait<T>(&self, why: impl Display, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        self.say(&why)?;
        loop {
            thread::sleep(INTERVAL);
            match ready()? {
                Some(value) => return Ok(value),
                None => self.tell(Event::Status(&why.to_string()))?,
            }
        }
    }

    /// Starts a job of `total` bytes. One with no `title` is too short to be announced.
    pub(crate) fn start(
        &self,
        title: Option<&str>,
        total: u64,
        status: String,
        digest: Option<String>,
    ) -> Result<Progress> {
        title.into_iter().try_for_each(|title| self.tell(Event::Started { title, total }))?;
        Ok(Progress { observer: self.clone(), total, status, digest, last_told: None.into() })
    }
}

/// Reports on one job, which ends when this is dropped.
pub struct Progress {
    observer: Observer,
    total: u64,
    status: String,
    digest: Option<String>,
    last_told: Cell<Option<Instant>>,
}

impl Progress {
    pub fn set(&self, completed: u64) -> Result<()> {
        let Self { observer, total, status, digest, last_told } = self;
        if completed != *total && last_told.get().is_some_and(|last| last.elapsed() < INTERVAL) {
            return Ok(());
        }
        last_told.set(Some(Instant::now()));
        observer.tell(Event::Advanced {
            status,
            digest: digest.as_deref(),
            completed: completed.min(*total),
            total: *total,
        })
    }

    pub fn resume_at(&self, completed: u64) -> Result<()> {
        self.set(completed)?;
        self.observer.tell(Event::Resumed { completed })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        // It is too late to cancel.
        let _ = self.observer.tell(Event::Ended);
    }
}
