//! Checking a device's arithmetic with no model at hand.

use onecopy_loader::quant::Format;

use crate::device::Gpu;
use crate::gpu::{self, KernelCheck, Profile};
use crate::program::{CacheType, Capacity};
use crate::{Result, Shape};

/// How much [`check_kernels`] covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coverage {
    /// The kernels that the device would use for a Q4_K_M model.
    Usual,
    /// Every format in every variant that the device supports, and both cache types.
    Everything,
}

impl Shape {
    /// Small, and not a whole number of any kernel's tiles.
    pub(crate) fn awkward(format: Format, richer_format: Format) -> Self {
        let long_blocks = format.block_weights().max(richer_format.block_weights()) > 32;
        let (width, hidden, heads, head_size) = if long_blocks { (256, 768, 4, 64) } else { (160, 352, 3, 96) };
        let (kv_heads, rope_dimensions) = (1, head_size);
        Self {
            layers: 1,
            width,
            hidden,
            heads,
            kv_heads,
            head_size,
            rope_dimensions,
            vocabulary: 333,
            format,
            richer_format,
            ..Self::LLAMA_1B
        }
    }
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
    Ok(checks)
}
