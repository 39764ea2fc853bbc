//! Gives the planner what it needs: a header's program, and this machine's memory as of now.

use onecopy_loader::gguf::Header;

use super::footprint::footprint;
use crate::device::{HostMemory, host_memory};
use crate::gpu::{self, Profile};
use crate::plan::{Demands, Machine, Plan};
use crate::program::Program;
use crate::{Options, Result, families};

/// Succeeds if the header's family, tensor types and shapes can be run, on a machine with the memory.
pub fn supports(header: &Header) -> Result<()> {
    families::build(header).map(drop)
}

/// Where a model would run, from its header alone. No device is opened and nothing is allocated.
pub fn plan(header: &Header, options: &Options) -> Result<Plan> {
    Planner::new(header, options)?.plan()
}

/// As [`plan`], if the models that have the plans `loaded` were dropped first, each with `sessions` sessions.
pub fn plan_without(header: &Header, options: &Options, loaded: &[Plan], sessions: usize) -> Result<Plan> {
    Planner::without(header, options, loaded, sessions)?.plan()
}

pub struct Planner<'a> {
    pub program: Program,
    pub options: &'a Options,
    pub host: HostMemory,
    /// The bytes that a budget must leave for uploads and readback.
    pub transfer_bytes: u64,
    pub machine: Machine,
    pub profiles: Vec<Profile>,
}

impl<'a> Planner<'a> {
    pub fn new(header: &Header, options: &'a Options) -> Result<Self> {
        Self::without(header, options, &[], 0)
    }

    fn without(header: &Header, options: &'a Options, loaded: &[Plan], sessions: usize) -> Result<Self> {
        options.validate()?;
        let (program, host) = (families::build(header)?, host_memory()?);
        let mut machine = Machine::new(host, options.gpus.iter().map(|gpu| &gpu.info), options.headroom);
        loaded.iter().for_each(|plan| machine.take_back(plan, sessions as u64));
        let transfer_bytes = gpu::transfer_bytes(&program, options.batch.min(options.context.unwrap_or(usize::MAX)));
        for (memory, gpu) in machine.gpus.iter_mut().zip(&options.gpus) {
            memory.limit(gpu.budget.unwrap_or(u64::MAX).saturating_sub(transfer_bytes));
        }
        let profiles = options.gpus.iter().map(Profile::of).collect();
        Ok(Self { program, options, host, transfer_bytes, machine, profiles })
    }

    pub fn plan(&self) -> Result<Plan> {
        let Options { context, batch, cache_type, gpu_layers, cpu_expert_layers, spill, .. } = *self.options;
        let demands = Demands {
            context,
            model_context: self.program.context,
            batch,
            cache_type,
            gpu_layers,
            cpu_expert_layers,
            spill,
        };
        let sizer = |capacity| footprint(&self.program, capacity, &self.profiles, self.options.stream_tokens);
        crate::plan::plan(&sizer, &self.machine, &demands)
    }
}
