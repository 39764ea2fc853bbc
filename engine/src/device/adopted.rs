//! A device that the program around us opened, and goes on using.

use super::heaps::RawHeap;
use super::{Budget, COOPERATIVE_FEATURES, Gpu, backend, listing};
use crate::platform::System;
use crate::{Error, Result, wgpu_versions};

/// What onecopy would like a device to be opened with. It needs none of it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Wishes {
    /// Timestamps, with which a frame's work is measured, a cache of compiled kernels, and coherent buffers. On
    /// Apple's unified memory, also buffers that weights are read straight into.
    pub features: wgpu::Features,
    /// Cooperative matrices, which make prefill faster, and all that their kernels use. They need [`wgpu::ExperimentalFeatures::enabled`].
    pub experimental_features: wgpu::Features,
    /// wgpu's defaults, with larger buffers and workgroup memory.
    pub limits: wgpu::Limits,
}

/// Those of onecopy's wishes that `adapter` can grant.
///
/// ```no_run
/// # async fn open(adapter: onecopy::wgpu::Adapter) -> Result<(), Box<dyn std::error::Error>> {
/// use onecopy::device::{Gpu, wishes};
/// use onecopy::wgpu::DeviceDescriptor;
///
/// let wishes = wishes(&adapter);
/// let descriptor =
///     DeviceDescriptor { required_features: wishes.features, required_limits: wishes.limits, ..Default::default() };
/// let (device, queue) = adapter.request_device(&descriptor).await?;
/// let mut options = onecopy::Options::default();
/// options.gpus = vec![Gpu::adopt(&adapter, &device, &queue, 2 << 30)?];
/// # Ok(()) }
/// ```
pub fn wishes(adapter: &wgpu::Adapter) -> Wishes {
    use wgpu::Features as F;
    let (offered, best) = (adapter.features(), adapter.limits());
    let has_matrices = offered.contains(COOPERATIVE_FEATURES) && !backend::report(adapter).features.matrices.is_empty();
    let mut features = F::TIMESTAMP_QUERY | F::PIPELINE_CACHE | F::MEMORY_DECORATION_COHERENT;
    features.set(F::MAPPABLE_PRIMARY_BUFFERS, backend::has_unified_memory(adapter));
    Wishes {
        features: offered & features,
        experimental_features: if has_matrices { COOPERATIVE_FEATURES } else { F::empty() },
        limits: wgpu::Limits {
            max_buffer_size: best.max_buffer_size,
            max_storage_buffer_binding_size: best.max_storage_buffer_binding_size,
            max_compute_workgroup_storage_size: best.max_compute_workgroup_storage_size,
            ..wgpu::Limits::default().or_worse_values_from(&best)
        },
    }
}

impl Gpu {
    /// The caller's own device, of which each model may take `budget` bytes. See [`wishes`].
    ///
    /// Any features will do, and wgpu's default limits. The device's error handler and its callback for being lost
    /// are left alone.
    pub fn adopt(adapter: &wgpu::Adapter, device: &wgpu::Device, queue: &wgpu::Queue, budget: u64) -> Result<Self> {
        if device.adapter_info() != adapter.get_info() || wgpu_versions::is_queue_of(queue, device) == Some(false) {
            return Err(Error::InvalidOption("the adapter, the device and the queue do not belong together".into()));
        }
        require_limits(&device.limits())?;
        let (system, mut report) = (System::real(), backend::report(adapter));
        // Browsers and OpenGL say nothing of their memory, so the caller's word is taken for it.
        if report.heaps.is_empty() {
            report.heaps.push(RawHeap::local(budget));
        }
        let (_, info) = listing::list(&[report], |address| system.card_facts(address)).remove(0);
        let adopted = Some((device.clone(), queue.clone()));
        Ok(Self {
            info,
            adapter: adapter.clone(),
            adopted,
            budget: Some(Budget::for_each_model(budget)),
            gate: None,
            is_spare: false,
        })
    }
}

/// Refuses a device whose limits are too low. The kernels are written for wgpu's defaults.
fn require_limits(has: &wgpu::Limits) -> Result<()> {
    let usual = wgpu::Limits::default();
    let needs = wgpu::Limits {
        max_bind_groups: 2,
        max_buffer_size: usual.max_buffer_size,
        max_storage_buffer_binding_size: usual.max_storage_buffer_binding_size,
        max_storage_buffers_per_shader_stage: usual.max_storage_buffers_per_shader_stage,
        max_uniform_buffers_per_shader_stage: 2,
        min_storage_buffer_offset_alignment: usual.min_storage_buffer_offset_alignment,
        max_compute_workgroup_storage_size: usual.max_compute_workgroup_storage_size,
        max_compute_invocations_per_workgroup: usual.max_compute_invocations_per_workgroup,
        max_compute_workgroup_size_x: usual.max_compute_workgroup_size_x,
        max_compute_workgroups_per_dimension: usual.max_compute_workgroups_per_dimension,
        ..has.clone()
    };
    let mut lacks = Vec::new();
    needs.check_limits_with_fail_fn(has, false, |name, needs, has| lacks.push(format!("{name} is {has}, not {needs}")));
    if lacks.is_empty() {
        return Ok(());
    }
    Err(Error::Unsupported(format!("device: its {}; open it with wgpu's default limits", lacks.join(", and "))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_below_the_defaults_are_named() {
        require_limits(&wgpu::Limits::default()).unwrap();
        let refusal = require_limits(&wgpu::Limits::downlevel_defaults()).unwrap_err().to_string();
        assert!(refusal.contains("max_storage_buffers_per_shader_stage is 4, not 8"), "{refusal}");
    }
}
