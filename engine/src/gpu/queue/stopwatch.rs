//! The time that each kernel takes, from the device's own timestamps.

use std::collections::BTreeMap;

use serde::Serialize;

use super::command::Command;
use super::timestamps::Timestamps;
use crate::gpu::device::context::Context;
use crate::{Error, Result};

/// All the dispatches of one kernel variant.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel's name, formats and shape.
    pub kernel: String,
    /// How many times it was dispatched.
    pub dispatches: u64,
    /// The time that all those dispatches took.
    pub seconds: f64,
    /// The bytes of weights or cache that they read, counting a byte once in each dispatch.
    pub bytes: u64,
    /// Their arithmetic, with a multiply-add counted as two. It is 0 for all but projections and attention.
    pub flops: u64,
}

/// Times each kernel. It gives each dispatch a pass of its own and waits for every submission, so it slows a step down.
pub struct Stopwatch {
    timestamps: Timestamps,
    totals: BTreeMap<String, KernelTime>,
}

impl Stopwatch {
    /// The most commands in one submission.
    pub const MOST_COMMANDS: usize = 1024;

    pub fn new(context: &Context) -> Result<Self> {
        if !Timestamps::exist_on(context) {
            return Err(Error::Unsupported(format!("profiling on {}: it has no timestamps", context.info.name)));
        }
        Ok(Self { timestamps: Timestamps::new(context, Self::MOST_COMMANDS as u32)?, totals: BTreeMap::new() })
    }

    pub fn record(
        &mut self,
        context: &Context,
        encoder: &mut wgpu::CommandEncoder,
        commands: &[Command],
    ) -> Result<()> {
        self.timestamps.record(context, encoder, commands.chunks(1))
    }

    /// Adds up the times of `commands`, once the submission that recorded them is done.
    pub fn collect(&mut self, context: &Context, commands: &[Command]) -> Result<()> {
        for (command, seconds) in commands.iter().zip(self.timestamps.read(context)?) {
            let kernel = command.dispatch.launch.kernel.to_string();
            let total = self.totals.entry(kernel.clone()).or_insert(KernelTime {
                kernel,
                dispatches: 0,
                seconds: 0.0,
                bytes: 0,
                flops: 0,
            });
            total.dispatches += 1;
            total.seconds += seconds;
            total.bytes += command.workload.bytes;
            total.flops += command.workload.flops;
        }
        Ok(())
    }

    pub fn into_totals(self) -> impl Iterator<Item = KernelTime> {
        self.totals.into_values()
    }
}
