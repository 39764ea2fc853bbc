//! The public facades: a loaded model, and the sessions, generations, chats and schedulers that share it.

#[cfg(test)]
mod adopted_tests;
mod canceller;
mod chat;
#[cfg(test)]
mod chat_tests;
#[cfg(test)]
mod cut_tests;
#[cfg(test)]
mod dialect_tests;
#[cfg(test)]
mod draft_tests;
mod drafter;
mod embedding;
#[cfg(test)]
mod encoder_tests;
pub mod estimate;
mod eyes;
#[cfg(test)]
mod family_tests;
mod generation;
#[cfg(test)]
mod guess_tests;
#[cfg(test)]
mod head_tests;
mod load;
#[cfg(test)]
mod load_stream_tests;
mod loading;
#[cfg(test)]
mod loading_tests;
#[cfg(test)]
mod logprob_tests;
#[cfg(test)]
mod loss_tests;
mod memory;
#[cfg(test)]
mod memory_tests;
#[cfg(test)]
mod placement_tests;
#[cfg(test)]
mod property_tests;
mod scheduler;
#[cfg(test)]
mod scheduler_tests;
mod session;
#[cfg(test)]
mod stream_tests;
mod tenant;
#[cfg(test)]
mod tests;
pub mod timer;
#[cfg(test)]
mod vision_tests;
mod warm_up;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

pub use canceller::Canceller;
pub use chat::{Chat, Replying};
pub use generation::Generation;
pub use loading::{LoadStatus, Loading};
pub use scheduler::Scheduler;
pub use session::Session;

use self::drafter::ModelDrafter;
use self::eyes::Eyes;
use crate::cpu::CpuKernels;
use crate::device::Gpu;
use crate::gpu::{KernelChoice, KernelTime};
use crate::plan::{Plan, TowerPlan};
use crate::platform::Instant;
use crate::runtime::{Allowance, Executors, tower};
use crate::schedule::draft::{Drafter, Drafters, HeadDrafter, StepTimes};
use crate::schedule::{Encoder, Host, Limits};
use crate::state::{Author, Pools, Reservation};
use crate::{Gguf, Header, Pooling, Result, Sampling, Tokenizer, gpu};

/// A model's weights on their devices. Clones share them, between threads too, and any number of [`Session`]s can use
/// them. Its memory is freed when the last clone, session, chat and scheduler have been dropped.
#[derive(Clone)]
pub struct Model(Arc<Shared>);

struct Shared {
    plan: Plan,
    origin: Origin,
    tokenizer: OnceLock<Result<Tokenizer>>,
    /// The vocabulary as a trie, which the first constraint builds and all of them share.
    #[cfg(feature = "constraints")]
    parser_factory: OnceLock<Result<llguidance::ParserFactory>>,
    limits: Limits,
    token_bytes: u64,
    /// Whether completions draft at all, and the small model that they draft with, if any.
    speculates: bool,
    small_model: Option<(Model, Reservation)>,
    step_times: Mutex<StepTimes>,
    /// Its vision tower as it was found, and what runs that.
    tower: Option<tower::Found>,
    eyes: Option<Eyes>,
    /// Sessions take turns with the scratch memory.
    runner: Mutex<Executors>,
    /// Held by the thread that is next in line. A mutex is not fair, so without this one thread would take the runner
    /// again after each step.
    turnstile: Mutex<()>,
    /// The GPUs that have any stage, so that their memory can be asked about without the runner's lock.
    gpus: Vec<(Gpu, Arc<gpu::Context>)>,
    /// The page numbers. They are apart from the runner's lock, so that dropping a session never stalls a frame. They
    /// are dropped after the runner, so that the ledger counts its memory until that is free.
    pools: Arc<Pools>,
    /// Whether a session has been dropped since the pools were last trimmed.
    has_lost_a_tenant: AtomicBool,
    demand: Mutex<memory::Demand>,
}

enum Origin {
    Header(Header),
    /// The file stays open, because the CPU reads rows of it at every step.
    File(Arc<Gguf>),
}

impl Model {
    /// The plan that says where the model runs.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// Its file's metadata and list of tensors.
    pub fn header(&self) -> &Header {
        match &self.0.origin {
            Origin::Header(header) => header,
            Origin::File(file) => file.header(),
        }
    }

