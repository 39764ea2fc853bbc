//! Compute passes that the device times with its own clock.

use super::command::Command;
use super::transfer::TransferBuffers;
use crate::Result;
use crate::gpu::device::context::Context;

/// The queries and buffers that time the passes of one submission at a time.
pub struct Timestamps {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    transfers: TransferBuffers,
    /// The number of passes in the submission that is to be read.
    passes: u32,
}

impl Timestamps {
    pub fn exist_on(context: &Context) -> bool {
        context.device.features().contains(wgpu::Features::TIMESTAMP_QUERY)
    }

    pub fn new(context: &Context, most_passes: u32) -> Result<Self> {
        let count = 2 * most_passes;
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
        let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
        Ok(Self {
            queries: context.checked(0, || Ok(context.device.create_query_set(&descriptor)))?,
            resolved: context.small_buffer("timestamps", 8 * u64::from(count), usage)?,
            transfers: TransferBuffers::new(context)?,
            passes: 0,
        })
    }

    /// Records each of `passes`, of which there is at least one, between two timestamps.
    pub fn record<'a>(
        &mut self,
        context: &Context,
        encoder: &mut wgpu::CommandEncoder,
        passes: impl IntoIterator<Item = &'a [Command]>,
    ) -> Result<()> {
        for (index, commands) in (0..).zip(passes) {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &self.queries,
                beginning_of_pass_write_index: Some(2 * index),
                end_of_pass_write_index: Some(2 * index + 1),
            });
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
            commands.iter().for_each(|command| command.record(&mut pass));
            self.passes = index + 1;
        }
        encoder.resolve_query_set(&self.queries, 0..2 * self.passes, &self.resolved, 0);
        self.transfers.fetch(context, &[(&self.resolved, 0..16 * u64::from(self.passes))])?(encoder);
        Ok(())
    }

    /// The seconds that each pass took, once the submission is done.
    pub fn read(&mut self, context: &Context) -> Result<Vec<f64>> {
        let mut stamps = vec![[0_u64; 2]; std::mem::take(&mut self.passes) as usize];
        context.checked(0, || self.transfers.receive(context, bytemuck::cast_slice_mut(&mut stamps)))?;
        let tick = f64::from(context.queue.get_timestamp_period()) * 1e-9;
        Ok(stamps.into_iter().map(|[start, end]| end.saturating_sub(start) as f64 * tick).collect())
    }
}
