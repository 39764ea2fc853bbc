//! Remembers how fast each device reads weights in decode. A GPU's figure is in `<key>.bandwidth` in the tuning folder,
//! and so is the CPU's, for each number of threads. They can be lost without harm.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Options;
use crate::device::Gpu;
use crate::gpu::digest;
use crate::platform::physical_cores;

const VERSION: u64 = 1;
/// A figure may be from a moment when the device was busy, so it is not kept for good.
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// What this process has measured, by the device's description.
static MEASURED: Mutex<BTreeMap<String, f64>> = Mutex::new(BTreeMap::new());

#[derive(Serialize, Deserialize)]
struct Record {
    version: u64,
    device: String,
    bytes_per_second: f64,
}

/// The place of one device's figure.
pub struct Bandwidth {
    device: String,
    path: Option<PathBuf>,
}

impl Bandwidth {
    /// With no `gpu`, it is the CPU's.
    pub fn of(gpu: Option<&Gpu>, options: &Options) -> Self {
        let device = match gpu.map(Gpu::info) {
            Some(info) => format!("{}, {} {}, {:?}", info.name, info.driver.name, info.driver.version, info.uuid),
            None => format!("CPU, {} threads", options.threads.unwrap_or_else(physical_cores)),
        };
        let name = format!("{:016x}.bandwidth", digest(&(&device, env!("CARGO_PKG_VERSION"))));
        Self { device, path: options.tuning_folder.as_ref().map(|folder| folder.join(name)) }
    }

    /// The bytes a second, if they have been measured.
    pub fn get(&self) -> Option<f64> {
        let stored = || {
            let path = self.path.as_ref()?;
            let about = path.metadata().ok().filter(|about| about.is_file() && about.len() < 4096)?;
            about.modified().ok()?.elapsed().ok().filter(|age| *age < LIFETIME)?;
            let record: Record = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
            let is_sound = record.version == VERSION && record.device == self.device && record.bytes_per_second > 0.0;
            is_sound.then_some(record.bytes_per_second)
        };
        let measured = MEASURED.lock().unwrap_or_else(PoisonError::into_inner).get(&self.device).copied();
        measured.or_else(stored)
    }

    /// A file that cannot be written, or only in part, costs the next process a measurement.
    pub fn set(self, bytes_per_second: f64) {
        MEASURED.lock().unwrap_or_else(PoisonError::into_inner).insert(self.device.clone(), bytes_per_second);
        let record = serde_json::to_vec_pretty(&Record { version: VERSION, device: self.device, bytes_per_second });
        if let (Some(path), Ok(bytes)) = (self.path, record) {
            let _ = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, bytes));
        }
    }
}

/// Whether the GPU at this `place` is one that nobody named, and is known to decode no faster than the CPU.
pub fn is_slower_than_cpu(place: usize, options: &Options) -> bool {
    let (gpu, rate) = (&options.gpus[place], |gpu| Bandwidth::of(gpu, options).get());
    options.tune && gpu.is_spare && rate(Some(gpu)).zip(rate(None)).is_some_and(|(own, cpus)| own <= cpus)
}
