//! What is remembered about one device under one driver: two files that can be lost or damaged without harm.
//!
//! `<key>.json` has the tuning. `<key>.pipelines` has a version, a checksum and the driver's compiled pipelines. The
//! key covers the device, the driver's version and the kernels' source, so a change to any of them starts afresh.
//! Writers take turns by `<key>.lock`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::device::DeviceInfo;
use crate::gpu::lower::styles::Styles;

const VERSION: u64 = 1;
/// A file of more bytes than this is dropped and begun again. A model's pipelines take about 1 MiB.
const MAX_BYTES: u64 = 64 << 20;

/// What loads that lost their device had learnt and could not save, by [`Store::path`] and [`Record::device`].
static UNSAVED: Mutex<BTreeMap<(Option<PathBuf>, String), Record>> = Mutex::new(BTreeMap::new());

/// A hash that is the same in every run of one build. Another build may differ, which only loses what was remembered.
pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    version: u64,
    /// The device's description, for a person who opens the file.
    device: String,
    /// The fastest styles, by the digest of a model's kernels.
    styles: BTreeMap<String, Styles>,
    /// The digests of the kernels that have passed their check.
    passed: BTreeSet<String>,
    /// The digests of the kernels whose compiling lost the device.
    broken: BTreeSet<String>,
    /// By name, the variants whose last try has not come to a good end.
    #[serde(default)]
    suspects: BTreeMap<String, Suspicion>,
}

/// A try also goes unfinished when its process is killed, so a suspicion passes: after a day, and after eight times as
/// long for each further strike.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Suspicion {
    /// How many tries did not finish.
    strikes: u32,
    /// When the last try began, in seconds since 1970, or 0 if that one finished.
    since: u64,
}

impl Suspicion {
    fn holds_at(self, now: u64) -> bool {
        let days = 8_u64.saturating_pow(self.strikes.saturating_sub(1));
        self.since != 0 && now.abs_diff(self.since) < days.saturating_mul(24 * 60 * 60)
    }
}

impl Record {
    /// The record at `path`, or an empty one if there is no sound record for `device`.
    fn stored(path: Option<&Path>, device: &str) -> Self {
        let stored = read(path, "json").and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok());
        let sound = stored.filter(|record| record.version == VERSION && record.device == device);
        sound.unwrap_or(Self { version: VERSION, device: device.to_owned(), ..Self::default() })
    }
}

pub struct Store {
    /// The files' path without its extension, or `None` if nothing is to be kept.
    path: Option<PathBuf>,
    record: Record,
    changed: bool,
}

impl Store {
    pub fn open(folder: Option<&Path>, info: &DeviceInfo) -> Self {
        let device = format!("{}, {} {}", info.name, info.driver.name, info.driver.version);
        let subgroups = info.features.subgroups.map(|sizes| (sizes.min, sizes.max));
        let key = digest(&(&device, info.vendor_id, info.device_id, subgroups, onecopy_shaders::recipe()));
        let path = folder.map(|folder| folder.join(name(key)));
        let mut record = Record::stored(path.as_deref(), &device);
        if let Some(unsaved) = UNSAVED.lock().unwrap_or_else(PoisonError::into_inner).get(&(path.clone(), device)) {
            record.broken.extend(unsaved.broken.clone());
            record.suspects.extend(unsaved.suspects.clone());
        }
        Self { record, path, changed: false }
    }

    pub fn styles(&self, model: u64) -> Option<Styles> {
        self.record.styles.get(&name(model)).copied()
    }

    pub fn set_styles(&mut self, model: u64, styles: Styles) {
        self.changed |= self.record.styles.insert(name(model), styles) != Some(styles);
    }

    pub fn has_passed(&self, kernels: u64) -> bool {
        self.record.passed.contains(&name(kernels))
    }

    pub fn set_passed(&mut self, kernels: u64) {
        self.changed |= self.record.passed.insert(name(kernels));
    }

    pub fn has_broken(&self, kernels: u64) -> bool {
        self.record.broken.contains(&name(kernels))
    }

    pub fn set_broken(&mut self, kernels: u64) {
        self.changed |= self.record.broken.insert(name(kernels));
    }

    /// When `variant` was last tried, if it is to be avoided.
    pub fn suspected_since(&self, variant: &str) -> Option<u64> {
        self.record.suspects.get(variant).filter(|suspicion| suspicion.holds_at(now())).map(|held| held.since)
    }

    /// Puts a strike against `variant` on disk at once, where it outlives a crash of the process or of the machine.
    pub fn suspect(&mut self, variant: &str) {
        let strikes = self.record.suspects.get(variant).map_or(0, |earlier| earlier.strikes).saturating_add(1);
        self.change_suspects(|suspects| _ = suspects.insert(variant.to_owned(), Suspicion { strikes, since: now() }));
    }

    /// Takes back the last strike. Earlier ones still count, since other kernels of that name may be the ones that fail.
    pub fn acquit(&mut self, variant: &str) {
        let strikes = self.record.suspects.get(variant).map_or(0, |held| held.strikes.saturating_sub(1));
        self.change_suspects(|suspects| match strikes {
            0 => _ = suspects.remove(variant),
            _ => _ = suspects.insert(variant.to_owned(), Suspicion { strikes, since: 0 }),
        });
    }

