//! Why Vulkan lacks a card on Linux. Each card is followed from the kernel up to its Vulkan driver.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use super::{Card, Evidence, Finding, Problem};
use crate::device::ids::Vendor;
use crate::platform::System;

const NVIDIA_NODE: &str = "/dev/nvidiactl";

/// Where the loader looks for drivers' manifests, unless variables add to them.
const MANIFEST_DIRECTORIES: [&str; 6] = [
    "/etc/vulkan/icd.d",
    "/etc/xdg/vulkan/icd.d",
    "/usr/share/vulkan/icd.d",
    "/usr/local/etc/vulkan/icd.d",
    "/usr/local/share/vulkan/icd.d",
    "/run/opengl-driver/share/vulkan/icd.d",
];

const LIBRARY_DIRECTORIES: [&str; 6] = [
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/nvidia/lib64",
    "/run/opengl-driver/lib",
];

pub(super) fn examine(system: &System, evidence: &Evidence) -> Vec<Finding> {
    let exam = Exam { system, evidence, in_container: system.in_container() };
    let mut findings = Vec::new();
    if !evidence.has_loader {
        let fix = "install libvulkan1 (Debian, Ubuntu), vulkan-loader (Fedora) or vulkan-icd-loader (Arch)";
        findings.push(Finding::fault(Problem::NoLoader, "the Vulkan loader (libvulkan.so.1) is not installed", fix));
    }
    if system.in_wsl() {
        findings.extend((!evidence.has_hardware()).then(|| exam.wsl()));
        return findings;
    }

    let suspects = exam.suspects();
    for suspect in &suspects {
        findings.extend(exam.follow(suspect));
    }
    if suspects.is_empty() && !evidence.has_hardware() {
        findings.extend(exam.without_suspects());
    }
    findings
}

/// A GPU that seems to be there, and that Vulkan does not offer.
struct Suspect<'a> {
    vendor: Vendor,
    /// The card, or `None` when only its maker's device node gives it away.
    card: Option<&'a Card>,
}

impl Suspect<'_> {
    fn label(&self) -> String {
        self.card.map_or_else(|| format!("{} GPU", self.vendor.name()), Card::label)
    }

    /// NVIDIA's own driver has its own nodes and libraries. Every other is Mesa's, or works like it.
    fn uses_nvidias_driver(&self) -> bool {
        let kernel_driver = self.card.and_then(|card| card.kernel_driver.as_deref());
        self.vendor == Vendor::Nvidia && kernel_driver.is_none_or(|driver| driver == "nvidia")
    }
}

struct Exam<'a> {
    system: &'a System,
    evidence: &'a Evidence<'a>,
    in_container: bool,
}

