//! A machine as pools of memory, each counted once.

use super::{Amounts, GpuId, Memory, Target};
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
    pub id: GpuId,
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
    pub fn new(host: HostMemory, gpus: impl Iterator<Item: Into<GpuMemory>>, headroom: f64) -> Self {
        let share = |bytes: u64| (bytes as f64 * headroom) as u64;
        let gpus = gpus.map(Into::into).map(|gpu: GpuMemory| GpuMemory {
            dedicated: gpu.dedicated - share(gpu.dedicated),
            shared: gpu.shared - share(gpu.shared),
            ..gpu
        });
        Self { ram: host.available.saturating_sub(share(host.total) + PROCESS_BYTES), gpus: gpus.collect() }
    }

    /// Whether it has room for these `bytes` on each of its GPUs, and then on the CPU.
    pub fn holds(&self, bytes: &[u64]) -> bool {
        let shared = || self.gpus.iter().zip(bytes).map(|(gpu, bytes)| (gpu, bytes.saturating_sub(gpu.dedicated)));
        shared().all(|(gpu, bytes)| bytes <= gpu.shared)
            && shared().map(|(_, bytes)| bytes).sum::<u64>() + bytes[self.gpus.len()] <= self.ram
    }

    pub fn amounts(&self) -> Amounts {
        let of_gpu = |gpu: &GpuMemory| {
            [(Memory::Dedicated(gpu.id), gpu.dedicated), (Memory::Gpu(gpu.id), gpu.dedicated + gpu.shared)]
        };
        self.gpus.iter().flat_map(of_gpu).chain([(Memory::Ram, self.ram)]).collect()
    }

    /// Leaves out what other models have.
    pub fn set_aside(&mut self, taken: &Amounts) {
        self.ram = self.ram.saturating_sub(taken.of(Memory::Ram));
        for gpu in &mut self.gpus {
            let left = (gpu.dedicated + gpu.shared).saturating_sub(taken.of(Memory::Gpu(gpu.id)));
            gpu.dedicated = gpu.dedicated.saturating_sub(taken.of(Memory::Dedicated(gpu.id)));
            gpu.limit(left);
        }
    }

    /// Leaves out these `bytes` on its first few GPUs, and then on the CPU.
    pub fn take(&mut self, bytes: &[u64]) {
        let Some((&on_cpu, on_gpus)) = bytes.split_last() else { return };
        self.ram = self.ram.saturating_sub(on_cpu);
        for (gpu, &bytes) in self.gpus.iter_mut().zip(on_gpus) {
            let shared = bytes.saturating_sub(gpu.dedicated);
            (gpu.dedicated, gpu.shared) = (gpu.dedicated.saturating_sub(bytes), gpu.shared.saturating_sub(shared));
            self.ram = self.ram.saturating_sub(shared);
        }
    }

    /// Where the whole model should be.
    pub fn preferred(&self) -> Target {
        if self.gpus.is_empty() { Target::Cpu } else { Target::Gpu(0) }
    }
}

impl From<&DeviceInfo> for GpuMemory {
    fn from(info: &DeviceInfo) -> Self {
        let heaps = info.usable_heaps().into_iter().map(|heap| info.heaps[heap]);
        let (dedicated, free) =
            heaps.fold((0, 0), |(dedicated, free), heap| (dedicated + heap.dedicated, free + heap.free));
        let (id, name, index, kind) = (GpuId::of(info), info.name.clone(), info.index, info.kind);
        Self { id, name, index, kind, dedicated, shared: free - dedicated }
    }
}

impl GpuMemory {
    /// Counts as free what models hold.
    pub fn take_back(&mut self, held: &Amounts) {
        let dedicated = held.of(Memory::Dedicated(self.id));
        self.dedicated += dedicated;
        self.shared += held.of(Memory::Gpu(self.id)) - dedicated;
    }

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
