//! Why a GPU cannot be used, and what to do about it.

#![cfg_attr(not(vulkan), allow(dead_code, reason = "most evidence is of Vulkan and the PCI bus"))]

#[cfg(linux)]
mod linux;
#[cfg(all(test, linux))]
mod tests;
#[cfg(any(windows, test))]
pub(super) mod windows;

use serde::Serialize;

use super::ids::Vendor;
use crate::device::{DeviceInfo, PciAddress, Visibility};
use crate::platform::System;

/// What stands between this machine's GPUs and their use.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The display controllers on the PCI bus, or `None` if the bus cannot be seen.
    pub cards: Option<Vec<Card>>,
    /// Faults, then warnings; each in the order in which to deal with them.
    pub findings: Vec<Finding>,
}

/// A display controller on the PCI bus.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Card {
    /// Its address on the bus, which is not known on Windows.
    pub pci_address: Option<PciAddress>,
    /// Its maker's PCI id.
    pub vendor_id: u32,
    /// The maker's id for the model.
    pub device_id: u32,
    /// The kernel driver that has taken it.
    pub kernel_driver: Option<String>,
    /// Its index in the list of devices, if Vulkan offers it.
    pub device: Option<usize>,
}

/// One thing that is wrong.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What kind of thing it is, for programs.
    pub problem: Problem,
    /// A clause that says what is wrong, for people.
    pub cause: String,
    /// A clause that says what to do.
    pub fix: String,
}

/// How much a finding matters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// A GPU that should work does not, or there is none to use.
    Fault,
    /// It may be meant, or costs only speed.
    Warning,
}

/// The kinds of finding, from the hardware upward.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Problem {
    /// The machine shows no sign of a GPU.
    NoGpu,
    /// A card is set aside for virtual machines.
    Reserved,
    /// No kernel driver has taken a card.
    NoKernelDriver,
    /// ROCm's device node is there, and Vulkan's is not.
    KfdWithoutDri,
    /// A card's device node is absent, as in a container that was not given it.
    NoDeviceNode,
    /// This user may not open a card's device node.
    NodeRefused,
    /// WSL has no Vulkan driver for the host's GPU.
    WslWithoutDriver,
    /// A container has NVIDIA's compute libraries and not its graphics ones.
    NvidiaGraphicsCapability,
    /// The Vulkan loader is not installed.
    NoLoader,
    /// A variable tells the loader to use only certain drivers.
    DriversRestricted,
    /// A card's Vulkan driver is not installed.
    NoDriver,
    /// A library that a Vulkan driver needs is not installed.
    MissingLibrary,
    /// Everything seems to be there, yet Vulkan does not offer the card.
    NotOffered,
    /// Vulkan offers only a device that runs on the CPU.
    SoftwareOnly,
    /// A variable hides a device.
    Hidden,
    /// A variable is set that nothing reads.
    MisspeltVariable,
    /// A device is used through a driver that translates to another API, or is not certified.
    UnprovenDriver,
}

impl Diagnosis {
    /// The cause of the first fault, if there is a fault.
    pub fn leading_cause(&self) -> Option<&str> {
        self.findings.iter().find(|finding| finding.severity == Severity::Fault).map(|finding| finding.cause.as_str())
    }
}

impl Card {
    /// Its maker, ids and address, such as `AMD card 1002:1681 at 0000:64:00.0`.
    pub fn label(&self) -> String {
        let maker = self.vendor().map_or("display", Vendor::name);
        let place = self.pci_address.map(|address| format!(" at {address}")).unwrap_or_default();
        format!("{maker} card {:04x}:{:04x}{place}", self.vendor_id, self.device_id)
    }

    fn vendor(&self) -> Option<Vendor> {
        Vendor::from_id(self.vendor_id)
    }
}

impl Finding {
    fn fault(problem: Problem, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { severity: Severity::Fault, problem, cause: cause.into(), fix: fix.into() }
    }

    fn warning_if(self, harmless: bool) -> Self {
        if harmless { Self { severity: Severity::Warning, ..self } } else { self }
    }
}

/// Compares `devices`, which are those of [`gpus`](super::gpus), with what the operating system has.
///
/// If no hardware GPU is visible, there is at least one fault.
pub fn diagnose(devices: &[DeviceInfo], visibility: &Visibility) -> Diagnosis {
    let system = System::real();
    let has_loader = cfg_select! {
        vulkan => devices.iter().any(|device| !device.vulkan_indices.is_empty()) || super::backend::has_loader(),
        _ => false,
    };
    let evidence = Evidence::new(devices, visibility, system.cards(), has_loader);
    let findings = cfg_select! {
        linux => linux::examine(&system, &evidence),
        windows => windows::examine(&evidence),
        _ => Vec::from_iter(evidence.without_vulkan()),
    };
    evidence.conclude(findings)
}

