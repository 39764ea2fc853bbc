//! A model's vision tower, on a thread of its own. So requests go on decoding while another's image is encoded.

mod resident;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use futures_channel::oneshot;

pub use self::resident::Resident;
use crate::Result;
use crate::platform::{Threads, physical_cores};
use crate::program::{Features, ImageLayout};
use crate::schedule::{Encoder, Encoding, tower_failure};
use crate::vision::Crop;

pub struct Eyes {
    pub resident: Arc<Resident>,
    /// The thread starts with the first image.
    worker: Mutex<Option<(mpsc::Sender<Job>, JoinHandle<()>)>>,
    is_closing: Arc<AtomicBool>,
}

struct Job {
    crop: Crop,
    salt: Option<String>,
    reply: oneshot::Sender<Result<(Features, bool)>>,
}

impl Eyes {
    pub fn new(resident: Resident) -> Self {
        Self { resident: resident.into(), worker: Mutex::default(), is_closing: Arc::default() }
    }

    fn start(&self) -> Result<(mpsc::Sender<Job>, JoinHandle<()>)> {
        let ((jobs, queue), resident, is_closing) = (mpsc::channel(), self.resident.clone(), self.is_closing.clone());
        // Every thread of rayon's own pool may be a caller that waits for an image.
        let threads = Threads::start("image", resident.options.threads.unwrap_or_else(physical_cores))?;
        let work = move || {
            for Job { crop, salt, reply } in queue {
                let is_cancelled = || reply.is_canceled() || is_closing.load(Ordering::Relaxed);
                let encode = || threads.run(|| resident.features(&crop, salt, &is_cancelled));
                let encoded =
                    catch_unwind(AssertUnwindSafe(encode)).unwrap_or_else(|_| Err(tower_failure("it panicked")));
                let _ = reply.send(encoded);
            }
        };
        let thread = thread::Builder::new().name("onecopy-tower".into()).spawn(work);
        Ok((jobs, thread.map_err(|cause| tower_failure(format_args!("cannot start its thread ({cause})")))?))
    }
}

impl Encoder for Eyes {
    fn layout(&self) -> &ImageLayout {
        &self.resident.tower.design.layout
    }

    fn encode(&self, crop: Crop, salt: Option<String>) -> Encoding {
        let ((reply, encoding), mut worker) =
            (oneshot::channel(), self.worker.lock().unwrap_or_else(PoisonError::into_inner));
        // A job that reaches no thread is dropped, which its request is told.
        match worker.take().map_or_else(|| self.start(), Ok) {
            Ok(running) => drop(worker.insert(running).0.send(Job { crop, salt, reply })),
            Err(error) => drop(reply.send(Err(error))),
        }
        encoding
    }
}

impl Drop for Eyes {
    /// A thread that was left behind would go on submitting, and a program that ended could crash in the driver.
    fn drop(&mut self) {
        self.is_closing.store(true, Ordering::Relaxed);
        self.resident.gate.lift();
        let worker = self.worker.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        // The tower's plan looks at its model through the ledger, and may thus be the last to hold it.
        let is_within = thread::current().name().is_some_and(|name| name.starts_with("onecopy-image"));
        if let Some((jobs, thread)) = worker.filter(|_| !is_within) {
            drop(jobs);
            drop(thread.join());
        }
    }
}
