//! How fast a plan should decode. A token reads its weights once, so that follows from each device's bandwidth.
//!
//! The bandwidth is that of real decode steps, on a few layers of random weights. So it counts the cost of unpacking them,
//! which is what holds back a CPU or a small GPU.

use std::ops::ControlFlow;
use std::time::Duration;

use serde::Serialize;

use super::Model;
use super::timer::{Phase, Test, Timer};
use crate::device::Gpu;
use crate::platform::Instant;
use crate::runtime::bandwidths::Bandwidth;
use crate::runtime::planner::Planner;
use crate::synthetic::Shape;
use crate::{Draft, Error, Header, Options, Plan, Result};

/// The first of these that fits is timed. Four layers of the 8B have 520 MB, which is several times the cache of any GPU.
const PROBES: [(Shape, u32); 3] = [(Shape::LLAMA_8B, 4), (Shape::LLAMA_8B, 1), (Shape::LLAMA_1B, 1)];
/// Runs double in length until one takes this long, or has the most tokens.
const LONG_ENOUGH: Duration = Duration::from_millis(150);
const MOST_TOKENS: usize = 128;

/// The speed of decode at the start of a text, with no speculation.
#[derive(Debug, Clone, Serialize)]
pub struct Estimate {
    /// The estimate itself.
    pub tokens_per_second: f64,
    /// What it follows from, for each device that computes.
    pub devices: Vec<DeviceEstimate>,
}

/// One device's part in an [`Estimate`].
#[derive(Debug, Clone, Serialize)]
pub struct DeviceEstimate {
    /// The GPU's name, or `CPU`.
    pub name: String,
    /// The bytes of weights that it reads for a token.
    pub token_bytes: u64,
    /// Its measured bandwidth.
    pub bytes_per_second: f64,
}

/// The plan that a load would make. Unlike [`plan`](crate::plan()), this measures a second GPU if that decides its use.
pub fn measured_plan(header: &Header, options: &Options) -> Result<Plan> {
    let planner = Planner::new(header, options)?;
    planner.measure_spare_gpus();
    planner.plan()
}

/// Measures each device of `plan` whose bandwidth is not yet known. `options` are those that gave the plan.
pub fn estimate(plan: &Plan, options: &Options) -> Result<Estimate> {
    let each = options.gpus.iter().map(Some).chain([None]).zip(&plan.token_bytes).filter(|(_, bytes)| **bytes > 0);
    let part = |(gpu, &token_bytes): (Option<&Gpu>, _)| {
        let name = gpu.map_or("CPU", |gpu| &gpu.info.name).to_owned();
        Ok(DeviceEstimate { name, token_bytes, bytes_per_second: bandwidth(gpu, options)? })
    };
    let devices = each.map(part).collect::<Result<Vec<_>>>()?;
    let seconds: f64 = devices.iter().map(|device| device.token_bytes as f64 / device.bytes_per_second).sum();
    Ok(Estimate { tokens_per_second: seconds.recip(), devices })
}

impl Planner<'_> {
    /// Measures each spare GPU that the plan would use, and the CPU. One that cannot be measured is used.
    pub(super) fn measure_spare_gpus(&self) {
        // Leaving one out may bring in the next.
        for (place, gpu) in self.options.gpus.iter().enumerate().filter(|(_, gpu)| gpu.is_spare && self.options.tune) {
            if self.plan().is_ok_and(|plan| plan.token_bytes[place] > 0) {
                let _ = bandwidth(Some(gpu), self.options).and_then(|_| bandwidth(None, self.options));
            }
        }
    }
}

/// The bytes a second that a GPU, or with none the CPU, reads in decode.
fn bandwidth(gpu: Option<&Gpu>, options: &Options) -> Result<f64> {
    let remembered = Bandwidth::of(gpu, options);
    if let Some(known) = remembered.get() {
        return Ok(known);
    }
    let options = Options {
        gpus: Vec::from_iter(gpu.cloned()),
        spill: gpu.is_none(),
        context: Some(MOST_TOKENS),
        batch: 1,
        draft: Draft::Off,
        tune: false,
        threads: options.threads,
        ..Options::default()
    };
    let load = |(shape, layers): (Shape, u32)| {
        Model::load(Shape { layers, vocabulary: 1024, ..shape }.build()?, &options, |_| ControlFlow::Continue(()))
    };
    let found = PROBES.into_iter().map(load).find(|loaded| !matches!(loaded, Err(Error::DoesNotFit(_))));
    let model =
        found.unwrap_or_else(|| Err(Error::DoesNotFit("a device has too little free memory to be timed".into())))?;
    let (mut timer, mut best) = (Timer::new(&model), 0_f64);
    let decode = |tokens| Test { phase: Phase::Decode { tokens, sequences: 1 }, depth: 0 };
    timer.run(decode(1))?;
    for tokens in (1..=MOST_TOKENS.ilog2()).map(|doublings| 1 << doublings) {
        let started = Instant::now();
        best = best.max(timer.run(decode(tokens))? * model.bytes_per_token() as f64);
        if started.elapsed() > LONG_ENOUGH {
            break;
        }
    }
    remembered.set(best);
    Ok(best)
}
