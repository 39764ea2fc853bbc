//! Reads a device's limits and features into a [`Profile`].

use crate::device::{COOPERATIVE_FEATURES, DeviceKind, Gpu};
use crate::gpu::lower::profile::{Cooperative, MAX_BUFFER, Profile};

/// The most weights in one dispatch on an app's device: about a millisecond of an integrated GPU's bandwidth.
const FRAME_PIECE_BYTES: u64 = 64 << 20;
/// The compute units to assume where the driver does not say. It is enough for the largest cards.
const MANY_COMPUTE_UNITS: u32 = 96;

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
            cooperative: Cooperative::of(gpu, features, &limits),
            coherent: features.contains(wgpu::Features::MEMORY_DECORATION_COHERENT),
            guarded: false,
        }
    }
}

impl Cooperative {
    fn of(Gpu { info, adapter, .. }: &Gpu, features: wgpu::Features, limits: &wgpu::Limits) -> Option<Self> {
        use wgpu::CooperativeScalarType::{F16, F32};
        let fits = limits.max_compute_workgroup_storage_size >= onecopy_shaders::Matmul::COOPERATIVE_SHARED_BYTES;
        if !fits || info.features.matrices.is_empty() || !features.contains(COOPERATIVE_FEATURES) {
            return None;
        }
        let shapes = adapter.cooperative_matrix_properties().into_iter();
        let square = shapes.filter(|shape| {
            let alike = shape.m_size == shape.n_size && shape.m_size == shape.k_size && matches!(shape.m_size, 8 | 16);
            alike && shape.ab_type == F16 && shape.cr_type == F32 && !shape.saturating_accumulation
        });
        let side = square.map(|shape| shape.m_size).max()?;
        let largest_subgroup = adapter.get_info().subgroup_max_size;
        // lavapipe emulates them with a lane for each column, and its compiler crashes if there are more lanes.
        (info.kind != DeviceKind::Software || largest_subgroup == side).then_some(Self { side, largest_subgroup })
    }
}
