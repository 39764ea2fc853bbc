//! Threads for work that is done while a model is locked.
//!
//! Such work cannot use rayon's global pool, whose threads may all be waiting for that lock. Nor can it be waited for
//! as rayon's threads wait, by taking up their pool's other jobs, since one of those may want the lock too.

use std::num::NonZero;
use std::{io, panic, thread};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

/// The physical cores that this process may use.
pub fn physical_cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get).min(num_cpus::get_physical())
}

/// A browser has no pool, since it starts no threads. There rayon runs everything on the caller's.
pub struct Threads(Option<ThreadPool>);

impl Threads {
    /// Starts `count` threads, which must be at least 1.
    pub fn start(name: &'static str, count: usize) -> Result<Self> {
        if cfg!(browser) {
            return Ok(Self(None));
        }
        let builder = ThreadPoolBuilder::new().num_threads(count);
        let pool = builder.thread_name(move |index| format!("onecopy-{name}-{index}")).build();
        pool.map(Some)
            .map(Self)
            .map_err(|error| failure(format!("cannot start {count} threads ({error}); ask for fewer")))
    }

    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(1, ThreadPool::current_num_threads)
    }

    /// Runs `work`, whose parallel iterators use these threads. The caller does nothing else meanwhile.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let Some(pool) = &self.0 else { return work() };
        if rayon::current_thread_index().is_none() {
            return pool.install(work);
        }
        // The caller is one of rayon's threads, so a thread of no pool waits in its place.
        let refused = |error: io::Error| failure(format!("cannot start a thread ({error})"));
        thread::scope(|scope| {
            let waiter = thread::Builder::new().spawn_scoped(scope, || pool.install(work)).map_err(refused)?;
            waiter.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }
}

fn failure(cause: String) -> Error {
    Error::Device { device: "the CPU".into(), cause }
}
