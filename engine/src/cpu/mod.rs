//! Runs any of a program's stages on the CPU.
//!
//! A token's result is the same, bit for bit, whatever the batch and the number of threads.

mod attention;
mod cache;
mod delta;
mod elementwise;
#[cfg(test)]
mod exact;
mod experts;
#[cfg(test)]
mod fixture;
mod footprint;
mod linear;
mod matmul;
mod simd;
mod stage;
mod strips;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use self::cache::CacheLayout;
pub use self::cache::{Cache, Snapshot};
pub use self::elementwise::LoadedNorm;
use self::footprint::TABLES;
pub use self::footprint::stage_bytes;
use self::simd::Backend;
use self::stage::{LoadedStage, Shared};
use self::tables::Tables;
use crate::platform::{Buffer, Threads, physical_cores};
use crate::program::{Capacity, Program, Role, Sequence, WeightReader};
use crate::{Error, Result};

/// The weights of some stages, and the threads and scratch memory that run them.
pub struct Executor {
    stages: BTreeMap<usize, LoadedStage>,
    caches: CacheLayout,
    shared: Shared,
    /// This is `None` in an executor with only the input stage, which has nothing to share out.
    threads: Option<Threads>,
}

/// How the CPU runs its part of a model.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct CpuKernels {
    /// The instruction set, such as `AVX2`.
    pub instructions: &'static str,
    /// How many threads share the work.
    pub threads: usize,
}

impl Executor {
    /// Loads these of the program's `stages`. The default is a thread for each physical core.
    pub fn load(
        program: &Program,
        stages: &[usize],
        capacity: Capacity,
        thread_count: Option<usize>,
        reader: &WeightReader<'_>,
    ) -> Result<Self> {
        let computes = stages.iter().any(|&stage| program.stages[stage].role != Role::Input);
        let threads = computes.then(|| start_threads(thread_count)).transpose()?;
        let (mut scratch_bytes, mut caches) = (Vec::new(), CacheLayout::new(capacity.context));
        for &stage in stages {
            let bytes = stage_bytes(program, stage, capacity);
            scratch_bytes.resize(scratch_bytes.len().max(bytes.scratch.len()), 0);
            scratch_bytes.iter_mut().zip(&bytes.scratch).for_each(|(largest, &bytes)| *largest = bytes.max(*largest));
            caches.add(stage, bytes);
        }
        let shared = Shared {
            backend: Backend::fastest(),
            file: stages.iter().any(|&stage| program.stages[stage].role == Role::Input).then(|| reader.file.clone()),
            tables: Tables { tables: program.tables.clone(), batch: capacity.batch },
            scratch: scratch_bytes.into_iter().map(Buffer::new).collect::<Result<_>>()?,
        };
        let load = |&index: &usize| Ok((index, LoadedStage::load(index, &program.stages[index], capacity, reader)?));
        let stages = within(threads.as_ref(), || stages.iter().map(load).collect::<Result<_>>())?;
        Ok(Self { stages, caches, shared, threads })
    }

    /// How it runs its stages, or `None` if it holds only the input stage.
    pub fn kernels(&self) -> Option<CpuKernels> {
        Some(CpuKernels { instructions: self.shared.backend.name(), threads: self.threads.as_ref()?.count() })
    }

    /// A cache for a new session. It takes RAM only as it fills.
    pub fn new_cache(&self) -> Result<Cache> {
        self.caches.new_cache()
    }

    /// Gives `to` all that `from` needs to go on after `len` tokens.
    pub fn copy_cache(&self, from: &Cache, len: usize, to: &mut Cache) {
        self.caches.copy(from, len, to);
    }

    /// Copies what cannot be rewound: every ring, and this `bank` of every recurrent state.
    pub fn save(&self, cache: &Cache, bank: usize) -> Result<Snapshot> {
        self.caches.save(cache, bank)
    }

    /// Puts back what [`Self::save`] copied. `bank` need not be the one that it came from.
    pub fn restore(&self, cache: &mut Cache, bank: usize, snapshot: &Snapshot) {
        self.caches.restore(cache, bank, snapshot);
    }

    /// Looks up the tables' rows again, as the input stage does, for a step that another has interrupted.
    pub fn look_up_tables(&mut self, tokens: &[u32]) -> Result<()> {
        let Shared { file: Some(file), tables, scratch, .. } = &mut self.shared else { return Ok(()) };
        tables.look_up(file, tokens, scratch[TABLES].as_mut_slice())
    }

    /// The last step's `[tokens, columns]` of each of the program's tables, which its input stage looked up.
    pub fn tables(&self, tokens: usize) -> Vec<&[f32]> {
        let Shared { tables, scratch, .. } = &self.shared;
        (0..tables.tables.len()).map(|table| &scratch[TABLES].as_slice()[tables.place(table, tokens)]).collect()
    }

    /// Runs `stages`, which it holds and which are not the output stage, on `residual`: `[tokens, width]`.
    pub fn run(
        &mut self,
        stages: Range<usize>,
        tokens: &[u32],
        sequences: &mut [Sequence<'_, Cache>],
        residual: &mut [f32],
    ) -> Result<()> {
        if tokens.is_empty() {
            return Ok(());
        }
        within(self.threads.as_ref(), || {
            stages.map(|index| &self.stages[&index]).try_for_each(|stage| {
                stage.receive(&mut self.shared, residual);
                stage.run(&mut self.shared, tokens, sequences, residual)
            })
        })
    }

    /// Runs the output stage, which it holds, on up to `MAX_LOGIT_ROWS` rows. `logits` is `[rows, vocabulary]`.
    pub fn logits(&mut self, residual: &[f32], logits: &mut [f32]) -> Result<()> {
        let output = self.stages.values().next_back().filter(|last| last.stage.role == Role::Output);
        let output = output.expect("the output stage was loaded");
        within(self.threads.as_ref(), || {
            output.receive(&mut self.shared, residual);
            output.run(&mut self.shared, &[], &mut [], logits)
        })
    }
}

fn start_threads(thread_count: Option<usize>) -> Result<Threads> {
    // A core's second thread shares its vector units and its path to memory, so it adds only waiting.
    let threads = thread_count.unwrap_or_else(physical_cores);
    if threads == 0 {
        return Err(Error::InvalidOption("the CPU needs at least one thread".into()));
    }
    Threads::start("cpu", threads)
}

fn within<T: Send>(threads: Option<&Threads>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    match threads {
        Some(threads) => threads.run(work),
        None => work(),
    }
}
