//! Measuring and checking a device, as the `bench` and `doctor` commands do. Each function returns a plain report.
//!
//! ```no_run
//! use onecopy::diagnostics::{Coverage, ceilings, check_kernels};
//!
//! for gpu in onecopy::device::gpus() {
//!     let is_sound = check_kernels(&gpu, Coverage::Usual)?.iter().all(|check| check.passed());
//!     println!("{}: sound: {is_sound}, {:.0} GB/s", gpu.info().name, ceilings(&gpu)?.read_bytes_per_second / 1e9);
//! }
//! # Ok::<(), onecopy::Error>(())
//! ```

use onecopy_loader::quant::Format;

use crate::Result;
pub use crate::cpu::CpuKernels;
use crate::device::Gpu;
use crate::gpu::{self, Profile};
pub use crate::gpu::{AttentionStyle, Ceilings, KernelCheck, KernelChoice, KernelTime, MatVecStyle, ceilings};
use crate::program::{CacheType, Capacity};
use crate::synthetic::RICHEST_KINDS;
pub use crate::synthetic::Shape;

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
    let profile = Profile::of(gpu);
    let capacity = |cache_type| Capacity::whole(320, 136, cache_type);
    let usual = Shape::awkward(Format::Q4_K, Format::Q6_K);
    let mut checks =
        gpu::Workbench::new(gpu, profile, &usual, capacity(CacheType::F16))?.check(coverage == Coverage::Everything)?;
    for &format in Format::ALL.iter().filter(|_| coverage == Coverage::Everything) {
        let shape = Shape { family: "qwen2", ..Shape::awkward(format, format) };
        checks.extend(gpu::Workbench::new(gpu, profile, &shape, capacity(CacheType::Q8_0))?.check(true)?);
    }
    for kind in
        RICHEST_KINDS.into_iter().chain(["bert", "gemma-embedding"]).filter(|_| coverage == Coverage::Everything)
    {
        checks.extend(gpu::Workbench::new(gpu, profile, &Shape::small(kind), capacity(CacheType::F16))?.check(false)?);
    }
    Ok(checks)
}
