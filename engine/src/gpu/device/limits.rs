//! Reads a device's limits and features into a [`Profile`].

use onecopy_shaders::Matrices;

use crate::device::{COOPERATIVE_FEATURES, DeviceKind, Float, Gpu, MatrixShape, has_unified_memory};
use crate::gpu::lower::profile::{MAX_BUFFER, Profile};

/// The most weights in one dispatch on an app's device: about a millisecond of an integrated GPU's bandwidth.
const FRAME_PIECE_BYTES: u64 = 64 << 20;
/// The compute units to assume where the driver does not say. It is enough for the largest cards.
const MANY_COMPUTE_UNITS: u32 = 96;
/// The workgroup memory that the cooperative kernels need.
const COOPERATIVE_SHARED_BYTES: u32 = 32 << 10;

impl Profile {
    pub fn of(gpu: &Gpu) -> Self {
        let (info, (features, limits)) = (
            &gpu.info,
            match &gpu.adopted {
                Some((device, _)) => (device.features(), device.limits()),
                None => (gpu.adapter.features(), gpu.adapter.limits()),
            },
        );
        let max_buffer = limits.max_buffer_size.min(MAX_BUFFER);
        let cooperative = matrices(gpu, features, &limits);
        let sums_halves = |Matrices { height, side, .. }| {
            let wanted = MatrixShape { m: height, n: side, k: side, input: Float::F16, accumulator: Float::F16 };
            info.features.matrices.contains(&wanted)
        };
        Self {
            max_binding: limits.max_storage_buffer_binding_size.min(max_buffer),
            max_buffer,
            piece_bytes: match gpu.adopted {
                None => MAX_BUFFER,
                Some(_) if info.kind == DeviceKind::Software => FRAME_PIECE_BYTES / 8,
                Some(_) => FRAME_PIECE_BYTES,
            },
            shared_bytes: limits.max_compute_workgroup_storage_size,
            compute_units: info.compute_units.filter(|&units| units > 0).unwrap_or(MANY_COMPUTE_UNITS),
            tile_rows: info.features.subgroups.map_or(32, |sizes| sizes.max.next_power_of_two().clamp(8, 32) as usize),
            software: info.kind == DeviceKind::Software,
            fast_dot4: info.features.int8_dot,
            has_few_registers: info.features.subgroups.is_some_and(|sizes| sizes.min < 32),
            cooperative,
            // AMD's and Intel's matrices are no faster with them.
            half_sums: cooperative.is_some_and(sums_halves) && !matches!(info.vendor_id, 0x1002 | 0x8086),
            coherent: features.contains(wgpu::Features::MEMORY_DECORATION_COHERENT),
            maps_weights: has_unified_memory(&gpu.adapter)
                && features.contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS),
            guarded: false,
        }
    }
}

/// The largest matrices that the kernels have a use for: squares, or Intel's 8 × 16 × 16. An Arc A770 has only
/// 8 × 8 × 16, and is left to its dot products.
fn matrices(Gpu { info, adopted, .. }: &Gpu, features: wgpu::Features, limits: &wgpu::Limits) -> Option<Matrices> {
    let sizes = info.features.subgroups?;
    if limits.max_compute_workgroup_storage_size < COOPERATIVE_SHARED_BYTES || !features.contains(COOPERATIVE_FEATURES)
    {
        return None;
    }
    // Only NVIDIA's matrix units have this shape.
    let stages_words = info.features.matrices.iter().any(|shape| (shape.m, shape.n, shape.k) == (16, 8, 16));
    let usable = info.features.matrices.iter().filter_map(|shape| {
        let subgroup = match (shape.m, shape.n, shape.k) {
            // lavapipe emulates them with a lane for each column, and its compiler crashes if there are more lanes.
            _ if info.kind == DeviceKind::Software && sizes.max != shape.n => return None,
            (16, 16, 16) | (8, 8, 8) if sizes.max <= 4 * shape.n => sizes.max,
            // Only on a device of our own can a pipeline require a size.
            (8, 16, 16) if adopted.is_none() && (sizes.min..=sizes.max).contains(&16) => 16,
            _ => return None,
        };
        let is_mixed = shape.input == Float::F16 && shape.accumulator == Float::F32;
        is_mixed.then_some(Matrices { height: shape.m, side: shape.n, subgroup, stages_words })
    });
    usable.max_by_key(|matrices| (matrices.side, matrices.height))
}
