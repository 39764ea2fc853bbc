//! Why Vulkan lacks a card on Windows, where one package brings the kernel driver, the Vulkan driver and the loader.

use super::{Card, Evidence, Finding, Problem};

/// The card with this instance id, such as `PCI\VEN_10DE&DEV_28A0&…`, unless it is no display controller.
pub fn card(instance_id: &str, compatible_ids: &str, service: Option<String>) -> Option<Card> {
    let id = |key| u32::from_str_radix(instance_id.to_ascii_uppercase().split_once(key)?.1.get(..4)?, 16).ok();
    compatible_ids.to_ascii_uppercase().contains("CC_03").then_some(Card {
        pci_address: None,
        vendor_id: id("VEN_")?,
        device_id: id("DEV_")?,
        kernel_driver: service,
        device: None,
    })
}

pub(super) fn examine(evidence: &Evidence) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !evidence.has_loader {
        let fix = "install the graphics driver from the GPU's maker, which includes it";
        findings.push(Finding::fault(Problem::NoLoader, "the Vulkan loader (vulkan-1.dll) is not installed", fix));
    }
    for device in evidence.devices.iter().filter(|device| device.vulkan_indices.is_empty()) {
        let cause =
            format!("{} runs on Direct3D 12, with fewer kernels, because Vulkan does not offer it", device.name);
        let finding =
            Finding::fault(Problem::UnprovenDriver, cause, "install the graphics driver from the GPU's maker");
        findings.push(evidence.restricted_drivers().unwrap_or(finding.warning_if(true)));
    }
    for (vendor, card) in evidence.missing_cards() {
        let (maker, label) = (vendor.name(), card.label());
        // BasicDisplay is what Windows falls back on to show a desktop.
        if card.kernel_driver.as_ref().is_none_or(|service| service.eq_ignore_ascii_case("BasicDisplay")) {
            let fix = format!("install {maker}'s graphics driver");
            findings.push(Finding::fault(Problem::NoKernelDriver, format!("the {label} has no driver"), fix));
        } else if evidence.has_loader {
            let fix = format!("check that Device Manager shows it enabled and working, then update {maker}'s driver");
            let unexplained = Finding::fault(Problem::NotOffered, format!("Vulkan does not offer the {label}"), fix);
            findings.push(evidence.restricted_drivers().unwrap_or(unexplained));
        }
    }
    if !evidence.has_hardware() && evidence.cards.is_some() && evidence.missing_cards().next().is_none() {
        let fix = "models run on the CPU; if there is a GPU, check that Device Manager shows it";
        findings.push(Finding::fault(Problem::NoGpu, "no GPU was found on this machine", fix));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{DeviceInfo, DeviceKind, Visibility};

    fn rtx(service: Option<&str>) -> Card {
        let id = r"PCI\VEN_10DE&DEV_28A0&SUBSYS_0B9D1028&REV_A1\4&2A3F9C1&0&0008";
        card(id, "PCI\\VEN_10DE&CC_030200\0PCI\\CC_0302", service.map(String::from)).unwrap()
    }

    #[test]
    fn only_display_controllers_are_cards() {
        assert_eq!(rtx(None).label(), "NVIDIA card 10de:28a0");
        assert_eq!(card(r"PCI\VEN_10DE&DEV_22BE", r"PCI\CC_0403", None), None);
    }

    #[test]
    fn a_missing_card_is_explained() {
        let example = DeviceInfo::example("RTX 4060", DeviceKind::Discrete, Vec::new());
        let offered = [DeviceInfo { vendor_id: 0x10de, device_id: 0x28a0, ..example }];
        let direct3d = [DeviceInfo { vulkan_indices: Vec::new(), ..offered[0].clone() }];
        let working = || rtx(Some("nvlddmkm"));
        for (cards, devices, has_loader, expected) in [
            (vec![working()], &offered[..], true, &[][..]),
            (vec![working(), working()], &offered, true, &[Problem::NotOffered]),
            (vec![working()], &direct3d, true, &[Problem::UnprovenDriver]),
            (vec![working()], &[], false, &[Problem::NoLoader]),
            (vec![rtx(Some("BasicDisplay"))], &[], false, &[Problem::NoKernelDriver, Problem::NoLoader]),
            (vec![rtx(None)], &[], true, &[Problem::NoKernelDriver]),
            (vec![], &[], true, &[Problem::NoGpu]),
        ] {
            let visibility = Visibility::default();
            let evidence = Evidence::new(devices, &visibility, Some(cards), has_loader);
            let findings = examine(&evidence);
            let problems: Vec<_> = evidence.conclude(findings).findings.iter().map(|found| found.problem).collect();
            assert_eq!(problems, expected);
        }
    }
}
