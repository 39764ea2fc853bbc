//! Runs any of a program's stages on the CPU.
//!
//! A token's result is the same, bit for bit, whatever the batch and the number of threads.

mod attention;
mod by_head;
mod delta;
mod elementwise;
#[cfg(test)]
mod exact;
mod experts;
#[cfg(test)]
mod fixture;
mod footprint;
mod lend;
mod linear;
mod matmul;
mod pools;
mod readout;
mod simd;
mod stage;
mod strips;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use rayon::prelude::*;

pub use self::elementwise::LoadedNorm;
pub use self::footprint::stage_bytes;
use self::footprint::{TABLES, page_bytes};
pub use self::matmul::Tiles;
use self::pools::StagePools;
pub use self::readout::LoadedReadout;
use self::simd::Backend;
pub use self::simd::LANES;
use self::stage::{LoadedStage, Shared};
pub use self::tables::Tables;
use crate::platform::{Buffer, Threads, physical_cores};
use crate::program::{Batch, Capacity, Outcome, Output, Program, Role, WeightReader};
use crate::sample::require_finite;
use crate::{Error, Result};

/// The weights of some stages, and the threads and scratch memory that run them.
pub struct Executor {
    stages: BTreeMap<usize, LoadedStage>,
    pub pools: StagePools,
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
    /// Loads these of the program's `stages`, with the least pools. The default is a thread for each physical core.
    pub fn load(
        program: &Program,
        stages: &[usize],
        capacity: Capacity,
        thread_count: Option<usize>,
        reader: &WeightReader<'_>,
    ) -> Result<Self> {
        let computes = stages.iter().any(|&stage| program.stage(stage).role != Role::Input);
        let threads = computes.then(|| start_threads(thread_count)).transpose()?;
        let (mut scratch_bytes, mut pools) = (Vec::new(), StagePools::default());
        for &stage in stages {
            let bytes = stage_bytes(program, stage, capacity);
            scratch_bytes.resize(scratch_bytes.len().max(bytes.scratch.len()), 0);
            scratch_bytes.iter_mut().zip(&bytes.scratch).for_each(|(largest, &bytes)| *largest = bytes.max(*largest));
            for (op, keeping) in program.stage(stage).ops.iter().filter_map(|op| Some((op, op.keeping(capacity)?))) {
                pools.add(stage, keeping, page_bytes(op, capacity), keeping.least_pages(capacity))?;
            }
        }
        scratch_bytes.get_mut(TABLES).into_iter().for_each(|bytes| *bytes = 0);
        let shared = Shared {
            backend: Backend::fastest(),
            file: stages.iter().any(|&stage| program.stage(stage).role == Role::Input).then(|| reader.file.clone()),
            tables: Tables(program.tables.clone()),
            scratch: scratch_bytes.into_iter().map(Buffer::new).collect::<Result<_>>()?,
        };
        let load = |mut loaded: BTreeMap<usize, LoadedStage>, &index: &usize| {
            let lender = program.lender(index).map(|lender| &loaded[&lender]);
            loaded.insert(index, LoadedStage::load(index, program.stage(index), lender, capacity, reader)?);
            Ok(loaded)
        };
        let stages = within(threads.as_ref(), || stages.iter().try_fold(BTreeMap::new(), load))?;
        Ok(Self { stages, pools, shared, threads })
    }

    /// How it runs its stages, or `None` if it holds only the input stage.
    pub fn kernels(&self) -> Option<CpuKernels> {
        Some(CpuKernels { instructions: self.shared.backend.name(), threads: self.threads.as_ref()?.count() })
    }

    pub fn stage(&self, index: usize) -> &LoadedStage {
        &self.stages[&index]
    }

    /// Runs `work`, whose parallel iterators use its threads.
    pub fn on_threads(&self, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        within(self.threads.as_ref(), work)
    }

    /// Lends one of a stage's pages to `write`, on its threads.
    pub fn write_page(&mut self, stage: usize, page: u32, write: impl FnOnce(&mut [u8]) + Send) -> Result<()> {
        within(self.threads.as_ref(), || {
            write(self.pools.page_mut(stage, page));
            Ok(())
        })
    }

    /// Runs `stages`, which it holds and which are not the output stage, on `residual`: `[tokens, width]`. The input stage
    /// fills `table_rows`, and later ones read them.
    pub fn run(
        &mut self,
        stages: Range<usize>,
        batch: &Batch,
        table_rows: &mut [f32],
        residual: &mut [f32],
    ) -> Result<()> {
        within(self.threads.as_ref(), || {
            stages.map(|index| &self.stages[&index]).try_for_each(|stage| {
                stage.receive(&mut self.shared, residual);
                stage.run(&mut self.shared, batch, &mut self.pools, table_rows, residual)
            })
        })
    }

    /// Runs a stage that may change the width of `residual`, as a head's and a tower's do.
    pub fn run_resizing(&mut self, stage: usize, batch: &Batch, residual: &mut Vec<f32>) -> Result<()> {
        let stage = &self.stages[&stage];
        within(self.threads.as_ref(), || {
            stage.receive(&mut self.shared, residual);
            residual.resize(batch.rows() * stage.stage.stream_width(), 0.0);
            stage.run(&mut self.shared, batch, &mut self.pools, &mut [], residual)
        })
    }

    /// Runs an output `stage`, which it holds, for up to `MAX_LOGIT_ROWS` of a batch's `outputs`, and samples those that
    /// have a draw. Logits that are not finite fail only their own row.
    pub fn outcomes(
        &mut self,
        stage: usize,
        batch: &Batch,
        residual: &[f32],
        outputs: &[Output<'_>],
    ) -> Result<Vec<Result<Outcome>>> {
        let last = &self.stages[&stage];
        let (width, vocabulary) = (residual.len() / batch.rows(), last.stage.widths[last.stage.result().0]);
        let rows = outputs.iter().flat_map(|output| &residual[output.row * width..][..width]);
        let (rows, mut logits) = (Vec::from_iter(rows.copied()), vec![0.0; outputs.len() * vocabulary]);
        within(self.threads.as_ref(), || {
            last.receive(&mut self.shared, &rows);
            last.run(&mut self.shared, batch, &mut self.pools, &mut [], &mut logits)?;
            let outcome = |(logits, output): (&mut [f32], &Output<'_>)| {
                require_finite(logits)?;
                Ok(match output.draw {
                    Some(draw) => {
                        let token = draw.sample(logits);
                        draw.scoring.map_or(Outcome::Token(token), |scoring| Outcome::Scored(scoring.of(logits, token)))
                    }
                    None => Outcome::Logits(logits.to_vec()),
                })
            };
            Ok(logits.par_chunks_mut(vocabulary).zip(outputs).map(outcome).collect())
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
