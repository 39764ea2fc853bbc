//! How much RAM this process may use, under the kernel's count and its control groups' limits.

use std::path::Path;

use super::{Mount, System};
use crate::platform::HostMemory;
use crate::{Error, Result};

/// The names that one version of control groups gives to things.
struct Dialect {
    file_system: &'static str,
    /// The controller's name in `/proc/self/cgroup` and the mount's options. Version 2 has one hierarchy, with no name.
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The entries of `memory.stat` that count file cache, which is charged as used but is given up on demand.
    reclaimable: [&'static str; 2],
}

const DIALECTS: [Dialect; 2] = [
    Dialect {
        file_system: "cgroup",
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_active_file", "total_inactive_file"],
    },
    Dialect {
        file_system: "cgroup2",
        controller: "",
        // Past `memory.high` a process is not killed, but is slowed to a crawl.
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: ["active_file", "inactive_file"],
    },
];

impl System {
    pub fn host_memory(&self) -> Result<HostMemory> {
        let unknown = |cause: &str| Error::UnknownMemory(format!("{cause}; check that /proc and /sys are mounted"));
        let meminfo = self.read("/proc/meminfo").ok_or_else(|| unknown("/proc/meminfo cannot be read"))?;
        let figure = |key| kibibytes(&meminfo, key).ok_or_else(|| unknown(&format!("/proc/meminfo has no {key}")));
        let ram = figure("MemTotal")?;
        let mut memory = HostMemory { total: ram, available: figure("MemAvailable")? };

        let mounts = self.mounts();
        for dialect in &DIALECTS {
            for group in self.groups(dialect, &mounts) {
                let stat = self.read(&format!("{group}/memory.stat")).unwrap_or_default();
                let own_limits = dialect.limits.iter().filter_map(|file| self.decimal(&format!("{group}/{file}")));
                // Version 1 also tells the limit of ancestors that a container cannot see.
                let limits = own_limits.chain(value(&stat, "hierarchical_memory_limit"));
                let Some(limit) = limits.min().filter(|&limit| limit < ram) else { continue };

                let usage = format!("{group}/{}", dialect.usage);
                let used = self.decimal(&usage).ok_or_else(|| unknown(&format!("{usage:?} cannot be read")))?;
                let held =
                    dialect.reclaimable.iter().filter_map(|key| value(&stat, key)).fold(used, u64::saturating_sub);
                memory.total = memory.total.min(limit);
                memory.available = memory.available.min(limit.saturating_sub(held));
            }
        }
        Ok(memory)
    }

    pub fn peak_resident_bytes(&self) -> Option<u64> {
        kibibytes(&self.read("/proc/self/status")?, "VmHWM")
    }

    /// The directories of this process's control group and of each ancestor that is in view.
    fn groups(&self, dialect: &Dialect, mounts: &[Mount]) -> Vec<String> {
        let names_controller = |list: &str| list.split(',').any(|name| name == dialect.controller);
        let memberships = self.read("/proc/self/cgroup").unwrap_or_default();
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            names_controller(controllers).then_some(Path::new(path))
        });
        let Some(own) = own else { return Vec::new() };

        let mut groups = Vec::new();
        for mount in mounts.iter().filter(|mount| mount.kind == dialect.file_system) {
            // A container often has only its own part of the hierarchy mounted.
            let Ok(below) = own.strip_prefix(&mount.root) else { continue };
            if !below.starts_with("..") && (dialect.controller.is_empty() || names_controller(&mount.options)) {
                groups.extend(below.ancestors().map(|group| Path::new(&mount.point).join(group).display().to_string()));
            }
        }
        groups
    }
}

/// The number on the line that starts with `key`, as in `key 12` or `key: 12 kB`.
fn value(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.trim_end_matches(':') == key).then(|| words.next()?.parse().ok())?
    })
}

