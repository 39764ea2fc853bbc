//! From a file to executors: plan, allocate, and only then read.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use onecopy_loader::gguf::Gguf;

use super::Executors;
use super::devices::Devices;
use super::planner::Planner;
use crate::device::Gpu;
use crate::gpu::{self, Context, KernelCheck, PATIENCE, Progress, Setback, Store, Tuning};
use crate::plan::{GpuId, Memory, Plan, Streamed, Target};
use crate::program::{Matrix, WeightReader};
use crate::state::Account;
use crate::{Error, Result, cpu};

/// The progress of a load.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum LoadEvent<'a> {
    /// This plan is about to be allocated. Another follows each refusal, each loss of a GPU to a kernel, and a
    /// drafter that finds its room gone.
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
    /// One more step of [`Model::warm_up`](crate::Model::warm_up) is about to run.
    #[non_exhaustive]
    WarmingUp,
}

pub type Events<'a> = dyn Fn(LoadEvent<'_>) -> ControlFlow<()> + Sync + 'a;

impl Planner<'_> {
    /// Loads `file`. `contexts` has each GPU that is open already, and is left with those that have any stage.
    pub fn load_executors(
        &mut self,
        contexts: &mut [Option<Arc<Context>>],
        file: &Arc<Gguf>,
        events: &Events<'_>,
    ) -> Result<(Plan, Account, Executors)> {
        let mut losses = HashSet::new();
        loop {
            match self.try_to_load(contexts, file, events) {
                Ok(loaded) => return Ok(loaded),
                // The tuning avoids that variant now. It comes up again only if no other is left.
                Err(Setback::Lost(check, loss)) if losses.insert((check.kernel.clone(), loss.to_string())) => {
                    contexts.fill(None)
                }
                Err(setback) => return Err(setback.into_error()),
            }
        }
    }

    /// Plans, allocates, reads the weights and chooses kernels.
    fn try_to_load(
        &mut self,
        contexts: &mut [Option<Arc<Context>>],
        file: &Arc<Gguf>,
        events: &Events<'_>,
    ) -> Result<(Plan, Account, Executors), Setback> {
        let (plan, account, mut gpus) = self.plan_and_allocate(contexts, events)?;
        let (program, targets) = (&self.program, &plan.placement.targets);
        let loads_embedding = targets[0] != Target::Cpu && !program.ties_embedding();
        let loaded = (usize::from(!loads_embedding)..targets.len()).filter(|&stage| program.lender(stage).is_none());
        let matrices = loaded.flat_map(|stage| program.stage(stage).matrices());
        let total = matrices.chain(program.readout_layers().map(|linear| &linear.matrix)).map(Matrix::bytes).sum();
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
            if let Some(executor) = allocated {
                executor.fill(&reader)?;
                self.choose_kernels(executor, gpu, reader.file, events)?;
            }
        }
        let executors = self.executors(&plan, gpus, contexts, &reader)?;
        Ok((plan, account, executors))
    }

    /// Plans and allocates, until the GPUs grant all of a plan.
    pub(super) fn plan_and_allocate(
        &mut self,
        contexts: &mut [Option<Arc<Context>>],
        mut events: impl FnMut(LoadEvent<'_>) -> ControlFlow<()>,
    ) -> Result<(Plan, Account, Vec<Option<gpu::Executor>>)> {
        loop {
            let (plan, account) = self.plan_and_account()?;
            tell(&mut events, LoadEvent::Planned(&plan))?;
            match self.allocate(&plan, contexts) {
                Ok(gpus) => return Ok((plan, account, gpus)),
                Err((index, Error::OutOfMemory { .. })) => {
                    // The GPU is opened anew for the next try, so that its count of what was granted starts again.
                    let granted = contexts[index].take().map_or(0, |context: Arc<Context>| context.allocator.peak());
                    // The new limit is less than the plan took, whatever failed, so the tries come to an end.
                    self.machine.gpus[index].limit((granted as f64 * 0.97) as u64);
                    tell(&mut events, LoadEvent::Refused { device: &self.options.gpus[index].info.name, granted })?;
                }
                Err((_, error)) => return Err(error),
            }
        }
    }

    /// Loads the CPU's stages, and joins them to the `gpus`, which are filled.
    pub(super) fn executors(
        &self,
        plan: &Plan,
        gpus: Vec<Option<gpu::Executor>>,
        contexts: &mut [Option<Arc<Context>>],
        reader: &WeightReader<'_>,
    ) -> Result<Executors> {
        let on_cpu = plan.placement.stages_on(Target::Cpu);
        let cpu = cpu::Executor::load(&self.program, &on_cpu, plan.capacity(), self.options.threads, reader)?;
        contexts.iter_mut().zip(&gpus).filter(|(_, gpu)| gpu.is_none()).for_each(|(context, _)| *context = None);
        let devices = Devices::new(&self.program, &plan.placement.targets, gpus, cpu, self.options.threads, reader)?;
        Ok(Executors::new(devices, plan.batch))
    }

    fn choose_kernels(
        &self,
        executor: &mut gpu::Executor,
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
        let tuning = store.as_mut().map(|store| Tuning { file, store, tell: &pass_on, patience: PATIENCE });
        match executor.choose_kernels(self.options.matmul, tuning) {
            // An app's own device cannot be opened again from here, so the load fails.
            Err(Setback::Lost(check, loss)) if gpu.adopted.is_some() => {
                pass_on(Progress::Dropped(&check))?;
                Err(loss.into())
            }
            chosen => chosen,
        }
    }

    /// Takes all that `plan` needs on each GPU, its first pages included. An error comes with the GPU's index.
    fn allocate(
        &self,
        plan: &Plan,
        contexts: &mut [Option<Arc<Context>>],
    ) -> Result<Vec<Option<gpu::Executor>>, (usize, Error)> {
        let on = |index: usize, context: &mut Option<Arc<Context>>| {
            let stages = plan.placement.stages_on(Target::Gpu(index));
            if stages.is_empty() {
                return Ok(None);
            }
            let context = match context {
                Some(context) => context,
                None => {
                    let mut gpu = self.options.gpus[index].clone();
                    // The allocator counts neither transfers nor wgpu's own blocks, so they come off the budget.
                    let beside = self.transfer_bytes + gpu::FIXED_BYTES;
                    gpu.budget.iter_mut().for_each(|budget| budget.bytes = budget.bytes.saturating_sub(beside));
                    // The heaps were measured with other models' spare memory in them.
                    if let Some(&heap) = gpu.info.usable_heaps().first().filter(|_| gpu.info.reports_budget) {
                        gpu.info.heaps[heap].free += self.spare.of(Memory::Gpu(GpuId::of(&gpu.info)));
                    }
                    context.insert(Arc::new(Context::open(&gpu, self.profiles[index])?))
                }
            };
            let streamed =
                if Target::Gpu(index) == Target::STREAMING { &plan.placement.streamed } else { &Streamed::new() };
            gpu::Executor::with_ring(context.clone(), &self.program, &stages, streamed, plan.capacity()).map(Some)
        };
        contexts
            .iter_mut()
            .enumerate()
            .map(|(index, context)| on(index, context).map_err(|error| (index, error)))
            .collect()
    }
}

pub fn tell(events: impl FnOnce(LoadEvent<'_>) -> ControlFlow<()>, event: LoadEvent<'_>) -> Result<()> {
    if events(event).is_break() { Err(Error::Cancelled) } else { Ok(()) }
}
