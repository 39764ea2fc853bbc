//! What Vulkan says of each device, including what wgpu does not pass on.

#![allow(unsafe_code, reason = "wgpu has no query for budgets, UUIDs or accelerated dot products")]

use ash::{amd, ext, khr, nv, vk};
use wgpu::hal::api::Vulkan;

use crate::device::heaps::{Budget, RawHeap};
use crate::device::listing::{DriverId, Report};
use crate::device::{Float, MatrixShape, PciAddress, Uuid};

/// Whether the library through which programs reach Vulkan drivers is installed.
pub fn has_loader() -> bool {
    // SAFETY: this loads the system's Vulkan loader, as wgpu does, and calls nothing that outlives it.
    unsafe { ash::Entry::load() }.is_ok()
}

/// An adapter's heaps as of now, or `None` if its back end is not Vulkan.
pub fn heaps(adapter: &wgpu::Adapter) -> Option<Vec<RawHeap>> {
    // SAFETY: the handles are only queried, and only while the adapter lives.
    Some(heaps_of(&*unsafe { adapter.as_hal::<Vulkan>() }?))
}

/// Adds to wgpu's own `report` of an adapter, if its back end is Vulkan.
pub fn complete(adapter: &wgpu::Adapter, report: &mut Report) {
    // SAFETY: the handles are only queried, and only while the adapter lives.
    let Some(hal) = (unsafe { adapter.as_hal::<Vulkan>() }) else { return };
    let (instance, device) = (hal.shared_instance().raw_instance(), hal.raw_physical_device());
    let capabilities = hal.physical_device_capabilities();
    let version = version(&hal);
    let has = |extension| capabilities.supports_extension(extension);

    // A structure that is not chained stays zero, which in each means "not known".
    let mut ids = vk::PhysicalDeviceIDProperties::default();
    let mut driver = vk::PhysicalDeviceDriverProperties::default();
    let mut pci = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
    let mut dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    let mut amd_chip = vk::PhysicalDeviceShaderCorePropertiesAMD::default();
    let mut amd_active = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    if version >= vk::API_VERSION_1_1 {
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
        if version >= vk::API_VERSION_1_2 || has(khr::driver_properties::NAME) {
            chain = chain.push_next(&mut driver);
        }
        if version >= vk::API_VERSION_1_3 || has(khr::shader_integer_dot_product::NAME) {
            chain = chain.push_next(&mut dot);
        }
        if has(ext::pci_bus_info::NAME) {
            chain = chain.push_next(&mut pci);
        }
        if has(amd::shader_core_properties::NAME) {
            chain = chain.push_next(&mut amd_chip);
        }
        if has(amd::shader_core_properties2::NAME) {
            chain = chain.push_next(&mut amd_active);
        }
        if has(nv::shader_sm_builtins::NAME) {
            chain = chain.push_next(&mut nvidia);
        }
        // SAFETY: the device is this instance's, both have Vulkan 1.1, and it supports each chained structure.
        unsafe { instance.get_physical_device_properties2(device, &mut chain) };
    }
    // wgpu goes by the extension alone, which a driver may list with the feature off. Nor does it ask for full
    // subgroups, which the matrices need unless a shader is SPIR-V 1.6, as it is from Vulkan 1.3 on.
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
    if version >= vk::API_VERSION_1_3 && has(khr::cooperative_matrix::NAME) {
        let mut chain = vk::PhysicalDeviceFeatures2::default().push_next(&mut matrices);
        // SAFETY: as above.
        unsafe { instance.get_physical_device_features2(device, &mut chain) };
    }
    let has_matrices = matrices.cooperative_matrix == vk::TRUE
        && !emulates_matrices(driver.driver_id, &dot, has(c"VK_EXT_shader_float8"));
    report.features.int8_dot = dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE;
    // The chip's count includes units that were switched off at the factory, so it comes second.
    let amd_chip_units = (amd_chip.shader_engine_count)
        .saturating_mul(amd_chip.shader_arrays_per_engine_count)
        .saturating_mul(amd_chip.compute_units_per_shader_array);
    let unit_counts = [amd_active.active_compute_unit_count, amd_chip_units, nvidia.shader_sm_count];

    // Vulkan's own list, in which users count, also has the devices that wgpu leaves out.
    // SAFETY: the instance is only queried.
    let order = unsafe { instance.enumerate_physical_devices() }.unwrap_or_default();

    let info = adapter.get_info();
    report.vulkan_index = order.iter().position(|&other| other == device);
    report.driver_id = driver_id(driver.driver_id);
    (report.driver_name, report.driver_version) = (info.driver, info.driver_info);
    report.conformant = driver.driver_id.as_raw() == 0 || driver.conformance_version.major != 0;
    report.pci_address = PciAddress::new(pci.pci_domain, pci.pci_bus, pci.pci_device, pci.pci_function);
    report.uuid = Uuid::new(ids.device_uuid);
    report.luid = (ids.device_luid_valid == vk::TRUE).then_some(ids.device_luid);
    report.compute_units = unit_counts.into_iter().find(|&count| count > 0);
    if has_matrices && adapter.features().contains(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX) {
        report.features.matrices = adapter.cooperative_matrix_properties().into_iter().filter_map(shape).collect();
    }
}

