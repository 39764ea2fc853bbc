//! From wgpu's list of devices to ours: each card once, the best first.

use super::heaps::{self, CarveOut, RawHeap};
use super::{DeviceInfo, DeviceKind, Driver, Features, PciAddress, Uuid};

/// What one driver says of one device.
#[derive(Debug, Clone)]
pub struct Report {
    /// Its place in Vulkan's own list, if it is Vulkan's.
    pub vulkan_index: Option<usize>,
    pub name: String,
    pub kind: DeviceKind,
    pub vendor_id: u32,
    pub device_id: u32,
    pub driver_id: DriverId,
    pub driver_name: String,
    pub driver_version: String,
    pub conformant: bool,
    pub pci_address: Option<PciAddress>,
    pub uuid: Option<Uuid>,
    /// Windows's id for the adapter, on which all drivers agree.
    pub luid: Option<[u8; 8]>,
    pub compute_units: Option<u32>,
    pub features: Features,
    pub heaps: Vec<RawHeap>,
}

/// The Vulkan drivers whose habits matter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(any(vulkan, test)), expect(dead_code, reason = "only Vulkan names its drivers"))]
pub enum DriverId {
    Amd,
    Amdvlk,
    Radv,
    Nvidia,
    Nvk,
    /// Intel's driver for Windows.
    Intel,
    Anv,
    Dozen,
    MoltenVk,
    /// Vulkan's number for any other, or 0 if there is none.
    Other(i32),
}

/// What the operating system knows of a card and Vulkan does not.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CardFacts {
    pub carve_out: CarveOut,
    pub rocm_id: Option<String>,
    /// Whether this process lacks `CAP_PERFMON`, without which Linux may tell Intel's driver that no VRAM is in use.
    pub is_unprivileged: bool,
}

/// The devices in order, each with the place in `reports` of the driver through which to use it.
pub fn list(reports: &[Report], facts: impl Fn(Option<PciAddress>) -> CardFacts) -> Vec<(usize, DeviceInfo)> {
    let mut cards: Vec<Vec<usize>> = Vec::new();
    for (at, report) in reports.iter().enumerate() {
        match cards.iter_mut().find(|card| card.iter().any(|&other| reports[other].is_same_card(report))) {
            Some(card) => card.push(at),
            None => cards.push(vec![at]),
        }
    }
    for card in &mut cards {
        card.sort_by_key(|&at| reports[at].driver_rank());
    }
    // The sort is stable: cards of one kind stay in Vulkan's order, which the user's system settings can change.
    cards.sort_by_key(|card| reports[card[0]].kind);

    let entry = |(index, card): (usize, &Vec<usize>)| {
        let offers: Vec<&Report> = card.iter().map(|&at| &reports[at]).collect();
        (card[0], describe(index, &offers, &facts))
    };
    cards.iter().enumerate().map(entry).collect()
}

/// Describes one card. `offers` are its reports, the best driver's first.
fn describe(index: usize, offers: &[&Report], facts: impl Fn(Option<PciAddress>) -> CardFacts) -> DeviceInfo {
    let best = offers[0];
    let pci_address = offers.iter().find_map(|offer| offer.address());
    let CardFacts { carve_out, rocm_id, is_unprivileged } = facts(pci_address);
    let others = offers.iter().filter(|offer| offer.driver_id != best.driver_id);
    DeviceInfo {
        index,
        name: printable(&best.name),
        kind: best.kind,
        heaps: heaps::describe(&best.heaps, best.kind, best.driver_id, carve_out),
        reports_budget: best.heaps.iter().all(|heap| heap.budget.is_some())
            && !(is_unprivileged && best.shows_no_use_of_intel_vram()),
        vendor_id: best.vendor_id,
        device_id: best.device_id,
        driver: Driver {
            name: best.familiar_driver_name(),
            version: printable(&best.driver_version),
            translates: best.translates(),
            conformant: best.conformant,
        },
        other_drivers: others.map(|offer| offer.familiar_driver_name()).collect(),
        vulkan_indices: offers.iter().filter_map(|offer| offer.vulkan_index).collect(),
        pci_address,
        uuid: best.uuid,
        rocm_id,
        compute_units: best.compute_units,
        features: best.features.clone(),
    }
}

