//! What Vulkan says of each device, including what wgpu does not pass on.

#![allow(unsafe_code, reason = "wgpu has no query for budgets, UUIDs or accelerated dot products")]

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ash::{amd, ext, khr, nv, vk};
use wgpu::hal::api::Vulkan;

use super::heaps::{Budget, RawHeap};
use super::listing::Report;
use super::{DeviceKind, Features, Float, MatrixShape, PciAddress, SubgroupSizes, Uuid};

static LABELS: AtomicBool = AtomicBool::new(false);

/// Names each pipeline after its kernel, for a GPU debugger. It must be called before any device is listed.
pub fn label_pipelines() {
    LABELS.store(true, Ordering::Relaxed);
}

static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
    // Without this flag wgpu hides WSL's driver and some releases of RADV.
    let mut flags = wgpu::InstanceFlags::ALLOW_UNDERLYING_NONCOMPLIANT_ADAPTER;
    // wgpu gives the driver its labels only through the extension for debugging, which this turns on.
    flags.set(wgpu::InstanceFlags::DEBUG, LABELS.load(Ordering::Relaxed));
    wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN,
        flags,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    })
});

/// Whether the library through which programs reach Vulkan drivers is installed.
pub fn has_loader() -> bool {
    // SAFETY: this loads the system's Vulkan loader, as wgpu does, and calls nothing that outlives it.
    unsafe { ash::Entry::load() }.is_ok()
}

/// The devices that wgpu can open, in Vulkan's order.
pub fn adapters() -> Vec<(wgpu::Adapter, Report)> {
    // SAFETY: the instance lives as long as the process, and is only queried.
    let Some(hal) = (unsafe { INSTANCE.as_hal::<Vulkan>() }) else { return Vec::new() };
    // Vulkan's own list, in which users count, also has the devices that wgpu leaves out.
    // SAFETY: as above.
    let Ok(order) = (unsafe { hal.shared_instance().raw_instance().enumerate_physical_devices() }) else {
        return Vec::new();
    };
    pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::VULKAN))
        .into_iter()
        .filter_map(|adapter| report(&adapter, &order).map(|report| (adapter, report)))
        .collect()
}

/// The report of an adapter from any instance, or `None` if its back end is not Vulkan.
pub fn report_alone(adapter: &wgpu::Adapter) -> Option<Report> {
    // SAFETY: the instance is only queried, and only while the adapter lives.
    let order = unsafe { adapter.as_hal::<Vulkan>()?.shared_instance().raw_instance().enumerate_physical_devices() };
    report(adapter, &order.ok()?)
}

/// An adapter's heaps as of now, or `None` if its back end is not Vulkan.
pub fn heaps_of(adapter: &wgpu::Adapter) -> Option<Vec<RawHeap>> {
    // SAFETY: the handles are only queried, and only while the adapter lives.
    Some(heaps(&*unsafe { adapter.as_hal::<Vulkan>() }?))
}

/// An adapter's report, or `None` if the device was plugged in after `order` was taken.
fn report(adapter: &wgpu::Adapter, order: &[vk::PhysicalDevice]) -> Option<Report> {
    let info = adapter.get_info();
    // SAFETY: the handles are only queried, and only while the adapter lives.
    let hal = unsafe { adapter.as_hal::<Vulkan>() }?;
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
    let int8_dot = dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE;
    // The chip's count includes units that were switched off at the factory, so it comes second.
    let amd_chip_units = (amd_chip.shader_engine_count)
        .saturating_mul(amd_chip.shader_arrays_per_engine_count)
        .saturating_mul(amd_chip.compute_units_per_shader_array);
    let unit_counts = [amd_active.active_compute_unit_count, amd_chip_units, nvidia.shader_sm_count];

    Some(Report {
        vulkan_index: order.iter().position(|&other| other == device)?,
        kind: kind(info.device_type),
        vendor_id: info.vendor,
        device_id: info.device,
        driver_id: driver.driver_id,
        conformant: driver.driver_id.as_raw() == 0 || driver.conformance_version.major != 0,
        pci_address: PciAddress::new(pci.pci_domain, pci.pci_bus, pci.pci_device, pci.pci_function),
        uuid: Uuid::new(ids.device_uuid),
        luid: (ids.device_luid_valid == vk::TRUE).then_some(ids.device_luid),
        compute_units: unit_counts.into_iter().find(|&count| count > 0),
        features: features(adapter, &info, int8_dot, has_matrices),
        heaps: heaps(&hal),
        name: info.name,
        driver_name: info.driver,
        driver_version: info.driver_info,
    })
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

pub fn kind(kind: wgpu::DeviceType) -> DeviceKind {
    match kind {
        wgpu::DeviceType::DiscreteGpu => DeviceKind::Discrete,
        wgpu::DeviceType::IntegratedGpu => DeviceKind::Integrated,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => DeviceKind::Virtual,
        wgpu::DeviceType::Cpu => DeviceKind::Software,
    }
}

pub fn features(adapter: &wgpu::Adapter, info: &wgpu::AdapterInfo, int8_dot: bool, has_matrices: bool) -> Features {
    let float = |scalar| match scalar {
        wgpu::CooperativeScalarType::F16 => Some(Float::F16),
        wgpu::CooperativeScalarType::F32 => Some(Float::F32),
        _ => None,
    };
    let shape = |product: wgpu::CooperativeMatrixProperties| {
        let (input, accumulator) = (float(product.ab_type)?, float(product.cr_type)?);
        Some(MatrixShape { m: product.m_size, n: product.n_size, k: product.k_size, input, accumulator })
    };
    let offered = adapter.features();
    let matrices = match has_matrices && offered.contains(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX) {
        true => adapter.cooperative_matrix_properties().into_iter().filter_map(shape).collect(),
        false => Vec::new(),
    };
    let sizes = SubgroupSizes { min: info.subgroup_min_size, max: info.subgroup_max_size };
    Features {
        subgroups: offered.contains(wgpu::Features::SUBGROUP).then_some(sizes),
        f16: offered.contains(wgpu::Features::SHADER_F16),
        int8_dot,
        matrices,
    }
}

fn heaps(hal: &wgpu::hal::vulkan::Adapter) -> Vec<RawHeap> {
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

    let heap = |(index, heap): (usize, &vk::MemoryHeap)| RawHeap {
        size: heap.size,
        device_local: heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL),
        types: (memory.memory_types_as_slice().iter())
            .filter(|kind| kind.heap_index as usize == index)
            .map(|kind| kind.property_flags)
            .collect(),
        budget: has_budget.then(|| Budget { limit: budgets.heap_budget[index], used: budgets.heap_usage[index] }),
    };
    memory.memory_heaps_as_slice().iter().enumerate().map(heap).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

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
