//! What somebody else needs to know to repeat a run. It has no folder's, user's or machine's name.

use std::env::consts::ARCH;
use std::path::{Path, is_separator};

use serde::Serialize;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

#[derive(Clone, Serialize)]
pub struct Provenance {
    pub version: &'static str,
    pub command: String,
    pub system: String,
    pub processor: Option<String>,
    pub host_bytes: Option<u64>,
}

impl Provenance {
    pub fn of_this_run() -> Self {
        let arguments = std::env::args_os().skip(1).map(|word| without_folders(&word.to_string_lossy()));
        let command = Vec::from_iter(["onecopy".into()].into_iter().chain(arguments.map(quoted))).join(" ");
        let parts = [System::long_os_version().ok(), System::kernel_long_version().ok(), Some(ARCH.into())];
        let system = Vec::from_iter(parts.into_iter().flatten()).join(", ");
        let machine = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let cpus = machine.as_ref().map(System::cpus).unwrap_or_default();
        let processor = cpus.first().map(|cpu| format!("{}, {} threads", cpu.brand().trim(), cpus.len()));
        let host_bytes = onecopy::device::host_memory().ok().map(|memory| memory.total);
        Self { version: env!("CARGO_PKG_VERSION"), command, system, processor, host_bytes }
    }
}

/// An argument with each path cut to its file's name. `owner/repo` is in no folder that exists, and stays.
fn without_folders(word: &str) -> String {
    let name = |text: &str| {
        let (folder, name) = text.rsplit_once(is_separator)?;
        (Path::new(text).is_absolute() || Path::new(folder).is_dir()).then(|| name.to_owned())
    };
    match name(word) {
        Some(name) if Path::new(word).exists() => name,
        _ => word.split_inclusive([',', '=']).map(|part| name(part).unwrap_or_else(|| part.to_owned())).collect(),
    }
}

/// A shell needs no quotes around a list or a flag with its value.
fn quoted(word: String) -> String {
    let is_plain = |word: &str| shlex::try_quote(word).is_ok_and(|quoted| quoted == word);
    if is_plain(&word.replace([',', '='], "_")) {
        word
    } else {
        shlex::try_quote(&word).unwrap_or_default().into_owned()
    }
}
