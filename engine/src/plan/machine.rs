//! A machine as pools of memory, each counted once.

use super::{Plan, Target};
use crate::device::{DeviceInfo, DeviceKind, HostMemory};

/// The RAM to leave for the program itself, its tokenizer and the driver's compiler.
const PROCESS_BYTES: u64 = 128 << 20;

/// What a plan may use, headroom already left out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Machine {
    /// The system's RAM, which the CPU and every GPU's shared memory draw on.
    pub ram: u64,
    /// The GPUs, best first.
    pub gpus: Vec<GpuMemory>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuMemory {
    pub name: String,
    /// Its index in the list of devices.
    pub index: usize,
    pub kind: DeviceKind,
    /// The bytes in a pool of its own, which is filled first: a card's memory, or a carve-out.
    pub dedicated: u64,
    /// How much of the system's RAM it could use, if that much were free.
    pub shared: u64,
}

impl Machine {
    pub fn new<'a>(host: HostMemory, gpus: impl Iterator<Item = &'a DeviceInfo>, headroom: f64) -> Self {
        let share = |bytes: u64| (bytes as f64 * headroom) as u64;
        let gpu = |info: &DeviceInfo| {
            let heaps = info.usable_heaps().into_iter().map(|heap| info.heaps[heap]);
            let (dedicated, free) =
                heaps.fold((0, 0), |(dedicated, free), heap| (dedicated + heap.dedicated, free + heap.free));
            let shared = free - dedicated;
            let (name, index, kind) = (info.name.clone(), info.index, info.kind);
            GpuMemory { name, index, kind, dedicated: dedicated - share(dedicated), shared: shared - share(shared) }
        };
        Self { ram: host.available.saturating_sub(share(host.total) + PROCESS_BYTES), gpus: gpus.map(gpu).collect() }
    }

    /// Counts as free what a model with this plan and `sessions` sessions holds at most.
    pub fn take_back(&mut self, plan: &Plan, sessions: u64) {
        let add = |pool: &mut u64, bytes: u64| *pool = pool.saturating_add(bytes);
        for device in &plan.devices {
            let further = device.bytes.cache.saturating_mul(sessions.saturating_sub(1));
            // Further caches go where the plan's last bytes went.
            let in_ram = if device.in_ram > 0 { device.in_ram.saturating_add(further) } else { 0 };
            add(&mut self.ram, in_ram);
            if let Some(gpu) = self.gpus.iter_mut().find(|gpu| Some(gpu.index) == device.index) {
                add(&mut gpu.shared, in_ram);
                add(&mut gpu.dedicated, device.bytes.total().saturating_add(further) - in_ram);
            }
        }
        plan.pools.iter().for_each(|pool| add(&mut self.ram, pool.checkpoint_bytes.saturating_mul(sessions)));
    }

    /// Where the whole model should be.
    pub fn preferred(&self) -> Target {
        if self.gpus.is_empty() { Target::Cpu } else { Target::Gpu(0) }
    }
}

impl GpuMemory {
    /// All that it can hold while `ram` is free.
    pub fn room(&self, ram: u64) -> u64 {
        self.dedicated + self.shared.min(ram)
    }

    /// Lowers its room to `bytes`.
    pub fn limit(&mut self, bytes: u64) {
        self.dedicated = self.dedicated.min(bytes);
        self.shared = self.shared.min(bytes - self.dedicated);
    }
}