fn driver_id(id: vk::DriverId) -> DriverId {
    match id {
        vk::DriverId::AMD_PROPRIETARY => DriverId::Amd,
        vk::DriverId::AMD_OPEN_SOURCE => DriverId::Amdvlk,
        vk::DriverId::MESA_RADV => DriverId::Radv,
        vk::DriverId::NVIDIA_PROPRIETARY => DriverId::Nvidia,
        vk::DriverId::MESA_NVK => DriverId::Nvk,
        vk::DriverId::INTEL_PROPRIETARY_WINDOWS => DriverId::Intel,
        vk::DriverId::INTEL_OPEN_SOURCE_MESA => DriverId::Anv,
        vk::DriverId::MESA_DOZEN => DriverId::Dozen,
        vk::DriverId::MOLTENVK => DriverId::MoltenVk,
        other => DriverId::Other(other.as_raw()),
    }
}

/// AMD's own drivers have offered matrices on chips without the hardware. That came with RDNA 3, as did dot products of
/// mixed signs, and RDNA 4 has 8-bit floats too.
fn emulates_matrices(
    driver: vk::DriverId,
    dot: &vk::PhysicalDeviceShaderIntegerDotProductProperties<'_>,
    has_float8: bool,
) -> bool {
    let has_mixed_dot = dot.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated == vk::TRUE;
    matches!(driver, vk::DriverId::AMD_PROPRIETARY | vk::DriverId::AMD_OPEN_SOURCE) && !has_mixed_dot && !has_float8
}

fn version(hal: &wgpu::hal::vulkan::Adapter) -> u32 {
    hal.physical_device_capabilities().properties().api_version.min(hal.shared_instance().instance_api_version())
}

fn shape(product: wgpu::CooperativeMatrixProperties) -> Option<MatrixShape> {
    let float = |scalar| match scalar {
        wgpu::CooperativeScalarType::F16 => Some(Float::F16),
        wgpu::CooperativeScalarType::F32 => Some(Float::F32),
        _ => None,
    };
    let (input, accumulator) = (float(product.ab_type)?, float(product.cr_type)?);
    Some(MatrixShape { m: product.m_size, n: product.n_size, k: product.k_size, input, accumulator })
}

fn heaps_of(hal: &wgpu::hal::vulkan::Adapter) -> Vec<RawHeap> {
    let (instance, device) = (hal.shared_instance().raw_instance(), hal.raw_physical_device());

    // wgpu strikes the budget extension from its copy of RADV's list, because RADV charges an imported dma-buf to
    // one heap and refunds it to another. We import none, and if the program around us does, the drift only makes
    // heaps look fuller. So the driver is asked for its own list.
    // SAFETY: the device is this instance's.
    let extensions = unsafe { instance.enumerate_device_extension_properties(device) }.unwrap_or_default();
    let has_budget = version(hal) >= vk::API_VERSION_1_1
        && extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(ext::memory_budget::NAME));

    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let memory = if has_budget {
        let mut chain = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
        // SAFETY: the device is this instance's, both have Vulkan 1.1, and it supports the chained structure.
        unsafe { instance.get_physical_device_memory_properties2(device, &mut chain) };
        chain.memory_properties
    } else {
        // SAFETY: the device is this instance's.
        unsafe { instance.get_physical_device_memory_properties(device) }
    };

    let heap = |(index, heap): (usize, &vk::MemoryHeap)| {
        let types = memory.memory_types_as_slice().iter().filter(|kind| kind.heap_index as usize == index);
        let budget = has_budget.then(|| Budget { limit: budgets.heap_budget[index], used: budgets.heap_usage[index] });
        RawHeap { budget, ..raw_heap(heap, types.map(|kind| kind.property_flags)) }
    };
    memory.memory_heaps_as_slice().iter().enumerate().map(heap).collect()
}

/// A heap with the memory `types` that draw on it.
fn raw_heap(heap: &vk::MemoryHeap, types: impl Iterator<Item = vk::MemoryPropertyFlags>) -> RawHeap {
    use vk::MemoryPropertyFlags as Flags;
    let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
    // Types with any other flag are for protected content, render targets or debugging.
    let ordinary =
        Vec::from_iter(types.filter(|&flags| (Flags::DEVICE_LOCAL | visible | Flags::HOST_CACHED).contains(flags)));
    RawHeap {
        size: heap.size,
        device_local: heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL),
        usable: !ordinary.is_empty(),
        mappable: ordinary.iter().any(|flags| flags.contains(visible)),
        budget: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ordinary_types_count() {
        for (types, usable, mappable) in [
            (&[][..], false, false),
            (&[0x21, 0x11, 0xc7], false, false),
            (&[1, 0xc7], true, false),
            (&[0xb], true, false),
            (&[7, 0xb, 0x21], true, true),
        ] {
            let heap = raw_heap(&Default::default(), types.iter().copied().map(vk::MemoryPropertyFlags::from_raw));
            assert_eq!((heap.usable, heap.mappable), (usable, mappable), "{types:x?}");
        }
    }

    #[test]
    fn only_amds_own_drivers_emulate_matrices_and_only_before_rdna_3() {
        let emulates = |driver, has_mixed_dot, has_float8| {
            let dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
            emulates_matrices(
                driver,
                &dot.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated(has_mixed_dot),
                has_float8,
            )
        };
        for amd in [vk::DriverId::AMD_PROPRIETARY, vk::DriverId::AMD_OPEN_SOURCE] {
            assert!(emulates(amd, false, false) && !emulates(amd, true, false) && !emulates(amd, false, true));
        }
        assert!(
            ![vk::DriverId::MESA_RADV, vk::DriverId::NVIDIA_PROPRIETARY]
                .map(|other| emulates(other, false, false))
                .contains(&true)
        );
    }
}