    /// A folder that cannot be written fails [`Self::save`] too, which reports it.
    fn change_suspects(&mut self, change: impl Fn(&mut BTreeMap<String, Suspicion>)) {
        change(&mut self.record.suspects);
        self.changed = true;
        let _ = self.write(None, |record| change(&mut record.suspects));
    }

    /// Keeps the record for this process's next load, after a loss of the device that could not be saved.
    pub fn keep_in_memory(&self) {
        let mut unsaved = UNSAVED.lock().unwrap_or_else(PoisonError::into_inner);
        unsaved.insert((self.path.clone(), self.record.device.clone()), self.record.clone());
    }

    /// The driver's data, if it is exactly as it was saved: a driver may crash on anything else.
    pub fn pipelines(&self) -> Option<Vec<u8>> {
        let bytes = read(self.path.as_deref(), "pipelines")?;
        let (header, data) = bytes.split_at_checked(16)?;
        (header == pipelines_header(data)).then(|| data.to_vec())
    }

    /// Writes both files if anything new was learnt, and tells whether they have it all. A failure costs only time.
    pub fn save(&self, pipelines: impl FnOnce() -> Option<Vec<u8>>) -> io::Result<bool> {
        if self.changed && self.path.is_some() {
            self.write(pipelines(), |_| ())?;
        }
        Ok(self.path.is_some())
    }

    /// Another process may have learnt something meanwhile, so ours is added to what is stored. Its suspects stay as
    /// they are, but for `change`.
    fn write(&self, pipelines: Option<Vec<u8>>, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        let Some(path) = self.path.as_deref() else { return Ok(()) };
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let lock = fs::File::create(path.with_extension("lock"))?;
        lock.lock()?;
        if let Some(data) = pipelines {
            replace(path, "pipelines", &[pipelines_header(&data), data].concat())?;
        }
        let mut record = Record::stored(Some(path), &self.record.device);
        record.styles.extend(self.record.styles.clone());
        record.passed.extend(self.record.passed.clone());
        record.broken.extend(self.record.broken.clone());
        change(&mut record);
        replace(path, "json", &serde_json::to_vec_pretty(&record)?)
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

fn name(digest: u64) -> String {
    format!("{digest:016x}")
}

fn pipelines_header(data: &[u8]) -> Vec<u8> {
    [VERSION.to_le_bytes(), digest(&data).to_le_bytes()].concat()
}

fn read(path: Option<&Path>, extension: &str) -> Option<Vec<u8>> {
    let path = path?.with_extension(extension);
    let size = path.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_BYTES)?.len();
    let mut bytes = Vec::new();
    fs::File::open(path).ok()?.take(size).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Replaces a file by renaming, so that a reader never sees half a file. The lock is held, so the next writer reuses
/// what a kill leaves.
fn replace(path: &Path, extension: &str, bytes: &[u8]) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let written = fs::File::create(&partial).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_data()));
    written.and_then(|()| fs::rename(&partial, path.with_extension(extension))).inspect_err(|_| {
        let _ = fs::remove_file(&partial);
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::lower::styles::{MatVecStyle, MatmulStyle};

    /// The files are as the first release wrote them.
    #[test]
    fn version_1_opens_whole_and_is_added_to() {
        let folder = tempfile::tempdir().unwrap();
        let (path, pipelines) = (folder.path().join("key"), include_bytes!("v1/tuning.pipelines"));
        fs::write(path.with_extension("json"), include_str!("v1/tuning.json")).unwrap();
        fs::write(path.with_extension("pipelines"), pipelines).unwrap();
        let device = "llvmpipe (LLVM 23.1.1, 256 bits), llvmpipe Mesa 26.2.3 (LLVM 23.1.1)";
        let open = || Store { record: Record::stored(Some(&path), device), path: Some(path.clone()), changed: false };
        open().suspect("int8 matmul");
        let store = open();
        let styles = Styles::with_prefill(MatVecStyle::Whole, MatmulStyle::Narrow);
        assert_eq!((store.styles(0x967d_b18f_a167_624f), store.record.passed.len()), (Some(styles), 10));
        assert!(store.has_passed(0x1916_bdf4_e492_13a0) && store.suspected_since("int8 matmul").is_some());
        assert_eq!(store.pipelines().as_deref(), Some(&pipelines[16..]));
    }

    #[test]
    fn a_pass_between_two_failures_does_not_shorten_the_second_suspicion() {
        let mut store = Store { record: Record::default(), path: None, changed: false };
        store.suspect("cooperative matrices");
        store.suspect("cooperative matrices");
        store.acquit("cooperative matrices");
        assert_eq!(store.suspected_since("cooperative matrices"), None);
        store.suspect("cooperative matrices");
        assert!(store.record.suspects["cooperative matrices"].holds_at(now() + 7 * 24 * 3600));
    }

    #[test]
    fn a_suspicion_passes_later_with_each_strike() {
        let holds = |strikes, hours: u64| Suspicion { strikes, since: 1 << 30 }.holds_at((1 << 30) + hours * 3600);
        assert_eq!([holds(1, 23), holds(1, 25), holds(2, 7 * 24), holds(2, 9 * 24)], [true, false, true, false]);
        assert!(holds(u32::MAX, 1 << 20));
    }
}
