use std::fmt;

use serde::Serialize;

use super::{PciAddress, Uuid};

/// What a GPU is, as plain data.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its place in the list of devices.
    pub index: usize,
    /// Its name, as its driver gives it.
    pub name: String,
    /// Whether it has memory of its own.
    pub kind: DeviceKind,
    /// Its memory heaps, in Vulkan's order. Other back ends have one.
    pub heaps: Vec<Heap>,
    /// Whether the driver says how much memory is in use. If not, a heap's `free` counts no other program's use.
    pub reports_budget: bool,
    /// Its maker's PCI id, or Khronos's for a maker without one.
    pub vendor_id: u32,
    /// The maker's id for the model.
    pub device_id: u32,
    /// The driver through which it is used.
    pub driver: Driver,
    /// The names of other drivers that offer the same card.
    pub other_drivers: Vec<String>,
    /// Its places in Vulkan's own list, one for each driver that offers it. Other back ends' devices have none.
    pub vulkan_indices: Vec<usize>,
    /// Where it is on the bus, if the driver says.
    pub pci_address: Option<PciAddress>,
    /// Vulkan's id for it, which on NVIDIA's cards is also CUDA's.
    pub uuid: Option<Uuid>,
    /// ROCm's id for it: `GPU-` and 16 hexadecimal digits. Not every AMD card has one.
    pub rocm_id: Option<String>,
    /// AMD's compute units or NVIDIA's multiprocessors.
    pub compute_units: Option<u32>,
    /// What kernels can use to go faster.
    pub features: Features,
}

impl DeviceInfo {
    /// Whether it is a real GPU, and not a driver that imitates one on the CPU.
    pub fn is_hardware(&self) -> bool {
        self.kind != DeviceKind::Software
    }

    /// The heaps that a model may use, in the order to fill them.
    pub(crate) fn usable_heaps(&self) -> Vec<usize> {
        /// A heap this small, beside a larger one, is a window for uploads or the display's own carve-out.
        const SMALL: u64 = 512 << 20;
        // A card reads the system's memory over its bus, more slowly than the CPU would.
        let reachable = |&index: &usize| self.heaps[index].device_local || self.kind != DeviceKind::Discrete;
        let mut heaps: Vec<_> = (0..self.heaps.len()).filter(reachable).collect();
        let largest = heaps.iter().map(|&index| self.heaps[index].size).max().unwrap_or(0);
        heaps.retain(|&index| self.heaps[index].size > SMALL || self.heaps[index].size == largest);
        heaps.sort_by_key(|&index| (self.heaps[index].dedicated == 0, !self.heaps[index].device_local));
        heaps
    }

    /// A device at index 0, with no ids and no fast features.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn example(name: &str, kind: DeviceKind, heaps: Vec<Heap>) -> Self {
        Self {
            index: 0,
            name: name.into(),
            kind,
            heaps,
            reports_budget: true,
            vendor_id: 0,
            device_id: 0,
            driver: Driver { name: "example".into(), version: "1".into(), translates: false, conformant: true },
            other_drivers: Vec::new(),
            vulkan_indices: vec![0],
            pci_address: None,
            uuid: None,
            rocm_id: None,
            compute_units: None,
            features: Features::default(),
        }
    }
}

/// The kinds of device, best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// A card with its own memory.
    Discrete,
    /// A GPU that shares the system's memory.
    Integrated,
    /// A virtual machine's GPU, or one that does not say what it is.
    Virtual,
    /// A driver that runs shaders on the CPU.
    Software,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Virtual => "virtual",
            Self::Software => "software",
        })
    }
}

/// One of a device's memory heaps. Sizes are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Heap {
    /// The heap's whole size.
    pub size: u64,
    /// What this process may still allocate; at most `size`.
    pub free: u64,
    /// The part of `free` that takes nothing from the system's RAM: a card's memory, or a firmware carve-out.
    pub dedicated: u64,
    /// Whether the driver calls it local to the device.
    pub device_local: bool,
    /// Whether the host can write to it directly.
    pub mappable: bool,
}

/// A Vulkan driver, or else the back end, such as `Metal`.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Driver {
    /// What people call it, such as `RADV`.
    pub name: String,
    /// Its version in the driver's own words, such as `Mesa 25.0.5`.
    pub version: String,
    /// Whether it turns Vulkan into another API, as Dozen does into Direct3D 12.
    pub translates: bool,
    /// False if it says that it has not passed Vulkan's conformance tests.
    pub conformant: bool,
}

/// The features that make kernels faster.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Features {
    /// The sizes that a subgroup may have, if shaders can use subgroups.
    pub subgroups: Option<SubgroupSizes>,
    /// Whether shaders can compute in 16-bit floats.
    pub f16: bool,
    /// Whether the dot product of four packed signed bytes is accelerated. It works, slowly, everywhere.
    pub int8_dot: bool,
    /// The cooperative-matrix products that WGSL can use.
    pub matrices: Vec<MatrixShape>,
}

/// The range from which the driver picks each pipeline's subgroup size.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SubgroupSizes {
    /// The fewest lanes.
    pub min: u32,
    /// The most lanes.
    pub max: u32,
}

/// A cooperative product of an `m` × `k` matrix and a `k` × `n` one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct MatrixShape {
    /// The result's rows.
    pub m: u32,
    /// The result's columns.
    pub n: u32,
    /// The length of each sum.
    pub k: u32,
    /// The type of both factors.
    pub input: Float,
    /// The type of the sums.
    pub accumulator: Float,
}

/// The element types of a cooperative matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Float {
    /// Half precision.
    F16,
    /// Single precision.
    F32,
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "f16",
            Self::F32 => "f32",
        })
    }
}