    /// Its tokenizer, which the first call builds. It encodes images too, if the model has a tower.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let build = || Ok(tower::seeing(Tokenizer::new(self.header().metadata())?, self.0.tower.as_ref()));
        self.0.tokenizer.get_or_init(build).as_ref().map_err(Clone::clone)
    }

    /// Where its vision tower was last loaded, or until an image has come [where it would be](Plan::tower).
    pub fn tower(&self) -> Option<TowerPlan> {
        self.0.eyes.as_ref().and_then(|eyes| eyes.resident.status().0.clone()).or_else(|| self.plan().tower.clone())
    }

    /// The bytes that its tower holds now on GPUs, and on the CPU.
    fn tower_bytes(&self) -> [u64; 2] {
        self.0.eyes.as_ref().map_or([0; 2], |eyes| eyes.resident.status().1)
    }

    #[cfg(feature = "constraints")]
    pub(crate) fn parser_factory(&self) -> &OnceLock<Result<llguidance::ParserFactory>> {
        &self.0.parser_factory
    }

    /// The default rules, with those that its file sets in `general.sampling` in their place. A new [`Chat`](crate::Chat)
    /// has them. A value that is out of range is left out.
    pub fn sampling(&self) -> Sampling {
        Sampling::of_file(self.header().metadata()).0
    }

    /// The pooling that its file asks for, if it is a model for [embeddings](Self::embed) or a [reranker](Self::rerank).
    /// Such a model generates no text.
    pub fn pooling(&self) -> Option<Pooling> {
        self.0.limits.pooling
    }

    /// How many numbers an embedding has.
    pub fn width(&self) -> usize {
        self.0.limits.width
    }

    /// How many tokens it knows, and so how many logits each position has.
    pub fn vocabulary(&self) -> usize {
        self.0.limits.vocabulary
    }

    /// The bytes of weights that decoding one token reads.
    pub fn bytes_per_token(&self) -> u64 {
        self.0.token_bytes
    }

    /// The bytes that it holds on all GPUs now, as its plan counts it, with every session's cache.
    pub fn gpu_bytes(&self) -> u64 {
        self.0.gpus.iter().map(|(_, context)| context.allocator.held() + gpu::FIXED_BYTES).sum::<u64>()
            + self.tower_bytes()[0]
    }

    /// The most memory that its weights, scratch and caches have taken at once on all GPUs.
    pub fn peak_gpu_bytes(&self) -> u64 {
        self.0.gpus.iter().map(|(_, context)| context.allocator.peak()).sum()
    }

    /// The kernels in use on each GPU.
    pub fn kernel_choices(&self) -> Vec<KernelChoice> {
        self.runner().devices.gpus().map(|gpu| gpu.kernel_choice()).collect()
    }

    /// How the CPU runs its layers, if it has any or the output.
    pub fn cpu_kernels(&self) -> Option<CpuKernels> {
        self.runner().devices.cpu.kernels()
    }

    /// Runs `work`, and returns the time that each GPU kernel took in it, longest first. Steps are slower meanwhile.
    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<KernelTime>> {
        let started = self.runner().devices.gpus().try_for_each(|gpu| gpu.start_timing());
        let worked = started.and_then(|()| work());
        let mut times: Vec<_> = self.runner().devices.gpus().flat_map(|gpu| gpu.stop_timing()).collect();
        times.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        worked.map(|()| times)
    }

    /// Whether any of its devices is the caller's own.
    fn is_in_an_app(&self) -> bool {
        self.0.gpus.iter().any(|(gpu, _)| gpu.adopted.is_some())
    }

    fn has_head(&self) -> bool {
        self.plan().drafter.as_ref().is_some_and(|drafter| drafter.left_out.is_none() && drafter.own.is_none())
    }

    fn small_model(&self) -> Option<&Self> {
        self.0.small_model.as_ref().map(|(model, _)| model)
    }

    /// Waits for the runner, which itself knows whether a panic has left a step half done.
    fn runner(&self) -> MutexGuard<'_, Executors> {
        let _next = self.0.turnstile.lock().unwrap_or_else(PoisonError::into_inner);
        let mut runner = self.0.runner.lock().unwrap_or_else(PoisonError::into_inner);
        runner.devices.allowance = None;
        self.0.tidy(&mut runner);
        runner
    }

    /// The runner for a frame, unless another thread has it.
    fn runner_within(&self, allowance: Allowance) -> Option<MutexGuard<'_, Executors>> {
        let mut runner = self.0.try_runner()?;
        runner.devices.allowance = Some(allowance);
        Some(runner)
    }
}

impl Shared {
    fn try_runner(&self) -> Option<MutexGuard<'_, Executors>> {
        match self.runner.try_lock() {
            Ok(runner) => Some(runner),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

impl Host for Model {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn others_are_working(&self) -> bool {
        self.0.pools.account.others_are_working()
    }

    fn drafters(&self, author: &Author) -> Drafters {
        let weights: Option<Box<dyn Drafter>> = match &self.0.small_model {
            Some((model, reservation)) => Some(Box::new(ModelDrafter::new(model, reservation, author))),
            None => self.has_head().then(|| Box::<HeadDrafter>::default() as _),
        };
        if self.0.speculates { Drafters::beside_lookup(weights) } else { Drafters::default() }
    }

    fn encoder(&self) -> Option<&dyn Encoder> {
        self.0.eyes.as_ref().map(|eyes| eyes as _)
    }

    fn step_times(&self) -> MutexGuard<'_, StepTimes> {
        self.0.step_times.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("plan", self.plan()).finish_non_exhaustive()
    }
}
