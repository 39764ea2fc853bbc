//! What Windows says of the cards on the PCI bus.

use super::diagnosis::windows::card;
use super::heaps::CarveOut;
use super::listing::CardFacts;
use super::{Card, PciAddress};
use crate::platform::System;

impl System {
    pub(super) fn card_facts(&self, _: Option<PciAddress>) -> CardFacts {
        let carve_out = self.host_memory().map_or(CarveOut::Unknown, |memory| CarveOut::Beyond(memory.total));
        CardFacts { carve_out, ..CardFacts::default() }
    }

    /// The display controllers on the PCI bus, with a driver or not, or `None` if the bus cannot be seen.
    pub(super) fn cards(&self) -> Option<Vec<Card>> {
        let devices = self.pci_devices()?.into_iter();
        Some(devices.filter_map(|device| card(&device.instance_id, &device.compatible_ids, device.service)).collect())
    }
}
