//! What Linux's `/sys` and `/dev` say of the cards on the PCI bus.

use std::fs;

use super::heaps::CarveOut;
use super::listing::CardFacts;
use super::{Card, PciAddress};
use crate::platform::System;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

impl System {
    /// What the kernel says of the card at `address`. Only amdgpu has the files for its memory and its id.
    pub(super) fn card_facts(&self, address: Option<PciAddress>) -> CardFacts {
        let Some(address) = address else { return CardFacts::default() };
        let file = |name| format!("{PCI_DEVICES}/{address}/{name}");
        let vram = self.decimal(&file("mem_info_vram_total")).zip(self.decimal(&file("mem_info_vram_used")));
        CardFacts {
            carve_out: vram.map_or(CarveOut::Unknown, |(total, used)| CarveOut::Free(total.saturating_sub(used))),
            rocm_id: self.hexadecimal(&file("unique_id")).filter(|&id| id != 0).map(|id| format!("GPU-{id:016x}")),
            is_unprivileged: self.is_unprivileged(),
        }
    }

    /// The display controllers on the PCI bus, or `None` if the bus cannot be seen.
    pub(super) fn cards(&self) -> Option<Vec<Card>> {
        const DISPLAY_CLASS: u64 = 3;
        let card = |name: &String| {
            let number = |file| self.hexadecimal(&format!("{PCI_DEVICES}/{name}/{file}"));
            number("class").filter(|class| class >> 16 == DISPLAY_CLASS)?;
            let driver = fs::read_link(self.path(&format!("{PCI_DEVICES}/{name}/driver"))).ok();
            Some(Card {
                pci_address: PciAddress::parse(name),
                vendor_id: number("vendor")?.try_into().ok()?,
                device_id: number("device")?.try_into().ok()?,
                kernel_driver: driver.and_then(|link| Some(link.file_name()?.to_str()?.to_owned())),
                device: None,
            })
        };
        let names = self.names(PCI_DEVICES);
        (!names.is_empty()).then(|| names.iter().filter_map(card).collect())
    }

    /// The path of the node through which a card computes, as the kernel names it. The node may be absent.
    pub(super) fn render_node(&self, address: PciAddress) -> Option<String> {
        self.render_nodes_named_in(&format!("{PCI_DEVICES}/{address}/drm")).into_iter().next()
    }

    /// The paths of the render nodes that are present.
    pub(super) fn render_nodes(&self) -> Vec<String> {
        self.render_nodes_named_in("/dev/dri")
    }

    fn render_nodes_named_in(&self, directory: &str) -> Vec<String> {
        let names = self.names(directory).into_iter().filter(|name| name.starts_with("renderD"));
        names.map(|name| format!("/dev/dri/{name}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::linux::tests::fake;

    #[test]
    fn amdgpu_tells_the_carve_out_and_rocms_id() {
        let (system, _files) = fake(
            "/sys/bus/pci/devices/0000:64:00.0/mem_info_vram_total = 17179869184
             /sys/bus/pci/devices/0000:64:00.0/mem_info_vram_used = 179869184
             /sys/bus/pci/devices/0000:64:00.0/unique_id = 0b2c1a9f8d3e6f7a
             /sys/bus/pci/devices/0000:65:00.0/unique_id = 0000000000000000",
        );
        let expected = CardFacts {
            carve_out: CarveOut::Free(17_000_000_000),
            rocm_id: Some("GPU-0b2c1a9f8d3e6f7a".into()),
            is_unprivileged: false,
        };
        assert_eq!(system.card_facts(PciAddress::parse("64:00.0")), expected);
        assert_eq!(system.card_facts(PciAddress::parse("65:00.0")), CardFacts::default());
    }
}
