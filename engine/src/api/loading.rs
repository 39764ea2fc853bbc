//! A load on a thread of its own, which an app polls once a frame.

use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::device::Gate;
use crate::runtime::load::tell;
use crate::{Canceller, Error, Gguf, LoadEvent, Model, Options, Result, gpu};

/// A model that loads while your app draws. [Poll](Self::poll) it once a frame.
///
/// A thread of its own reads, compiles and tunes, but it submits to [your device](crate::device::Gpu::adopt) only during
/// `poll`. That matters because wgpu fails `Surface::configure` if another thread submits meanwhile, as [`Model::load`]
/// on a thread of yours would when a window is resized.
///
/// Dropping it cancels the load, and waits for the step under way.
///
/// ```no_run
/// # fn app(options: &onecopy::Options) -> onecopy::Result<()> {
/// let mut loading = onecopy::Loading::open("model.gguf", options);
///
/// // In each frame.
/// match loading.poll(std::time::Duration::from_millis(4))? {
///     Some(model) => println!("{:?}", model.chat()?),
///     None => println!("{}", loading.status()),
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "dropping it cancels the load"]
pub struct Loading {
    thread: Option<JoinHandle<Result<Model>>>,
    outcome: Option<Result<Model>>,
    gate: Arc<Gate>,
    status: Arc<Mutex<LoadStatus>>,
    canceller: Canceller,
}

/// What a [`Loading`] is doing. It displays as a phrase for your user, such as `Reading the weights: 40%`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum LoadStatus {
    /// Opening the file, planning and allocating.
    Preparing,
    /// Reading the weights, of which this share from 0 to 1 is done.
    Reading(f32),
    /// Checking and timing a GPU's kernels, of which this share from 0 to 1 is done.
    Tuning(f32),
    /// Running each kind of step once.
    WarmingUp,
}

impl Loading {
    /// Starts what [`Model::open`] does.
    pub fn open(path: impl Into<PathBuf>, options: &Options) -> Self {
        let path = path.into();
        Self::start(move || Ok(Gguf::open(path)?), options.clone(), |_| ControlFlow::Continue(()))
    }

    /// Starts what [`Model::load`] does. `events` is called on the load's threads.
    pub fn load(
        file: Gguf,
        options: &Options,
        events: impl Fn(LoadEvent<'_>) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        Self::start(move || Ok(file), options.clone(), events)
    }

    fn start(
        file: impl FnOnce() -> Result<Gguf> + Send + 'static,
        mut options: Options,
        events: impl Fn(LoadEvent<'_>) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        let (gate, status, canceller) = (Arc::default(), Arc::new(Mutex::new(LoadStatus::Preparing)), Canceller::new());
        let mut loading = Self { thread: None, outcome: None, gate, status, canceller };
        for gpu in options.gpus.iter_mut().filter(|gpu| gpu.adopted.is_some()) {
            gpu.gate = Some(loading.gate.clone());
        }
        let (gate, status, canceller) = (loading.gate.clone(), loading.status.clone(), loading.canceller.clone());
        let events = move |event: LoadEvent<'_>| {
            status.lock().unwrap_or_else(PoisonError::into_inner).follow(event);
            if canceller.check().is_ok() { events(event) } else { ControlFlow::Break(()) }
        };
        let load = move || {
            let model = Model::load(file()?, &options, &events)?;
            // A load onto the app's own device has warmed up already.
            if !model.0.gpus.is_empty() && model.0.gpus.iter().all(|(gpu, _)| gpu.adopted.is_none()) {
                for model in model.small_model().into_iter().chain([&model]) {
                    model.warm_up_while(|| tell(&events, LoadEvent::WarmingUp))?;
                }
            }
            // Building the tokenizer would take several frames. The model keeps any error for whoever needs one.
            let _ = model.tokenizer();
            gate.lift();
            Ok(model)
        };
        match thread::Builder::new().name("onecopy-load".into()).spawn(load) {
            Ok(thread) => loading.thread = Some(thread),
            Err(cause) => loading.outcome = Some(Err(Error::Unsupported(format!("loading on a thread: {cause}")))),
        }
        loading
    }

    /// Returns the model once it is loaded and [warm](Model::warm_up). Later calls return the same model or error.
    ///
    /// If the load has work for your device, this call takes about `allowance`, up to 100 ms, and the load submits
    /// meanwhile. So a larger allowance loads sooner, and zero pauses. That work is not cut to fit a frame.
    ///
    /// Call it where no other thread may be configuring a surface.
    pub fn poll(&mut self, allowance: Duration) -> Result<Option<Model>> {
        if !allowance.is_zero() {
            self.gate.open_for(allowance.min(gpu::SUBMISSION));
        }
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            self.outcome = Some(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        self.outcome.clone().transpose()
    }

    /// What it is doing, or did last.
    pub fn status(&self) -> LoadStatus {
        *self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Loading {
    fn drop(&mut self) {
        self.canceller.cancel();
        self.gate.lift();
        // A thread that was left behind would go on submitting, and a program that ended could crash in the driver.
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl LoadStatus {
    fn follow(&mut self, event: LoadEvent<'_>) {
        *self = match event {
            LoadEvent::Progress { done, total } => {
                // Several threads report, so a lower count may come later.
                let before = if let Self::Reading(share) = *self { share } else { 0.0 };
                Self::Reading(before.max(done as f32 / total as f32))
            }
            LoadEvent::Tuning { done, total, .. } => Self::Tuning(done as f32 / total as f32),
            LoadEvent::WarmingUp => Self::WarmingUp,
            _ => return,
        };
    }
}

impl fmt::Display for LoadStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Preparing => write!(f, "Preparing"),
            Self::Reading(share) => write!(f, "Reading the weights: {:.0}%", 100.0 * share),
            Self::Tuning(share) => write!(f, "Tuning the kernels: {:.0}%", 100.0 * share),
            Self::WarmingUp => write!(f, "Warming up"),
        }
    }
}
