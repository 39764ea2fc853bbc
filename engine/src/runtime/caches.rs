//! One session's KV cache and recurrent state on every executor, and copies of it.

use std::sync::Arc;
use std::task::{Poll, ready};

use super::runner::Runner;
use crate::{Result, cpu, gpu};

pub struct Caches {
    /// A cache for each of the plan's GPUs, or `None` for one that has no stage.
    pub gpus: Vec<Option<gpu::Cache>>,
    pub cpu: cpu::Cache,
}

impl Caches {
    /// Makes the next steps take RoPE's factors for a long text, or those for a short one.
    pub fn set_long(&mut self, is_long: bool) {
        self.cpu.is_long = is_long;
        self.gpus.iter_mut().flatten().for_each(|cache| cache.is_long = is_long);
    }
}

/// A copy of what cannot be rewound in [`Caches`].
pub struct Snapshots {
    gpus: Vec<gpu::Snapshot>,
    cpu: cpu::Snapshot,
}

/// The part of a [`Snapshots`] that has been saved, by GPU.
#[derive(Default)]
pub struct Saving(Vec<(gpu::SnapshotCopy, gpu::Snapshot)>);

/// A [`Snapshots`] that is being put back.
pub struct Restoring {
    from: Arc<Snapshots>,
    copies: Vec<gpu::SnapshotCopy>,
}

impl Restoring {
    pub fn new(from: Arc<Snapshots>) -> Self {
        Self { copies: from.gpus.iter().map(|_| gpu::SnapshotCopy::default()).collect(), from }
    }
}

impl Runner {
    pub fn new_caches(&mut self) -> Result<Caches> {
        let gpus = self.gpus.iter_mut().map(|gpu| gpu.as_mut().map(gpu::Executor::new_cache).transpose());
        Ok(Caches { gpus: gpus.collect::<Result<_>>()?, cpu: self.cpu.new_cache()? })
    }

    /// Copies a cache that has `len` tokens. Unlike the runner's other work, this waits for the GPUs.
    pub fn copy(&mut self, from: &Caches, len: usize, to: &mut Caches) -> Result<()> {
        self.cpu.copy_cache(&from.cpu, len, &mut to.cpu);
        let pairs = from.gpus.iter().flatten().zip(to.gpus.iter_mut().flatten());
        self.gpus().zip(pairs).try_for_each(|(gpu, (from, to))| gpu.copy_cache(from, to))
    }

    pub fn save(&mut self, caches: &Caches, bank: usize, saving: &mut Saving) -> Poll<Result<Snapshots>> {
        saving.0.resize_with(self.gpus().count(), Default::default);
        for ((gpu, cache), (copy, into)) in self.gpus().zip(caches.gpus.iter().flatten()).zip(&mut saving.0) {
            ready!(gpu.save(cache, bank, copy, into))?;
        }
        let gpus = saving.0.drain(..).map(|(_, snapshot)| snapshot).collect();
        Poll::Ready(Ok(Snapshots { gpus, cpu: self.cpu.save(&caches.cpu, bank)? }))
    }

    pub fn restore(&mut self, caches: &mut Caches, bank: usize, restoring: &mut Restoring) -> Poll<Result<()>> {
        let each = restoring.copies.iter_mut().zip(&restoring.from.gpus);
        for ((gpu, cache), (copy, from)) in self.gpus().zip(caches.gpus.iter().flatten()).zip(each) {
            ready!(gpu.restore(cache, bank, copy, from))?;
        }
        self.cpu.restore(&mut caches.cpu, bank, &restoring.from.cpu);
        Poll::Ready(Ok(()))
    }
}
