//! A random model on one device, loaded only to have its kernels checked.

use std::sync::Arc;

use onecopy_loader::gguf::Gguf;

use super::{Group, KernelCheck};
use crate::device::Gpu;
use crate::gpu::device::context::Context;
use crate::gpu::execute::executor::Executor;
use crate::gpu::lower::profile::Profile;
use crate::gpu::lower::styles::Styles;
use crate::program::{Capacity, WeightReader};
use crate::synthetic::Shape;
use crate::{Result, families};

pub struct Workbench {
    pub(in crate::gpu) executor: Executor,
    pub(in crate::gpu) file: Arc<Gguf>,
}

impl Workbench {
    pub fn new(gpu: &Gpu, profile: Profile, shape: &Shape, capacity: Capacity) -> Result<Self> {
        Self::on(Context::open(gpu, profile)?, shape.build()?, capacity)
    }

    pub(in crate::gpu) fn on(context: Context, file: Gguf, capacity: Capacity) -> Result<Self> {
        let file = Arc::new(file);
        let program = families::build(file.header())?;
        let stages: Vec<_> = (0..program.stages.len()).collect();
        let mut executor = Executor::allocate(Arc::new(context), &program, &stages, capacity)?;
        executor.fill(&WeightReader { file: &file, release: false, progress: &|_| true })?;
        Ok(Self { executor, file })
    }

    /// Checks the kernels that the rule chooses, or `every` variant that the device supports.
    pub fn check(&mut self, every: bool) -> Result<Vec<KernelCheck>> {
        let mut subjects = self.executor.subjects(Group::Fixed, self.executor.styles);
        for (group, all) in Group::VARIED.into_iter().zip(Styles::supported(&self.executor.context.profile)) {
            let chosen = all.into_iter().take(if every { usize::MAX } else { 1 });
            subjects.extend(chosen.flat_map(|styles| self.executor.subjects(group, styles)));
        }
        let checks = self.executor.check(&subjects, &self.file)?;
        Ok([vec![self.executor.check_halves()?], checks].concat())
    }
}
