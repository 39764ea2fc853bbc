//! How much of each heap is free, and how much of that costs the system no RAM.

use super::listing::DriverId;
use super::{DeviceKind, Heap};

/// A heap as the driver describes it. Sizes are in bytes.
#[derive(Debug, Clone)]
pub struct RawHeap {
    pub size: u64,
    pub device_local: bool,
    /// Whether ordinary buffers can be put on it, and whether the host can then write to them.
    pub usable: bool,
    pub mappable: bool,
    pub budget: Option<Budget>,
}

impl RawHeap {
    /// A device's own heap, of which only the size is known.
    pub fn local(size: u64) -> Self {
        Self { size, device_local: true, usable: true, mappable: false, budget: None }
    }

    pub fn free(&self) -> u64 {
        self.budget.map_or(self.size, |budget| budget.limit.min(self.size).saturating_sub(budget.used))
    }
}

/// This process's share of a heap. Drivers have reported limits past the heap's size, and counts that wrapped.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub limit: u64,
    pub used: u64,
}

/// What the operating system tells of the RAM that firmware set aside for an integrated GPU.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CarveOut {
    #[default]
    Unknown,
    /// This many bytes of it are free.
    #[cfg_attr(not(any(linux, test)), expect(dead_code, reason = "only Linux says so"))]
    Free(u64),
    /// Heaps can borrow at most this many bytes from the system, so whatever more they hold is carve-out.
    #[cfg_attr(not(any(windows, test)), expect(dead_code, reason = "Linux lets heaps exceed the RAM behind them"))]
    Beyond(u64),
    /// Whatever a GPU of any kind holds lies outside the memory that this process can have, as in a browser.
    All,
}

pub fn describe(raw: &[RawHeap], kind: DeviceKind, driver: DriverId, carve_out: CarveOut) -> Vec<Heap> {
    let mut heaps: Vec<Heap> = raw.iter().map(shared_heap).collect();
    let mut undealt = match kind {
        _ if carve_out == CarveOut::All => u64::MAX,
        DeviceKind::Discrete => u64::MAX,
        DeviceKind::Integrated => free_carve_out(&heaps, driver, carve_out),
        DeviceKind::Virtual | DeviceKind::Software => 0,
    };
    for heap in heaps.iter_mut().filter(|heap| heap.device_local) {
        heap.dedicated = heap.free.min(undealt);
        undealt -= heap.dedicated;
    }
    heaps
}

/// The heap with none of it counted as dedicated.
fn shared_heap(raw: &RawHeap) -> Heap {
    let RawHeap { size, device_local, mappable, .. } = *raw;
    Heap { size, free: if raw.usable { raw.free() } else { 0 }, dedicated: 0, device_local, mappable }
}

/// The most of an integrated GPU's device-local heaps that is known to be carve-out.
fn free_carve_out(heaps: &[Heap], driver: DriverId, carve_out: CarveOut) -> u64 {
    let from_amd = matches!(driver, DriverId::Amd | DriverId::Amdvlk);
    match carve_out {
        CarveOut::Free(bytes) => bytes,
        _ if !from_amd => 0,
        _ if !is_split_by_rule(heaps) => u64::MAX,
        CarveOut::Beyond(ram) => heaps.iter().fold(0u64, |sum, heap| sum.saturating_add(heap.free)).saturating_sub(ram),
        CarveOut::Unknown | CarveOut::All => 0,
    }
}

/// Some drivers add carve-out and shared memory together, and call two thirds of the sum device-local.
fn is_split_by_rule(heaps: &[Heap]) -> bool {
    match heaps {
        [local, other] | [other, local] if local.device_local && !other.device_local => {
            (local.size / 2).abs_diff(other.size) <= other.size / 1000
        }
        _ => false,
    }
}

/// The layouts follow reports at vulkan.gpuinfo.org (CC BY 4.0).
#[cfg(test)]
mod tests {
    use DeviceKind::*;

    use super::*;

    const MIB: u64 = 1 << 20;
    const AMD: DriverId = DriverId::Amd;
    const RADV: DriverId = DriverId::Radv;

    fn own(mib: u64) -> RawHeap {
        RawHeap::local(mib * MIB)
    }

    fn system(mib: u64) -> RawHeap {
        RawHeap { device_local: false, ..own(mib) }
    }

