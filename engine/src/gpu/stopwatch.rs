//! The time that each kernel takes, from the device's own timestamps.

use std::collections::BTreeMap;

use serde::Serialize;

use super::cache::small_buffer;
use super::context::Context;
use super::frame::Frame;
use super::recorder::Command;
use crate::{Error, Result};

/// All the dispatches of one kernel variant.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelTime {
    /// Its name, formats and shape.
    pub kernel: String,
    /// How many there were.
    pub dispatches: u64,
    /// Their total.
    pub seconds: f64,
    /// The weights or cache that they read, each once.
    pub bytes: u64,
}

/// Timing gives each dispatch a pass of its own and waits for every submission, so it slows a step down.
pub struct Stopwatch {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    frame: Frame,
    totals: BTreeMap<String, KernelTime>,
}

impl Stopwatch {
    /// In one submission.
    pub const MOST_COMMANDS: usize = 1024;

    pub fn new(context: &Context) -> Result<Self> {
        if !context.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Unsupported(format!("profiling on {}: it has no timestamps", context.info.name)));
        }
        let count = 2 * Self::MOST_COMMANDS as u32;
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
        let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
        Ok(Self {
            queries: context.checked(0, || Ok(context.device.create_query_set(&descriptor)))?,
            resolved: small_buffer(context, "timestamps", 8 * u64::from(count), usage)?,
            frame: Frame::new(context)?,
            totals: BTreeMap::new(),
        })
    }

    pub fn record(
        &mut self,
        context: &Context,
        encoder: &mut wgpu::CommandEncoder,
        commands: &[Command<'_>],
    ) -> Result<()> {
        if commands.is_empty() {
            return Ok(());
        }
        for (index, command) in (0..).zip(commands) {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &self.queries,
                beginning_of_pass_write_index: Some(2 * index),
                end_of_pass_write_index: Some(2 * index + 1),
            });
            command.record(
                &mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes }),
            );
        }
        encoder.resolve_query_set(&self.queries, 0..2 * commands.len() as u32, &self.resolved, 0);
        self.frame.fetch(context, encoder, &self.resolved, 0..16 * commands.len() as u64)
    }

    /// Adds up the times of `commands`, once the submission that recorded them is done.
    pub fn collect(&mut self, context: &Context, commands: &[Command<'_>]) -> Result<()> {
        let mut stamps = vec![[0_u64; 2]; commands.len()];
        self.frame.receive(context, bytemuck::cast_slice_mut(&mut stamps))?;
        let tick = f64::from(context.queue.get_timestamp_period()) * 1e-9;
        for (command, [start, end]) in commands.iter().zip(stamps) {
            let kernel = command.dispatch.launch.kernel.to_string();
            let total = self.totals.entry(kernel.clone()).or_insert(KernelTime {
                kernel,
                dispatches: 0,
                seconds: 0.0,
                bytes: 0,
            });
            total.dispatches += 1;
            total.seconds += end.saturating_sub(start) as f64 * tick;
            total.bytes += command.work.bytes;
        }
        Ok(())
    }

    pub fn into_totals(self) -> impl Iterator<Item = KernelTime> {
        self.totals.into_values()
    }
}