impl Exam<'_> {
    fn suspects(&self) -> Vec<Suspect<'_>> {
        let mut suspects: Vec<_> =
            self.evidence.missing_cards().map(|(vendor, card)| Suspect { vendor, card: Some(card) }).collect();
        for (vendor, node) in [(Vendor::Amd, "/dev/kfd"), (Vendor::Nvidia, NVIDIA_NODE)] {
            let offered = self.evidence.devices.iter().any(|device| Vendor::from_id(device.vendor_id) == Some(vendor));
            if self.system.exists(node) && !offered && suspects.iter().all(|suspect| suspect.vendor != vendor) {
                suspects.push(Suspect { vendor, card: None });
            }
        }
        suspects
    }

    /// What is wrong below Vulkan and what is wrong with the driver, so that one round of fixes is enough.
    fn follow(&self, suspect: &Suspect) -> Vec<Finding> {
        if let Some(finding) = suspect.card.and_then(|card| self.kernel_driver(suspect.vendor, card)) {
            return vec![finding];
        }
        let (node, driver) = match suspect.uses_nvidias_driver() {
            true => (self.nvidia_node(suspect), self.nvidia_driver()),
            false => (self.render_node(suspect), self.mesa_driver(suspect.vendor)),
        };
        match node {
            // A card that was withheld on purpose needs no driver; NVIDIA's arrives with the card.
            Some(node) if node.problem == Problem::NoDeviceNode => {
                let needs_driver = !self.evidence.has_hardware() && !suspect.uses_nvidias_driver();
                [node].into_iter().chain(driver.filter(|_| needs_driver)).collect()
            }
            None if driver.is_none() && self.evidence.has_loader => {
                let cause = format!("the Vulkan driver does not offer the {}", suspect.label());
                let fix = "update the driver and restart; VK_LOADER_DEBUG=error,warn shows why a driver fails to load";
                vec![Finding::fault(Problem::NotOffered, cause, fix)]
            }
            node => node.into_iter().chain(driver).collect(),
        }
    }

    fn kernel_driver(&self, vendor: Vendor, card: &Card) -> Option<Finding> {
        let label = card.label();
        match card.kernel_driver.as_deref() {
            Some(driver @ ("vfio-pci" | "pci-stub")) => {
                let cause = format!("{driver} holds the {label} for virtual machines");
                let finding = Finding::fault(Problem::Reserved, cause, "bind it to its own driver to use it here");
                Some(finding.warning_if(self.evidence.has_hardware()))
            }
            Some("radeon") => Some(Finding::fault(
                Problem::NoKernelDriver,
                format!("the {label} is on the radeon kernel driver, which has no Vulkan"),
                "if it is a GCN card, boot with radeon.si_support=0 amdgpu.si_support=1 radeon.cik_support=0 \
                 amdgpu.cik_support=1",
            )),
            Some(_) => None,
            None => {
                let fix = match vendor {
                    Vendor::Amd => "install linux-firmware, load amdgpu, and see dmesg for why it failed",
                    Vendor::Intel => "install linux-firmware, load i915 or xe, and see dmesg for why it failed",
                    Vendor::Nvidia => {
                        "install NVIDIA's driver and restart; under Secure Boot its module must be signed"
                    }
                };
                Some(Finding::fault(Problem::NoKernelDriver, format!("the {label} has no kernel driver"), fix))
            }
        }
    }

    fn render_node(&self, suspect: &Suspect) -> Option<Finding> {
        let present = self.system.render_nodes();
        if present.is_empty() && suspect.vendor == Vendor::Amd && self.system.exists("/dev/kfd") {
            let cause = "/dev/kfd is there without /dev/dri, which is what Vulkan uses";
            return Some(Finding::fault(Problem::KfdWithoutDri, cause, self.how_to_get("/dev/dri")));
        }
        if present.is_empty() {
            return Some(self.absent("/dev/dri", suspect));
        }
        match suspect.card.and_then(|card| self.system.render_node(card.pci_address?)) {
            Some(node) if present.contains(&node) => self.refusal(&node),
            Some(node) => Some(self.absent(&node, suspect)),
            None => present.iter().find_map(|node| self.refusal(node)),
        }
    }

    fn nvidia_node(&self, suspect: &Suspect) -> Option<Finding> {
        if !self.system.exists(NVIDIA_NODE) {
            return Some(self.absent(NVIDIA_NODE, suspect));
        }
        // All cards share that node. Each has its own too, and a container may be given only some.
        let own = suspect.card.and_then(|card| {
            let about = self.system.read(&format!("/proc/driver/nvidia/gpus/{}/information", card.pci_address?))?;
            let minor: u32 = about.lines().find_map(|line| line.strip_prefix("Device Minor:"))?.trim().parse().ok()?;
            Some(format!("/dev/nvidia{minor}"))
        });
        let sibling_works = self.evidence.devices.iter().any(|device| device.vendor_id == Vendor::Nvidia as u32);
        self.refusal(NVIDIA_NODE).or_else(|| match own {
            Some(node) if self.system.exists(&node) => self.refusal(&node),
            Some(node) => Some(self.absent(&node, suspect)),
            None => (self.in_container && sibling_works).then(|| self.absent("/dev/nvidia*", suspect)),
        })
    }

    fn absent(&self, node: &str, suspect: &Suspect) -> Finding {
        let cause = match self.in_container {
            true => format!("this container was not given {node} for the {}", suspect.label()),
            false => format!("there is no {node} for the {}", suspect.label()),
        };
        // A container sees the host's whole bus, and is often meant to have only part of it.
        Finding::fault(Problem::NoDeviceNode, cause, self.how_to_get(node))
            .warning_if(self.in_container && self.evidence.has_hardware())
    }

    fn how_to_get(&self, node: &str) -> String {
        match (self.in_container, node.starts_with("/dev/nvidia")) {
            (true, true) => "start the container with --gpus all -e NVIDIA_DRIVER_CAPABILITIES=all".into(),
            (true, false) => format!("start the container with --device {node}"),
            (false, true) => "run nvidia-modprobe, or nvidia-smi as root, to create it".into(),
            (false, false) => "boot without nomodeset and see dmesg; in a sandbox, allow it /dev/dri".into(),
        }
    }

    fn refusal(&self, node: &str) -> Option<Finding> {
        const ACCESS_DENIED: i32 = 13;
        let error = self.system.try_open(node).err()?;
        let group = self.system.path(node).metadata().map(|metadata| metadata.gid());
        let (cause, fix) = match group {
            // The group is given by number, since a group's name means another group, or none, inside a container.
            Ok(group) if error.raw_os_error() == Some(ACCESS_DENIED) => (
                format!("this user may not open {node}, which belongs to group {group}"),
                match self.in_container {
                    true => format!("start the container with --group-add {group} (Kubernetes: supplementalGroups)"),
                    false => format!("run sudo usermod -aG {group} $USER, then log in again"),
                },
            ),
            _ if error.kind() == ErrorKind::PermissionDenied => (
                format!("a device policy forbids opening {node}"),
                format!("pass it with --device {node} and not as a volume; for a service, set DeviceAllow={node}"),
            ),
            _ => (format!("{node} cannot be opened: {error}"), "see dmesg for what the kernel driver says".into()),
        };
        Some(Finding::fault(Problem::NodeRefused, cause, fix))
    }

    fn mesa_driver(&self, vendor: Vendor) -> Option<Finding> {
        let (manifests, arch_package): (&[&str], _) = match vendor {
            Vendor::Amd => (&["radeon", "amd"], "vulkan-radeon"),
            Vendor::Intel => (&["intel"], "vulkan-intel"),
            Vendor::Nvidia => (&["nouveau"], "vulkan-nouveau"),
        };
        self.evidence.restricted_drivers().or_else(|| {
            let cause = format!("no Vulkan driver for {} cards is installed", vendor.name());
            let fix = format!("install mesa-vulkan-drivers (Debian, Ubuntu, Fedora) or {arch_package} (Arch)");
            (!self.has_manifest(manifests)).then(|| Finding::fault(Problem::NoDriver, cause, fix))
        })
    }

    fn nvidia_driver(&self) -> Option<Finding> {
        if self.in_container && !self.has_library("libGLX_nvidia.so.0") {
            return Some(Finding::fault(
                Problem::NvidiaGraphicsCapability,
                "this container lacks NVIDIA's graphics capability, which Vulkan needs",
                "start it with -e NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics",
            ));
        }
        if let Some(finding) = self.evidence.restricted_drivers() {
            return Some(finding);
        }
        if !self.has_manifest(&["nvidia"]) {
            let fix = match self.in_container {
                true => "mount the host's nvidia_icd.json into /etc/vulkan/icd.d",
                false => "install the graphics part of NVIDIA's driver, which headless packages leave out",
            };
            let cause = "NVIDIA's Vulkan driver (nvidia_icd.json) is not installed";
            return Some(Finding::fault(Problem::NoDriver, cause, fix));
        }
        let missing: Vec<_> =
            ["libEGL.so.1", "libXext.so.6"].into_iter().filter(|name| !self.has_library(name)).collect();
        (!missing.is_empty()).then(|| {
            let cause = format!("NVIDIA's Vulkan driver cannot load without {}", missing.join(" and "));
            let fix = "install libegl1 and libxext6 (Debian, Ubuntu), or libglvnd-egl and libXext (Fedora)";
            Finding::fault(Problem::MissingLibrary, cause, fix)
        })
    }

    fn has_manifest(&self, drivers: &[&str]) -> bool {
        let mut names = MANIFEST_DIRECTORIES.iter().flat_map(|directory| self.system.names(directory));
        names.any(|name| drivers.iter().any(|driver| name.contains(driver)))
    }

    fn has_library(&self, name: &str) -> bool {
        LIBRARY_DIRECTORIES.iter().any(|directory| self.system.exists(&format!("{directory}/{name}")))
    }

    fn wsl(&self) -> Finding {
        let (cause, other_way) = match self.system.exists("/dev/dxg") {
            true => ("WSL has no Vulkan driver for the GPU", "install a Mesa built with the dzn driver"),
            false => ("WSL's GPU node /dev/dxg is absent", "use WSL 2, and give a container --device /dev/dxg"),
        };
        Finding::fault(Problem::WslWithoutDriver, cause, format!("run the Windows build of onecopy, or {other_way}"))
    }

    /// The findings when there is no hardware device, and no card of a known maker to follow.
    fn without_suspects(&self) -> Vec<Finding> {
        let nodes = self.system.render_nodes();
        if !nodes.is_empty() {
            let refusals = nodes.iter().filter_map(|node| self.refusal(node));
            return refusals.chain(self.evidence.restricted_drivers()).collect();
        }
        let pass_it = "start the container with --device /dev/dri (AMD, Intel) or --gpus all (NVIDIA)";
        let no_gpu = |fix| Finding::fault(Problem::NoGpu, "no GPU was found on this machine", fix);
        vec![match (self.in_container, &self.evidence.cards) {
            (true, None) => Finding::fault(Problem::NoDeviceNode, "this container was not given /dev/dri", pass_it),
            (true, Some(_)) => no_gpu(format!("models run on the CPU; if the host has a GPU, {pass_it}")),
            (false, _) => no_gpu("models run on the CPU; if there is a GPU, check that the firmware enables it".into()),
        }]
    }
}