    fn amd_with_window(local: u64, shared: u64) -> Vec<RawHeap> {
        vec![own(local), system(shared), own(256)]
    }

    fn amd_pair(shared: u64, local: u64) -> Vec<RawHeap> {
        vec![system(shared), own(local)]
    }

    #[test]
    fn only_memory_that_the_system_lacks_is_dedicated() {
        let (unknown, sysfs, ram) = (CarveOut::Unknown, |n| CarveOut::Free(n * MIB), |n| CarveOut::Beyond(n * MIB));
        let (amdvlk, dozen) = (DriverId::Amdvlk, DriverId::Dozen);
        let (intel, nvidia) = (DriverId::Intel, DriverId::Nvidia);
        let other = DriverId::Other(0);
        let one = |mib| vec![own(mib)];
        let rtx = vec![own(7957), system(8141), own(214)];
        #[rustfmt::skip]
        let cases = [
            ("680M, 16 GiB", Integrated, AMD, amd_with_window(16128, 15970), ram(16000), vec![16128, 0, 256]),
            ("680M, 512 MiB", Integrated, AMD, amd_with_window(256, 15721), ram(31442), vec![256, 0, 256]),
            ("780M, Windows, split", Integrated, AMD, amd_pair(2678, 5356), ram(15556), vec![0, 0]),
            ("Strix Halo, Windows, split", Integrated, AMD, amd_pair(38113, 76216), ram(65178), vec![0, 49151]),
            ("780M, AMDVLK", Integrated, amdvlk, amd_pair(31044, 2048), unknown, vec![0, 2048]),
            ("780M, AMDVLK, sysfs", Integrated, amdvlk, amd_pair(31044, 2048), sysfs(1500), vec![0, 1500]),
            ("780M, AMDVLK, split", Integrated, amdvlk, amd_pair(2678, 5356), unknown, vec![0, 0]),
            ("680M, RADV", Integrated, RADV, amd_pair(5395, 10790), unknown, vec![0, 0]),
            ("Steam Deck, RADV, sysfs", Integrated, RADV, amd_pair(3051, 6101), sysfs(900), vec![0, 900]),
            ("Strix Halo, RADV, sysfs", Integrated, RADV, amd_pair(42863, 85729), sysfs(98304), vec![0, 85729]),
            ("one carve-out, two heaps", Integrated, amdvlk, amd_with_window(768, 8192), sysfs(800), vec![768, 0, 32]),
            ("780M, Dozen", Integrated, dozen, one(15982), ram(15556), vec![0]),
            ("Iris Xe", Integrated, intel, one(8034), ram(16068), vec![0]),
            ("7900 XTX, RADV", Discrete, RADV, amd_pair(31700, 24560), sysfs(1), vec![0, 24560]),
            ("RTX 4060, small BAR", Discrete, nvidia, rtx, unknown, vec![7957, 0, 214]),
            ("llvmpipe", Software, other, one(32018), unknown, vec![0]),
            ("M1, Metal", Integrated, other, one(10922), unknown, vec![0]),
            ("a browser's", Virtual, other, one(6000), CarveOut::All, vec![6000]),
            ("protected only", Discrete, other, vec![RawHeap { usable: false, ..own(64) }], unknown, vec![0]),
        ];
        for (name, kind, driver, raw, carve_out, expected) in cases {
            let heaps = describe(&raw, kind, driver, carve_out);
            assert_eq!(heaps.iter().map(|heap| heap.dedicated / MIB).collect::<Vec<_>>(), expected, "{name}");
        }
    }

    #[test]
    fn free_memory_stays_within_the_heap() {
        for (name, size, limit, used, expected) in [
            ("partly used", 8000, 7000, 500, 6500),
            ("a budget past the heap", 38_868_971_888, 50_206_003_200, 1000, 38_868_970_888),
            ("a budget that wrapped", 16 * MIB, 0xffff_ffff_e5dd_3000, 0, 16 * MIB),
            ("more used than allowed", 268_435_456, 268_435_456, 274_067_456, 0),
            ("a count that wrapped", 256 * MIB, 256 * MIB, u64::MAX - 4095, 0),
        ] {
            let raw = RawHeap { size, budget: Some(Budget { limit, used }), ..own(0) };
            let heap = describe(&[raw], Discrete, RADV, CarveOut::Unknown)[0];
            assert_eq!((heap.free, heap.dedicated), (expected, expected), "{name}");
        }
    }
}
