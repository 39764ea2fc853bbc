//! What Linux says through `/dev`, `/sys` and `/proc`.

mod memory;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::heaps::CarveOut;
use super::listing::CardFacts;
use super::{Card, PciAddress};

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// The system's files. Paths given to it are absolute, and are looked up under its root.
pub struct System {
    root: PathBuf,
    /// Only opening a device node tells whether it may be opened: modes, ACLs and control groups all have a say.
    open: fn(&Path) -> io::Result<()>,
}

impl System {
    pub fn real() -> Self {
        Self { root: "/".into(), open: |path| File::options().read(true).write(true).open(path).map(drop) }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub fn exists(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    pub fn try_open(&self, path: &str) -> io::Result<()> {
        (self.open)(&self.path(path))
    }

    /// Mount points and process names need not be UTF-8, and must not cost us the rest of their file.
    pub fn read(&self, path: &str) -> Option<String> {
        fs::read(self.path(path)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The sorted names in a directory; none if it cannot be read.
    pub fn names(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).into_iter().flatten().flatten();
        let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    fn decimal(&self, path: &str) -> Option<u64> {
        self.read(path)?.trim().parse().ok()
    }

    fn hexadecimal(&self, path: &str) -> Option<u64> {
        u64::from_str_radix(self.read(path)?.trim().trim_start_matches("0x"), 16).ok()
    }

    /// Whether this process is known to have neither `CAP_PERFMON` nor `CAP_SYS_ADMIN`, which includes it.
    fn is_unprivileged(&self) -> bool {
        let status = self.read("/proc/self/status").unwrap_or_default();
        let effective =
            status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        effective.is_some_and(|bits| bits & (1 << 38 | 1 << 21) == 0)
    }

    /// Only amdgpu has a card's files.
    pub fn card_facts(&self, address: Option<PciAddress>) -> CardFacts {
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
    pub fn cards(&self) -> Option<Vec<Card>> {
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
    pub fn render_node(&self, address: PciAddress) -> Option<String> {
        self.render_nodes_named_in(&format!("{PCI_DEVICES}/{address}/drm")).into_iter().next()
    }

    /// The paths of the render nodes that are present.
    pub fn render_nodes(&self) -> Vec<String> {
        self.render_nodes_named_in("/dev/dri")
    }

    fn render_nodes_named_in(&self, directory: &str) -> Vec<String> {
        let names = self.names(directory).into_iter().filter(|name| name.starts_with("renderD"));
        names.map(|name| format!("/dev/dri/{name}")).collect()
    }

    pub fn in_container(&self) -> bool {
        // Kubernetes leaves no marker, but its root is an overlay.
        ["/.dockerenv", "/run/.containerenv", "/run/systemd/container"].iter().any(|marker| self.exists(marker))
            || self.mounts().iter().any(|mount| mount.point == "/" && mount.kind == "overlay")
    }

    pub fn in_wsl(&self) -> bool {
        let release = self.read("/proc/sys/kernel/osrelease").unwrap_or_default();
        self.exists("/dev/dxg") || release.to_lowercase().contains("microsoft")
    }

    fn mounts(&self) -> Vec<Mount> {
        let mount = |line: &str| {
            let (place, source) = line.split_once(" - ")?;
            let (mut place, mut source) = (place.split(' ').skip(3).map(unescape), source.split(' ').map(String::from));
            Some(Mount { root: place.next()?, point: place.next()?, kind: source.next()?, options: source.nth(1)? })
        };
        self.read("/proc/self/mountinfo").unwrap_or_default().lines().filter_map(mount).collect()
    }
}

/// A line of `mountinfo`: the directory `root` of a file system appears at `point`.
struct Mount {
    root: String,
    point: String,
    kind: String,
    options: String,
}

fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

#[cfg(test)]
pub mod tests {
    use tempfile::TempDir;

    use super::*;

    /// A system made of these lines: `path`, `path = contents` with `|` for a line break, or `path -> target`.
    /// A node refuses to open if it holds an error's number. The files last as long as the directory is kept.
    pub fn fake(tree: &str) -> (System, TempDir) {
        let directory = TempDir::new().unwrap();
        let open = |path: &Path| match fs::read_to_string(path)?.trim().parse() {
            Ok(number) => Err(io::Error::from_raw_os_error(number)),
            Err(_) => Ok(()),
        };
        let system = System { root: directory.path().into(), open };
        for line in tree.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (name, rest) = line.split_once(' ').unwrap_or((line, "= "));
            let path = system.path(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match rest.strip_prefix("-> ") {
                Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
                None => fs::write(path, rest[2..].replace('|', "\n") + "\n").unwrap(),
            }
        }
        (system, directory)
    }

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