fn kibibytes(text: &str, key: &str) -> Option<u64> {
    value(text, key)?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::super::tests::fake;

    const MEMINFO: &str = "/proc/meminfo = MemTotal:   1000 kB|MemFree:   10 kB|MemAvailable:   800 kB";
    const V2: &str = "/proc/self/mountinfo = 30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw
                      /proc/self/cgroup = 0::/pod/app";
    /// As Docker mounts it: the container's own group is the top of what it sees.
    const V1: &str = r"
        /proc/self/mountinfo = 40 36 0:36 /docker/a\134x2db /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory
        /proc/self/cgroup = 5:cpu,cpuacct:/|4:memory:/docker/a\x2db|0::/";

    #[test]
    fn the_tightest_limit_wins_and_file_cache_is_available() {
        for (name, version, files, expected) in [
            ("no control groups", "", "", (1_024_000, 819_200)),
            ("no limit", V2, "/sys/fs/cgroup/pod/app/memory.max = max", (1_024_000, 819_200)),
            (
                "a group full of file cache",
                V2,
                "/sys/fs/cgroup/pod/app/memory.max = 500000
                 /sys/fs/cgroup/pod/app/memory.current = 490000
                 /sys/fs/cgroup/pod/app/memory.stat = file 450000|shmem 50000|inactive_file 300000|active_file 100000",
                (500_000, 410_000),
            ),
            (
                "an ancestor that siblings fill",
                V2,
                "/sys/fs/cgroup/pod/app/memory.max = 500000
                 /sys/fs/cgroup/pod/app/memory.current = 0
                 /sys/fs/cgroup/pod/memory.max = 600000
                 /sys/fs/cgroup/pod/memory.current = 550000",
                (500_000, 50_000),
            ),
            (
                "past the soft limit",
                V2,
                "/sys/fs/cgroup/memory.max = max
                 /sys/fs/cgroup/memory.high = 300000
                 /sys/fs/cgroup/memory.current = 310000",
                (300_000, 0),
            ),
            (
                "a machine fuller than the group",
                V2,
                "/sys/fs/cgroup/pod/memory.max = 1000000
                 /sys/fs/cgroup/pod/memory.current = 1000",
                (1_000_000, 819_200),
            ),
            ("no limit", V1, "/sys/fs/cgroup/memory/memory.limit_in_bytes = 9223372036854771712", (1_024_000, 819_200)),
            (
                "a container's limit",
                V1,
                "/sys/fs/cgroup/memory/memory.limit_in_bytes = 400000
                 /sys/fs/cgroup/memory/memory.usage_in_bytes = 300000
                 /sys/fs/cgroup/memory/memory.stat = inactive_file 1|total_inactive_file 150000|total_active_file 50000",
                (400_000, 300_000),
            ),
            (
                "an ancestor out of view",
                V1,
                "/sys/fs/cgroup/memory/memory.limit_in_bytes = 9223372036854771712
                 /sys/fs/cgroup/memory/memory.usage_in_bytes = 100000
                 /sys/fs/cgroup/memory/memory.stat = hierarchical_memory_limit 700000",
                (700_000, 600_000),
            ),
        ] {
            let (system, _files) = fake(&[MEMINFO, version, files].join("\n"));
            let memory = system.host_memory().unwrap();
            assert_eq!((memory.total, memory.available), expected, "{name}");
        }
    }

    #[test]
    fn what_cannot_be_known_is_an_error() {
        for (tree, cause) in [
            (String::new(), "/proc/meminfo cannot be read"),
            ("/proc/meminfo = MemTotal: 1000 kB|MemFree: 10 kB".into(), "has no MemAvailable"),
            ([MEMINFO, V2, "/sys/fs/cgroup/pod/memory.max = 5000"].join("\n"), "pod/memory.current\" cannot be read"),
        ] {
            let message = fake(&tree).0.host_memory().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn the_peak_is_the_high_water_mark() {
        let (system, _files) = fake("/proc/self/status = VmPeak:\t 900 kB|VmHWM:\t 300 kB|VmRSS:\t 200 kB");
        assert_eq!(system.peak_resident_bytes(), Some(307_200));
        assert_eq!(fake("").0.peak_resident_bytes(), None);
    }
}
