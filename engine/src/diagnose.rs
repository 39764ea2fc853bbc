//! Checking a device's arithmetic with no model at hand.

use onecopy_loader::quant::Format;

use crate::device::Gpu;
use crate::gpu::{self, KernelCheck, Profile};
use crate::program::{CacheType, Capacity};
use crate::{Result, Shape};

/// Between them, these have every op.
const RICHEST_KINDS: [&str; 4] = ["gemma4-e", "gemma4-moe", "qwen35moe", "gpt-oss"];

/// How much [`check_kernels`] covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coverage {
    /// The kernels that the device would use for a Q4_K_M model.
    Usual,
    /// Every format in every variant that the device supports, both cache types, and what each family adds.
    Everything,
}

/// Runs the kernels on `gpu` with random weights, and compares each with `f64` arithmetic on the CPU.
pub fn check_kernels(gpu: &Gpu, coverage: Coverage) -> Result<Vec<KernelCheck>> {
    let profile = Profile::new(&gpu.info, &gpu.adapter);
    let capacity = |cache_type| Capacity { context: 320, batch: 80, cache_type };
    let usual = Shape::awkward(Format::Q4_K, Format::Q6_K);
    let mut checks =
        gpu::Workbench::new(gpu, profile, &usual, capacity(CacheType::F16))?.check(coverage == Coverage::Everything)?;
    for &format in Format::ALL.iter().filter(|_| coverage == Coverage::Everything) {
        let shape = Shape { family: "qwen2", ..Shape::awkward(format, format) };
        checks.extend(gpu::Workbench::new(gpu, profile, &shape, capacity(CacheType::Q8_0))?.check(true)?);
    }
    for kind in RICHEST_KINDS.into_iter().filter(|_| coverage == Coverage::Everything) {
        checks.extend(gpu::Workbench::new(gpu, profile, &Shape::small(kind), capacity(CacheType::F16))?.check(false)?);
    }
    Ok(checks)
}