fn printable(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

impl Report {
    fn address(&self) -> Option<PciAddress> {
        // AMD's Windows driver lacks the extension that gives addresses.
        let in_uuid = self.uuid.filter(|_| self.driver_id == DriverId::Amd);
        self.pci_address.or(in_uuid.and_then(PciAddress::from_amd_uuid))
    }

    fn is_same_card(&self, other: &Self) -> bool {
        let same_uuid = self.uuid.is_some() && self.uuid == other.uuid;
        if let (Some(ours), Some(theirs)) = (self.address(), other.address()) {
            // One driver with two ids at one address has divided the card, and each part has its own memory.
            return ours == theirs && (self.driver_id != other.driver_id || self.uuid == other.uuid);
        }
        // Translating drivers derive the UUID from the model, so twins share it.
        (self.luid.is_some() && self.luid == other.luid) || (same_uuid && !self.translates() && !other.translates())
    }

    /// ANV's budget is nine tenths of what is free. Newer kernels tell every process what is used.
    fn shows_no_use_of_intel_vram(&self) -> bool {
        let shows_none = |heap: &RawHeap| heap.budget.is_some_and(|budget| budget.limit >= heap.size / 100 * 89);
        (self.driver_id, self.kind) == (DriverId::Anv, DeviceKind::Discrete)
            && self.heaps.iter().filter(|heap| heap.device_local).all(shows_none)
    }

    fn translates(&self) -> bool {
        matches!(self.driver_id, DriverId::Dozen | DriverId::MoltenVk)
    }

    /// Ranks the drivers that offer one card. Lower is better.
    fn driver_rank(&self) -> u8 {
        match self.driver_id {
            _ if self.translates() => 2,
            DriverId::Amdvlk | DriverId::Amd | DriverId::Nvk => 1,
            _ => 0,
        }
    }

    fn familiar_driver_name(&self) -> String {
        printable(match self.driver_id {
            DriverId::Radv => "RADV",
            DriverId::Amdvlk => "AMDVLK",
            DriverId::Amd => "AMD",
            DriverId::Nvidia => "NVIDIA",
            DriverId::Anv => "ANV",
            DriverId::Intel => "Intel",
            DriverId::Dozen => "Dozen",
            _ => &self.driver_name,
        })
    }
}

#[cfg(test)]
mod tests {
    use DeviceKind::*;

    use super::*;

    const RADV: DriverId = DriverId::Radv;
    const AMDVLK: DriverId = DriverId::Amdvlk;
    const NVIDIA: DriverId = DriverId::Nvidia;
    const INTEL: DriverId = DriverId::Intel;
    const DOZEN: DriverId = DriverId::Dozen;
    const MOLTEN: DriverId = DriverId::MoltenVk;

    /// A bus, UUID or LUID of 0 is one that the driver does not give.
    fn card(driver_id: DriverId, bus: u32, uuid: u8, luid: u8) -> Report {
        Report {
            vulkan_index: Some(0),
            name: "card".into(),
            kind: Discrete,
            vendor_id: 0,
            device_id: 0,
            driver_id,
            driver_name: "driver".into(),
            driver_version: "1".into(),
            conformant: true,
            pci_address: PciAddress::new(0, bus, 0, 0),
            uuid: Uuid::new([uuid; 16]),
            luid: (luid != 0).then_some([luid; 8]),
            compute_units: None,
            features: Features::default(),
            heaps: vec![RawHeap::local(8 << 30)],
        }
    }

    fn kept(reports: &[Report]) -> Vec<usize> {
        list(reports, |_| CardFacts::default()).into_iter().map(|(report, _)| report).collect()
    }

    #[test]
    fn kind_alone_decides_the_order() {
        let mut reports: Vec<Report> = (1..=5).map(|bus| card(RADV, bus, bus as u8, 0)).collect();
        for (report, kind) in reports.iter_mut().zip([Software, Integrated, Discrete, Virtual, Discrete]) {
            report.kind = kind;
        }
        reports[1].heaps[0].size = 96 << 30;
        reports[4].heaps[0].size = 24 << 30;
        assert_eq!(kept(&reports), [2, 4, 1, 3, 0]);
    }

    #[test]
    fn a_card_is_listed_once_and_twins_twice() {
        for (name, reports, expected) in [
            ("AMDVLK and RADV", vec![card(AMDVLK, 3, 1, 0), card(RADV, 3, 2, 0)], vec![1]),
            ("NVK and NVIDIA", vec![card(DriverId::Nvk, 1, 1, 0), card(NVIDIA, 1, 2, 0)], vec![1]),
            ("Dozen and a native driver", vec![card(DOZEN, 0, 1, 7), card(NVIDIA, 1, 2, 7)], vec![1]),
            ("Intel's driver twice", vec![card(INTEL, 0, 1, 7), card(INTEL, 0, 1, 8)], vec![0]),
            ("twins", vec![card(NVIDIA, 1, 1, 0), card(NVIDIA, 2, 2, 0)], vec![0, 1]),
            ("twins with one UUID", vec![card(RADV, 1, 1, 0), card(RADV, 2, 1, 0)], vec![0, 1]),
            ("twins under MoltenVK", vec![card(MOLTEN, 0, 1, 0), card(MOLTEN, 0, 1, 0)], vec![0, 1]),
            ("twins under Dozen", vec![card(DOZEN, 0, 1, 7), card(DOZEN, 0, 1, 8)], vec![0, 1]),
            ("twins without ids", vec![card(INTEL, 0, 0, 0), card(INTEL, 0, 0, 0)], vec![0, 1]),
            ("a divided card", vec![card(NVIDIA, 1, 1, 0), card(NVIDIA, 1, 2, 0)], vec![0, 1]),
            (
                "twins under two drivers",
                vec![card(AMDVLK, 3, 3, 0), card(AMDVLK, 4, 4, 0), card(RADV, 4, 4, 0), card(RADV, 3, 3, 0)],
                vec![3, 2],
            ),
        ] {
            assert_eq!(kept(&reports), expected, "{name}");
        }
    }

    #[test]
    fn a_merged_card_keeps_what_each_source_knows() {
        let best =
            Report { vulkan_index: Some(2), name: "Radeon\x1b[2J\n".into(), kind: Integrated, ..card(RADV, 0, 3, 0) };
        let facts = |address: Option<PciAddress>| CardFacts {
            carve_out: CarveOut::Free(512),
            rocm_id: address.map(|address| format!("at {address}")),
            is_unprivileged: false,
        };
        let [(_, info)] = &list(&[card(AMDVLK, 3, 3, 0), best], facts)[..] else { panic!("not one card") };
        assert_eq!((info.name.as_str(), info.driver.name.as_str()), ("Radeon [2J", "RADV"));
        assert_eq!((&info.other_drivers, &info.vulkan_indices), (&vec!["AMDVLK".to_string()], &vec![2, 0]));
        assert_eq!((info.rocm_id.as_deref(), info.heaps[0].dedicated), (Some("at 0000:03:00.0"), 512));
        assert!(!info.reports_budget);
    }

    #[test]
    fn intels_use_of_vram_is_not_known_without_the_privilege() {
        let is_known = |driver, kind, percent: u64, is_unprivileged| {
            let mut report = Report { kind, ..card(driver, 3, 3, 0) };
            report.heaps[0].size = 12 << 30;
            report.heaps[0].budget = Some(heaps::Budget { limit: (12 << 30) / 100 * percent, used: 0 });
            list(&[report], |_| CardFacts { is_unprivileged, ..CardFacts::default() })[0].1.reports_budget
        };
        let anv = DriverId::Anv;
        assert!(!is_known(anv, Discrete, 90, true));
        assert!(is_known(anv, Discrete, 90, false) && is_known(anv, Discrete, 60, true));
        assert!(is_known(anv, Integrated, 90, true) && is_known(RADV, Discrete, 90, true));
    }
}