/// What is known on every operating system.
struct Evidence<'a> {
    devices: &'a [DeviceInfo],
    visibility: &'a Visibility,
    cards: Option<Vec<Card>>,
    has_loader: bool,
}

impl<'a> Evidence<'a> {
    fn new(
        devices: &'a [DeviceInfo],
        visibility: &'a Visibility,
        mut cards: Option<Vec<Card>>,
        has_loader: bool,
    ) -> Self {
        let mut unmatched: Vec<&DeviceInfo> = devices.iter().filter(|device| device.is_hardware()).collect();
        for card in cards.iter_mut().flatten() {
            let found = unmatched.iter().position(|device| match (card.pci_address, device.pci_address) {
                (Some(ours), Some(theirs)) => ours == theirs,
                _ => (card.vendor_id, card.device_id) == (device.vendor_id, device.device_id),
            });
            card.device = found.map(|at| unmatched.remove(at).index);
        }
        Self { devices, visibility, cards, has_loader }
    }

    fn has_hardware(&self) -> bool {
        self.devices.iter().any(DeviceInfo::is_hardware)
    }

    /// The cards that Vulkan should offer and does not. Other makers' are servers' consoles and emulated screens.
    fn missing_cards(&self) -> impl Iterator<Item = (Vendor, &Card)> {
        self.cards.iter().flatten().filter(|card| card.device.is_none()).filter_map(|card| Some((card.vendor()?, card)))
    }

    fn restricted_drivers(&self) -> Option<Finding> {
        let variable = self.visibility.loader_variable?;
        let cause = format!("{variable} limits which Vulkan drivers are loaded");
        let finding = Finding::fault(Problem::DriversRestricted, cause, format!("unset {variable}"));
        Some(finding.warning_if(self.has_hardware()))
    }

    /// On Apple's systems and in browsers there is no driver to install.
    #[cfg(not(vulkan))]
    fn without_vulkan(&self) -> Option<Finding> {
        let (cause, fix) = match cfg!(browser) {
            true => ("a browser lists no GPU", "open a device with wgpu, and give it to Gpu::adopt"),
            false => ("Metal offers no GPU", "models run on the CPU; in a virtual machine, turn on its graphics"),
        };
        (!self.has_hardware()).then(|| Finding::fault(Problem::NoGpu, cause, fix))
    }

    /// Adds what holds on every system to what was found on this one.
    fn conclude(self, mut findings: Vec<Finding>) -> Diagnosis {
        if !self.has_hardware() && findings.iter().all(|finding| finding.severity != Severity::Fault) {
            let fix = "install the Vulkan driver for this machine's GPU";
            findings.push(match self.devices {
                [] => Finding::fault(Problem::NoDriver, "no Vulkan driver offers a device", fix),
                _ => Finding::fault(Problem::SoftwareOnly, "Vulkan offers only a software device", fix),
            });
        }

        let hidden = self.visibility.hidden(self.devices);
        let hiding = |device: &DeviceInfo| hidden.iter().find(|hidden| hidden.index == device.index);
        let hardware = || self.devices.iter().filter(|device| device.is_hardware());
        let one_is_left = hardware().any(|device| hiding(device).is_none());
        for device in hardware() {
            if let Some(hidden) = hiding(device) {
                let fix = format!("unset {} to use it", hidden.variable);
                findings.push(Finding::fault(Problem::Hidden, &hidden.notice, fix).warning_if(one_is_left));
            }
            findings.extend(unproven_driver(device));
        }
        if let Some((cause, fix)) = self.visibility.misspelling() {
            findings.push(Finding::fault(Problem::MisspeltVariable, cause, fix).warning_if(true));
        }

        // Several cards often share one cause.
        let mut distinct: Vec<Finding> = Vec::new();
        for finding in findings {
            if !distinct.contains(&finding) {
                distinct.push(finding);
            }
        }
        distinct.sort_by_key(|finding| (finding.severity, finding.problem));
        Diagnosis { cards: self.cards, findings: distinct }
    }
}

fn unproven_driver(device: &DeviceInfo) -> Option<Finding> {
    let (flaw, fix) = if device.driver.translates {
        ("translates Vulkan to another API", "use the card's own driver; under WSL, run the Windows build")
    } else if !device.driver.conformant {
        ("is not certified for it", "update the driver if results look wrong")
    } else {
        return None;
    };
    let cause = format!("{} runs on {}, which {flaw}", device.name, device.driver.name);
    Some(Finding::fault(Problem::UnprovenDriver, cause, fix).warning_if(true))
}
