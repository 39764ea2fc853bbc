//! What wgpu's back ends say of each device. wgpu passes on nothing of memory, so each is asked for that itself.

#[cfg(windows)]
mod dx12;
#[cfg(apple)]
mod metal;
#[cfg(vulkan)]
mod vulkan;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use wgpu::{Backend, Backends};

#[cfg(vulkan)]
pub use self::vulkan::has_loader;
use super::heaps::RawHeap;
use super::listing::{DriverId, Report};
use super::{DeviceKind, Features, SubgroupSizes};

static LABELS: AtomicBool = AtomicBool::new(false);

/// Names each pipeline after its kernel, for a GPU debugger. It must be called before any device is listed.
pub fn label_pipelines() {
    LABELS.store(true, Ordering::Relaxed);
}

/// The devices that wgpu can open, in their back end's order.
pub fn adapters() -> Vec<(wgpu::Adapter, Report)> {
    static USUAL: LazyLock<wgpu::Instance> = LazyLock::new(|| instance(Backends::VULKAN | Backends::METAL));
    static DX12: LazyLock<wgpu::Instance> = LazyLock::new(|| instance(Backends::DX12));
    if cfg!(browser) {
        return Vec::new();
    }
    let offered = |instance: &wgpu::Instance| {
        let all = pollster::block_on(instance.enumerate_adapters(Backends::all())).into_iter();
        Vec::from_iter(all.map(|adapter| (adapter.clone(), report(&adapter))))
    };
    let is_hardware = |(_, report): &(_, Report)| report.kind != DeviceKind::Software;
    let mut adapters = offered(&USUAL);
    // Vulkan has the faster kernels, so Direct3D is only for a GPU that would otherwise be left idle.
    if cfg!(windows) && !adapters.iter().any(is_hardware) {
        adapters.extend(offered(&DX12).into_iter().filter(is_hardware));
    }
    adapters
}

fn instance(backends: Backends) -> wgpu::Instance {
    // Without this flag wgpu hides WSL's driver and some releases of RADV.
    let mut flags = wgpu::InstanceFlags::ALLOW_UNDERLYING_NONCOMPLIANT_ADAPTER;
    // wgpu gives the driver its labels only through the extension for debugging, which this turns on.
    flags.set(wgpu::InstanceFlags::DEBUG, LABELS.load(Ordering::Relaxed));
    wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    })
}

/// What is known of an adapter from any instance. It has no heaps if its back end says nothing of memory.
pub fn report(adapter: &wgpu::Adapter) -> Report {
    let (info, offered) = (adapter.get_info(), adapter.features());
    let sizes = SubgroupSizes { min: info.subgroup_min_size, max: info.subgroup_max_size };
    let driver_name = match info.backend {
        Backend::Metal => "Metal",
        Backend::Dx12 => "Direct3D 12",
        Backend::BrowserWebGpu => "WebGPU",
        other => other.to_str(),
    };
    #[cfg_attr(not(vulkan), expect(unused_mut, reason = "only Vulkan says more"))]
    let mut report = Report {
        vulkan_index: None,
        // Browsers keep the name to themselves.
        name: if info.name.is_empty() { format!("the {driver_name} device") } else { info.name },
        kind: match info.device_type {
            wgpu::DeviceType::DiscreteGpu => DeviceKind::Discrete,
            wgpu::DeviceType::IntegratedGpu => DeviceKind::Integrated,
            wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => DeviceKind::Virtual,
            wgpu::DeviceType::Cpu => DeviceKind::Software,
        },
        vendor_id: info.vendor,
        device_id: info.device,
        driver_id: DriverId::Other(0),
        driver_name: driver_name.into(),
        // Direct3D has its version in the first.
        driver_version: format!("{} {}", info.driver, info.driver_info),
        conformant: true,
        pci_address: None,
        uuid: None,
        luid: None,
        compute_units: None,
        features: Features {
            subgroups: offered.contains(wgpu::Features::SUBGROUP).then_some(sizes),
            f16: offered.contains(wgpu::Features::SHADER_F16),
            ..Features::default()
        },
        heaps: heaps(adapter).unwrap_or_default(),
    };
    #[cfg(vulkan)]
    vulkan::complete(adapter, &mut report);
    report
}

/// Whether this is Apple's unified memory, where a buffer that the host can write is as fast as any other.
pub fn has_unified_memory(adapter: &wgpu::Adapter) -> bool {
    let info = adapter.get_info();
    (info.backend, info.device_type) == (Backend::Metal, wgpu::DeviceType::IntegratedGpu)
}

/// An adapter's heaps as of now, if its back end says.
pub fn heaps(adapter: &wgpu::Adapter) -> Option<Vec<RawHeap>> {
    match adapter.get_info().backend {
        #[cfg(vulkan)]
        Backend::Vulkan => vulkan::heaps(adapter),
        #[cfg(apple)]
        Backend::Metal => metal::heap(adapter).map(|heap| vec![heap]),
        #[cfg(windows)]
        Backend::Dx12 => dx12::heap(adapter).map(|heap| vec![heap]),
        _ => None,
    }
}
