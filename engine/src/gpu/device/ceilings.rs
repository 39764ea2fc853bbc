//! The most that a device can read and compute, which is what a model's speed is measured against.

use onecopy_shaders::{Kernel, Probe, ProbeTask};
use serde::Serialize;

use super::context::Context;
use super::pipelines::Pipelines;
use crate::Result;
use crate::device::Gpu;
use crate::gpu::lower::profile::Profile;
use crate::platform::Instant;

/// The most memory to read, which is many times the largest cache in any GPU.
const MOST_BYTES: u64 = 1 << 30;
/// Each timing is this long, so that submitting costs under 1%.
const TIMING_SECONDS: f64 = 0.05;
const TIMINGS: usize = 5;

/// What a device can do at best.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Ceilings {
    /// How fast it reads the memory that weights would be in.
    pub read_bytes_per_second: f64,
    /// Its `f32` operations a second, with a multiply-add counted as two. Int8 and cooperative matrices can be faster.
    pub flops: f64,
}

/// Measures `gpu`, in about a second. It takes up to 1 GiB meanwhile.
pub fn ceilings(gpu: &Gpu) -> Result<Ceilings> {
    let context = Context::open(gpu, Profile::of(gpu))?;
    let free = gpu.info.usable_heaps().into_iter().map(|heap| gpu.info.heaps[heap].free).max().unwrap_or(0);
    let total = MOST_BYTES.min(free / 2).min(crate::device::host_memory()?.available / 2).max(Probe::GROUP_BYTES);
    let size = total.min(context.profile.max_binding).min(128 << 20) / Probe::GROUP_BYTES * Probe::GROUP_BYTES;
    let buffers = (0..total / size).map(|_| context.allocate("probe", size)).collect::<Result<Vec<_>>>()?;
    let sink = context.small_buffer("sink", 16, wgpu::BufferUsages::STORAGE)?;

    let tile_rows = context.profile.tile_rows as u32;
    let [fill, read, multiply] =
        [ProbeTask::Fill, ProbeTask::Read, ProbeTask::Multiply].map(|task| Kernel::Probe(Probe { task, tile_rows }));
    let mut pipelines = Pipelines::default();
    pipelines.compile(&context, [&fill, &read, &multiply].into_iter())?;
    let mut bind = |buffer: &wgpu::Buffer| {
        pipelines.bind(&context, read.bind_groups()[0], vec![buffer.as_entire_binding(), sink.as_entire_binding()])
    };
    let groups: Vec<_> = context.checked(0, || Ok(buffers.iter().map(|buffer| bind(buffer.buffer())).collect()))?;

    // Each dispatch takes the next buffer, so that none is still in a cache when its turn comes again.
    let mut turns = groups.iter().cycle();
    let mut time = |kernel: &Kernel, workgroups: u64, dispatches: u64| {
        context.checked(0, || {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(pipelines.get(kernel));
            for group in turns.by_ref().take(dispatches as usize) {
                pass.set_bind_group(0, group, &[]);
                pass.dispatch_workgroups(workgroups as u32, 1, 1);
            }
            drop(pass);
            let (commands, started) = (encoder.finish(), Instant::now());
            context.wait(&context.submit([commands])?)?;
            Ok(started.elapsed().as_secs_f64())
        })
    };
    let workgroups = size / Probe::GROUP_BYTES;
    for _ in &groups {
        time(&fill, workgroups, 1)?;
    }
    let reads = best_rate(1024, |dispatches| time(&read, workgroups, dispatches))?;
    // The multiplies take 16 dispatches, since one grid has at most 65,535 workgroups.
    let multiplies = best_rate(32_768, |workgroups| time(&multiply, workgroups, 16))?;
    Ok(Ceilings { read_bytes_per_second: reads * size as f64, flops: multiplies * 16.0 * Probe::GROUP_FLOPS as f64 })
}

/// Measures units of work a second. `time` does some number of them, which is doubled, up to `most`, until it takes a
/// while.
fn best_rate(most: u64, mut time: impl FnMut(u64) -> Result<f64>) -> Result<f64> {
    // The first run may include compiling.
    time(1)?;
    let mut units = 1;
    while units < most && time(units)? < TIMING_SECONDS {
        units *= 2;
    }
    (0..TIMINGS).try_fold(0.0, |best: f64, _| Ok(best.max(units as f64 / time(units)?)))
}
