//! What Linux says through `/dev`, `/sys` and `/proc`.

mod memory;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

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

    /// Reads a file as text. It is lossy, since mount points and process names need not be UTF-8.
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

    pub fn decimal(&self, path: &str) -> Option<u64> {
        self.read(path)?.trim().parse().ok()
    }

    pub fn hexadecimal(&self, path: &str) -> Option<u64> {
        u64::from_str_radix(self.read(path)?.trim().trim_start_matches("0x"), 16).ok()
    }

    /// Whether this process is known to have neither `CAP_PERFMON` nor `CAP_SYS_ADMIN`, which includes it.
    pub fn is_unprivileged(&self) -> bool {
        let status = self.read("/proc/self/status").unwrap_or_default();
        let effective =
            status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        effective.is_some_and(|bits| bits & (1 << 38 | 1 << 21) == 0)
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
}
