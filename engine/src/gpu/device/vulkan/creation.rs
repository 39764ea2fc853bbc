//! Creates a Vulkan device for wgpu, with two things that wgpu has no switch for.
//!
//! - **No robust buffer access.** Kernels stay within their buffers, and to check that some drivers split each 16-byte
//!   load into four.
//! - **Subgroups of 16 for Intel's matrices.** Unless a pipeline requires that size it gets 32 lanes, each with half the
//!   registers, and spills. wgpu calls Vulkan through a table that we fill, so one entry of it adds the requirement.

#![allow(unsafe_code, reason = "raw Vulkan")]

use std::error::Error;
use std::ffi::CStr;
use std::sync::OnceLock;

use ash::vk;
use onecopy_shaders::Matrices;
use wgpu::hal::api::Vulkan;

/// The loader's own `vkCreateComputePipelines`, which serves every device.
static CREATE_PIPELINES: OnceLock<vk::PFN_vkCreateComputePipelines> = OnceLock::new();

/// Opens a device as `Adapter::request_device` would, but for the above. With `is_robust`, the driver keeps its checks.
pub fn create(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
    is_robust: bool,
) -> Result<(wgpu::Device, wgpu::Queue), Box<dyn Error>> {
    let wgpu::DeviceDescriptor { required_features: features, required_limits: limits, memory_hints, .. } = descriptor;
    // SAFETY: the device has every extension and feature that wgpu would give it but robustness, and wgpu owns it from
    // `device_from_raw` on. Its table has the functions of that very device, and one that takes the same arguments.
    unsafe {
        let hal = adapter.as_hal::<Vulkan>().ok_or("it is not a Vulkan device")?;
        let (entry, instance) = (hal.shared_instance().entry(), hal.shared_instance().raw_instance());
        let mut extensions = hal.required_device_extensions(*features);
        extensions.retain(|&name| is_robust || name != ash::ext::robustness2::NAME);
        let names = Vec::from_iter(extensions.iter().map(|name| name.as_ptr()));
        let mut enabled = hal.physical_device_features(&extensions, *features);
        let core = enabled.get_core();
        let core = if is_robust { core } else { core.robust_buffer_access(false) };
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let request = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&names);
        let request = enabled.add_to_device_create(request).enabled_features(&core);
        let raw = instance.create_device(hal.raw_physical_device(), &request, None).map_err(|code| match code {
            vk::Result::ERROR_FEATURE_NOT_PRESENT | vk::Result::ERROR_EXTENSION_NOT_PRESENT => {
                "its driver refused a feature that it offers; update it".to_owned()
            }
            other => other.to_string(),
        })?;

        CREATE_PIPELINES.get_or_init(|| {
            let find =
                |name: &CStr| std::mem::transmute(entry.get_instance_proc_addr(instance.handle(), name.as_ptr()));
            ash::DeviceFnV1_0::load(find).create_compute_pipelines
        });
        let table = ash::DeviceFnV1_0 { create_compute_pipelines, ..raw.fp_v1_0().clone() };
        let (v1_1, v1_2, v1_3) = (raw.fp_v1_1().clone(), raw.fp_v1_2().clone(), raw.fp_v1_3().clone());
        let raw = ash::Device::from_parts_1_3(raw.handle(), table, v1_1, v1_2, v1_3);
        let device = hal.device_from_raw(raw, None, &extensions, *features, limits, memory_hints, 0, 0)?;
        Ok(adapter.create_device_from_hal(device, descriptor)?)
    }
}

/// `vkCreateComputePipelines`, with subgroups of 16 for a kernel whose entry point's name asks for them.
unsafe extern "system" fn create_compute_pipelines(
    device: vk::Device,
    cache: vk::PipelineCache,
    count: u32,
    requests: *const vk::ComputePipelineCreateInfo<'_>,
    allocator: *const vk::AllocationCallbacks<'_>,
    pipelines: *mut vk::Pipeline,
) -> vk::Result {
    let create = CREATE_PIPELINES.get().expect("it is set before any table has this function");
    // SAFETY: the arguments are valid for Vulkan's function. A kernel has that name only on a device that offers the
    // size, and wgpu turns on the control of subgroup sizes along with subgroups.
    unsafe {
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default().required_subgroup_size(16);
        let mut requests = std::slice::from_raw_parts(requests, count as usize).to_vec();
        if let [request] = &mut requests[..]
            && CStr::from_ptr(request.stage.p_name).to_str() == Ok(Matrices::NARROW_ENTRY_POINT)
        {
            let flags = request.stage.flags & !vk::PipelineShaderStageCreateFlags::ALLOW_VARYING_SUBGROUP_SIZE;
            request.stage = request.stage.flags(flags).push_next(&mut size);
        }
        create(device, cache, count, requests.as_ptr(), allocator, pipelines)
    }
}
