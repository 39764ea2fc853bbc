use serde::Serialize;

/// What a GPU is, as plain data.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its place in the list of devices.
    pub index: usize,
    /// As its driver gives it.
    pub name: String,
    /// Whether it has memory of its own.
    pub kind: DeviceKind,
    /// In Vulkan's order.
    pub heaps: Vec<Heap>,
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

/// One of a device's memory heaps. Sizes are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Heap {
    /// All of it.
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
