//! From a file to a [`Model`]: plan, allocate, and only then read.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use onecopy_loader::gguf::Gguf;

use super::{Model, Origin, Shared};
use crate::device::Gpu;
use crate::gpu::{self, Context, KernelCheck, PATIENCE, Progress, Setback, Store, Tuning};
use crate::plan::{Plan, Target};
use crate::program::{Matrix, Op, WeightReader};
use crate::runtime::caches::Caches;
use crate::runtime::checkpoints::RewindLimits;
use crate::runtime::planner::Planner;
use crate::runtime::runner::Runner;
use crate::{Error, Options, Result, cpu};

/// The progress of a load.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum LoadEvent<'a> {
    /// This plan is about to be allocated. Another follows each refusal, and each loss of a GPU to a kernel.
    Planned(&'a Plan),
    /// A GPU granted less than its driver had promised, so the model is planned again within what it gave.
    #[non_exhaustive]
    Refused {
        /// The GPU's name.
        device: &'a str,
        /// The bytes that it gave before it refused.
        granted: u64,
    },
    /// Bytes of weights read so far. This comes from several threads.
    #[non_exhaustive]
    Progress {
        /// The bytes that have been read.
        done: u64,
        /// The bytes that there are to read.
        total: u64,
    },
    /// A GPU's kernels are being checked and timed, which is remembered for the next load.
    #[non_exhaustive]
    Tuning {
        /// The GPU's name.
        device: &'a str,
        /// The steps of tuning that are done.
        done: usize,
        /// The most steps that tuning will take.
        total: usize,
    },
    /// A kernel gave wrong results on a GPU, or did not compile or finish, so another variant is used.
    #[non_exhaustive]
    KernelDropped {
        /// The GPU's name.
        device: &'a str,
        /// Which kernel, and how wrong.
        check: &'a KernelCheck,
    },
    /// The tuning could not be written, so the next load will tune again.
    TuningNotSaved(&'a std::io::Error),
    /// One more step of [`Model::warm_up`] is about to run.
    #[non_exhaustive]
    WarmingUp,
}

pub(super) type Events<'a> = dyn Fn(LoadEvent<'_>) -> ControlFlow<()> + Sync + 'a;

