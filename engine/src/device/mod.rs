//! The machine's GPUs: what they are, which to use, and why one cannot be used.
//!
//! Only `backend`, `linux` and `windows` ask the machine anything. The rest are functions of their answers.

mod adopted;
mod backend;
mod choice;
mod diagnosis;
mod gate;
mod heaps;
mod ids;
mod info;
#[cfg(linux)]
mod linux;
mod listing;
mod visibility;
#[cfg(windows)]
mod windows;

pub use adopted::{Wishes, wishes};
pub(crate) use backend::has_unified_memory;
#[doc(hidden)]
pub use backend::label_pipelines;
pub use choice::{Choice, choose};
pub use diagnosis::{Card, Diagnosis, Finding, Problem, Severity, diagnose};
pub(crate) use gate::Gate;
pub use ids::{PciAddress, Uuid};
pub use info::{DeviceInfo, DeviceKind, Driver, Features, Float, Heap, MatrixShape, SubgroupSizes};
pub use visibility::Visibility;

pub use crate::platform::{HostMemory, host_memory, peak_resident_bytes};
use crate::platform::{System, unique_number};

/// What the kernels that use cooperative matrices need. They reach the driver as SPIR-V.
pub(crate) const COOPERATIVE_FEATURES: wgpu::Features = wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(wgpu::Features::SHADER_F16)
    .union(wgpu::Features::SUBGROUP)
    .union(wgpu::Features::PASSTHROUGH_SHADERS);

/// A device that a model can run on: one of [`gpus`], which each model opens for itself, or [the caller's](Self::adopt).
#[derive(Debug, Clone)]
pub struct Gpu {
    pub(crate) info: DeviceInfo,
    pub(crate) adapter: wgpu::Adapter,
    pub(crate) adopted: Option<(wgpu::Device, wgpu::Queue)>,
    pub(crate) budget: Option<Budget>,
    /// What a [`Loading`](crate::Loading) makes its submissions wait for.
    pub(crate) gate: Option<std::sync::Arc<Gate>>,
    /// Whether [`choose`] added it behind a better one though nobody named it, so that it is used only if it helps.
    pub(crate) is_spare: bool,
}

/// The most that a caller lets models take of a GPU.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Budget {
    pub bytes: u64,
    /// Models whose budgets have the same number share one. With none, each has its own.
    pub number: Option<u64>,
}

impl Budget {
    pub fn for_each_model(bytes: u64) -> Self {
        Self { bytes, number: None }
    }
}

impl Gpu {
    /// What it is, and its memory when it was found.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The same device, of which a model and all its sessions may take at most `bytes`.
    #[must_use]
    pub fn with_budget(self, bytes: u64) -> Self {
        Self { budget: Some(Budget::for_each_model(bytes)), ..self }
    }

    /// The same device, of which all the models that are loaded on it or on its clones may take at most `bytes` between
    /// them. This replaces any other budget.
    #[must_use]
    pub fn with_shared_budget(self, bytes: u64) -> Self {
        Self { budget: Some(Budget { bytes, number: Some(unique_number()) }), ..self }
    }

    /// What this process may still allocate, as of now. `None` if the driver does not say.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        let heaps = backend::heaps(&self.adapter).filter(|_| self.info.reports_budget)?;
        Some(self.info.usable_heaps().into_iter().filter_map(|heap| heaps.get(heap)).map(heaps::RawHeap::free).sum())
    }
}

/// Every device, best first, with its free memory as of now. A card that two drivers offer is listed once.
///
/// They are Vulkan's, or Metal's on Apple's systems. Where Vulkan has no hardware GPU, Windows adds Direct3D 12's. A
/// browser lists none: open a device there yourself, and [adopt](Gpu::adopt) it.
///
/// No device is opened. Without a loader or driver the list is empty, and [`diagnose`] says why.
pub fn gpus() -> Vec<Gpu> {
    let system = System::real();
    let (adapters, reports): (Vec<_>, Vec<_>) = backend::adapters().into_iter().unzip();
    listing::list(&reports, |address| system.card_facts(address))
        .into_iter()
        .map(|(report, info)| Gpu {
            info,
            adapter: adapters[report].clone(),
            adopted: None,
            budget: None,
            gate: None,
            is_spare: false,
        })
        .collect()
}

/// Apple's systems and browsers show no PCI bus.
#[cfg(any(apple, browser))]
impl System {
    fn card_facts(&self, _: Option<PciAddress>) -> listing::CardFacts {
        let carve_out = if cfg!(browser) { heaps::CarveOut::All } else { heaps::CarveOut::Unknown };
        listing::CardFacts { carve_out, ..Default::default() }
    }

    fn cards(&self) -> Option<Vec<Card>> {
        None
    }
}