impl Planner<'_> {
    pub fn load(self, file: Gguf, events: &Events<'_>) -> Result<Model> {
        let contexts = vec![None; self.profiles.len()];
        self.load_on(contexts, file, events)
    }

    /// As [`Self::load`], where `contexts` has each GPU that is open already.
    pub(super) fn load_on(
        mut self,
        mut contexts: Vec<Option<Arc<Context>>>,
        file: Gguf,
        events: &Events<'_>,
    ) -> Result<Model> {
        let (file, mut losses) = (Arc::new(file), HashSet::new());
        let (plan, gpus, cpu) = loop {
            match self.executors(&mut contexts, &file, events) {
                Ok(executors) => break executors,
                // The tuning avoids that variant now. It comes up again only if no other is left.
                Err(Setback::Lost(check, loss)) if losses.insert((check.kernel.clone(), loss.to_string())) => {
                    contexts.fill(None)
                }
                Err(Setback::Lost(_, error) | Setback::Failed(error)) => return Err(error),
            }
        };
        let token_bytes = self.program.stages.iter().flat_map(|stage| &stage.ops).map(Op::token_bytes).sum();
        let (gpus, caches) = gpus.into_iter().map(Option::unzip).unzip();
        let spare = Caches { gpus: caches, cpu: cpu.new_cache()? };
        let final_norm = cpu::LoadedNorm::load(self.program.final_norm(), &file)?;
        let runner = Runner::new(&self.program, &plan.placement.targets, plan.batch, gpus, cpu, final_norm);
        let used = self.options.gpus.iter().zip(contexts).zip(&spare.gpus).filter(|(_, cache)| cache.is_some());
        let model = Model(Arc::new(Shared {
            origin: Arc::try_unwrap(file).map_or_else(Origin::File, |file| Origin::Header(file.into_header())),
            tokenizer: Default::default(),
            #[cfg(feature = "constraints")]
            parser_factory: Default::default(),
            width: self.program.width,
            vocabulary: self.program.vocabulary,
            pooling: self.program.pooling,
            token_bytes,
            rewind_limits: RewindLimits::new(&self.program, plan.capacity()),
            longest_short_text: self.program.longest_short_text(),
            gpus: used.filter_map(|((gpu, context), _)| Some((gpu.clone(), context?))).collect(),
            spare: Mutex::new(Some(spare)),
            runner: Mutex::new(runner),
            turnstile: Mutex::default(),
            plan,
        }));
        if model.0.gpus.iter().any(|(gpu, _)| gpu.adopted.is_some()) {
            model.warm_up_while(|| tell(events, LoadEvent::WarmingUp))?;
        }
        Ok(model)
    }

    /// Plans, allocates, reads the weights and chooses kernels.
    fn executors(
        &mut self,
        contexts: &mut [Option<Arc<Context>>],
        file: &Arc<Gguf>,
        events: &Events<'_>,
    ) -> Result<(Plan, Vec<Option<Allocated>>, cpu::Executor), Setback> {
        let (plan, mut gpus) = loop {
            let plan = self.plan()?;
            tell(events, LoadEvent::Planned(&plan))?;
            match self.allocate(&plan, contexts) {
                Ok(gpus) => break (plan, gpus),
                Err((index, Error::OutOfMemory { .. })) => {
                    // The GPU is opened anew for the next try, so that its count of what was granted starts again.
                    let granted = contexts[index].take().map_or(0, |context: Arc<Context>| context.allocator.peak());
                    // The new limit is less than the plan took, whatever failed, so the tries come to an end.
                    self.machine.gpus[index].limit((granted as f64 * 0.97) as u64);
                    tell(events, LoadEvent::Refused { device: &self.options.gpus[index].info.name, granted })?;
                }
                Err((_, error)) => return Err(error.into()),
            }
        };

        let stages = &self.program.stages;
        let matrix_bytes = |stage: usize| -> u64 { stages[stage].matrices().map(Matrix::bytes).sum() };
        let loads_embedding = plan.placement.targets[0] != Target::Cpu && !self.program.ties_embedding();
        let total = (usize::from(!loads_embedding)..stages.len()).map(matrix_bytes).sum();
        let read = AtomicU64::new(0);
        let in_ram = plan.pools.last().map_or(0, |ram| ram.bytes.total());
        let reader = WeightReader {
            file,
            release: in_ram + total > self.host.available,
            progress: &|bytes| {
                let done = read.fetch_add(bytes, Ordering::Relaxed) + bytes;
                events(LoadEvent::Progress { done, total }).is_continue()
            },
        };
        for (allocated, gpu) in gpus.iter_mut().zip(&self.options.gpus) {
            if let Some((executor, cache)) = allocated {
                executor.fill(&reader)?;
                self.choose_kernels(executor, cache, gpu, reader.file, events)?;
            }
        }
        let on_cpu = plan.placement.stages_on(Target::Cpu);
        let cpu = cpu::Executor::load(&self.program, &on_cpu, plan.capacity(), self.options.threads, &reader)?;
        Ok((plan, gpus, cpu))
    }

    fn choose_kernels(
        &self,
        executor: &mut gpu::Executor,
        cache: &mut gpu::Cache,
        gpu: &Gpu,
        file: &Gguf,
        events: &Events<'_>,
    ) -> Result<(), Setback> {
        let (info, device) = (&gpu.info, &gpu.info.name);
        let pass_on = |progress: Progress<'_>| match progress {
            Progress::Step { done, total } => tell(events, LoadEvent::Tuning { device, done, total }),
            Progress::Dropped(check) => tell(events, LoadEvent::KernelDropped { device, check }),
            Progress::NotSaved(cause) => tell(events, LoadEvent::TuningNotSaved(cause)),
        };
        let mut store = self.options.tune.then(|| Store::open(self.options.tuning_folder.as_deref(), info));
        let tuning = store.as_mut().map(|store| Tuning { file, cache, store, tell: &pass_on, patience: PATIENCE });
        match executor.choose_kernels(self.options.matmul, tuning) {
            // An app's own device cannot be opened again from here, so the load fails.
            Err(Setback::Lost(check, loss)) if gpu.adopted.is_some() => {
                pass_on(Progress::Dropped(&check))?;
                Err(loss.into())
            }
            chosen => chosen,
        }
    }

    /// Takes all that `plan` needs on each GPU, one session's cache included. An error comes with the GPU's index.
    fn allocate(
        &self,
        plan: &Plan,
        contexts: &mut [Option<Arc<Context>>],
    ) -> Result<Vec<Option<Allocated>>, (usize, Error)> {
        let on = |index: usize, context: &mut Option<Arc<Context>>| {
            let stages = plan.placement.stages_on(Target::Gpu(index));
            if stages.is_empty() {
                return Ok(None);
            }
            let context = match context {
                Some(context) => context,
                None => {
                    // The allocator counts neither transfers nor wgpu's own blocks, so they come off the budget.
                    let (gpu, beside) = (self.options.gpus[index].clone(), self.transfer_bytes + gpu::FIXED_BYTES);
                    let gpu = Gpu { budget: gpu.budget.map(|bytes| bytes.saturating_sub(beside)), ..gpu };
                    context.insert(Arc::new(Context::open(&gpu, self.profiles[index])?))
                }
            };
            let mut executor = gpu::Executor::allocate(context.clone(), &self.program, &stages, plan.capacity())?;
            executor.new_cache().map(|cache| Some((executor, cache)))
        };
        contexts
            .iter_mut()
            .enumerate()
            .map(|(index, context)| on(index, context).map_err(|error| (index, error)))
            .collect()
    }
}

fn tell(events: &Events<'_>, event: LoadEvent<'_>) -> Result<()> {
    if events(event).is_break() { Err(Error::Cancelled) } else { Ok(()) }
}

type Allocated = (gpu::Executor, gpu::Cache);

impl Model {
    /// Loads the GGUF file at `path`, or the shards that it is one of.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::load(Gguf::open(path)?, options, |_| ControlFlow::Continue(()))
    }

    /// Loads `file` as [`plan`](crate::plan()) would place it. `events` can cancel the load by breaking.
    ///
    /// ```no_run
    /// # fn load(bytes: Vec<u8>, stop: &std::sync::atomic::AtomicBool) -> onecopy::Result<()> {
    /// use std::ops::ControlFlow;
    /// use std::sync::atomic::Ordering;
    /// use onecopy::{Gguf, LoadEvent, Model, Options};
    ///
    /// let model = Model::load(Gguf::from_bytes(bytes)?, &Options::on("auto")?, |event| {
    ///     if let LoadEvent::Progress { done, total, .. } = event {
    ///         eprint!("\r{}%", 100 * done / total);
    ///     }
    ///     if stop.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn load(
        file: Gguf,
        options: &Options,
        events: impl Fn(LoadEvent<'_>) -> ControlFlow<()> + Sync,
    ) -> Result<Self> {
        Planner::new(file.header(), options)?.load(file, &events)
    }
}
