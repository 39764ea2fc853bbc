//! An open device: submitting, waiting, and turning wgpu's failures into errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use super::memory::{Allocation, Allocator, Backing, Fault, storage_descriptor};
use super::opened::Opened;
use super::promises::Promises;
use super::vulkan::Raw;
use crate::device::{DeviceInfo, DeviceKind, Gate, Gpu};
use crate::gpu::lower::profile::Profile;
use crate::platform::CAN_WAIT;
use crate::{Error, Result, wgpu_versions};

/// How long to wait for a submission. One takes about 0.1 s, but a software driver also compiles kernels during it.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub info: DeviceInfo,
    pub profile: Profile,
    pub raw: Option<Raw>,
    pub allocator: Allocator,
    lost: Arc<AtomicBool>,
    /// The last submission's number.
    submitted: Mutex<u64>,
    promises: Promises,
    gate: Option<Arc<Gate>>,
    pub opened: Opened,
}

#[derive(Debug, Clone)]
pub struct Submission {
    /// A browser gives none.
    index: Option<wgpu::SubmissionIndex>,
    pub number: u64,
}

impl Context {
    /// Opens `gpu`. An app's own device is used through wgpu alone, since its queue's signals and its callbacks are the
    /// app's.
    pub fn open(gpu: &Gpu, profile: Profile) -> Result<Self> {
        let (device, queue, opened) = Opened::request(gpu, &profile)?;
        let (lost, mut raw) = (Arc::new(AtomicBool::new(false)), None);
        // A browser tells of a loss through a promise, which takes any number of callbacks.
        if gpu.adopted.is_none() || cfg!(browser) {
            let flag = lost.clone();
            device.set_device_lost_callback(move |_, _| flag.store(true, Ordering::Relaxed));
            raw = Raw::new(&device, &queue);
        }
        let allocator = Allocator::new(&gpu.info, gpu.budget.map(|budget| budget.bytes));
        let (info, gate, (submitted, promises)) = (gpu.info.clone(), gpu.gate.clone(), Default::default());
        Ok(Self { device, queue, info, profile, raw, allocator, lost, submitted, promises, gate, opened })
    }

    /// Runs `work`, and returns what wgpu would otherwise panic about. `bytes` is what it allocates, for the message.
    ///
    /// A browser answers later, so there the error comes with the next submission, or from [`Self::settled`].
    pub fn checked<T>(&self, bytes: u64, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.scoped(bytes, work) {
            (_, Some(error)) => Err(self.wgpu_error(error, bytes)),
            (result, None) => result,
        }
    }

    fn scoped<T>(&self, bytes: u64, work: impl FnOnce() -> T) -> (T, Option<wgpu::Error>) {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let next_submission = (!CAN_WAIT).then(|| *self.submitted.lock().unwrap_or_else(PoisonError::into_inner) + 1);
        let [invalid, internal, memory] =
            [Validation, Internal, OutOfMemory].map(|kind| self.device.push_error_scope(kind));
        let result = work();
        // Running out of memory comes first, since it makes later calls invalid.
        let [memory, internal, invalid] = [memory, internal, invalid].map(|scope| scope.pop());
        let first = async { memory.await.or(internal.await).or(invalid.await) };
        let Some(submission) = next_submission else { return (result, pollster::block_on(first)) };
        self.promises.expect(submission, bytes, Box::pin(first));
        (result, None)
    }

    /// Fails if `size` more bytes would pass the caller's budget.
    pub fn require_budget(&self, label: &str, size: u64) -> Result<()> {
        let refusal =
            || Error::DoesNotFit(format!("the budget for {} has no room for more {label}; raise it", self.info.name));
        self.allocator.is_within_budget(size).then_some(()).ok_or_else(refusal)
    }

    /// Allocates a storage buffer on the first heap that has room.
    pub fn allocate(&self, label: &str, size: u64) -> Result<Allocation> {
        let Some(raw) = &self.raw else { return self.allocate_in_wgpu(label, size, wgpu::BufferUsages::empty()) };
        self.require_budget(label, size)?;
        let shared = self.info.kind != DeviceKind::Discrete;
        for heap in self.allocator.heaps_with_room(size) {
            let allocate = || raw.allocate(label, size, heap, shared).map_err(|fault| self.raw_error(fault, size));
            match self.checked(size, allocate) {
                Err(Error::OutOfMemory { .. }) => {}
                outcome => return outcome.map(|raw| self.allocator.count(Backing::Raw { raw, heap })),
            }
        }
        Err(self.out_of_memory(size))
    }

    /// Allocates a storage buffer with these `further` usages, wherever wgpu puts it.
    pub fn allocate_in_wgpu(&self, label: &str, size: u64, further: wgpu::BufferUsages) -> Result<Allocation> {
        self.require_budget(label, size)?;
        let mut descriptor = storage_descriptor(label, size);
        descriptor.usage |= further;
        let buffer = self.checked(size, || Ok(self.device.create_buffer(&descriptor)))?;
        Ok(self.allocator.count(Backing::Portable(buffer)))
    }

    /// Makes a buffer that can be copied to. It comes from one of wgpu's own blocks, and the allocator does not count
    /// it.
    pub fn small_buffer(&self, label: &str, size: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let usage = usage | wgpu::BufferUsages::COPY_DST;
        let descriptor = wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        self.checked(size, || Ok(self.device.create_buffer(&descriptor)))
    }

    /// As [`Self::small_buffer`], with `bytes` that wgpu writes ahead of the queue's next submission.
    pub fn filled_buffer(&self, label: &str, bytes: &[u8], usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let buffer = self.small_buffer(label, bytes.len() as u64, usage)?;
        self.checked(bytes.len() as u64, || {
            self.queue.write_buffer(&buffer, 0, bytes);
            Ok(())
        })?;
        Ok(buffer)
    }

    pub fn submit(&self, commands: impl IntoIterator<Item = wgpu::CommandBuffer>) -> Result<Submission> {
        let mut submitted = self.submitted.lock().unwrap_or_else(PoisonError::into_inner);
        let number = *submitted + 1;
        let submit = || wgpu_versions::submit(&self.queue, commands);
        let index = match &self.raw {
            Some(raw) => raw.signalling(number, submit),
            None => self.in_turn(submit),
        };
        if !CAN_WAIT {
            self.promises.expect_end(number, &self.queue);
            self.allocator.dropped.destroy();
        } else if index.is_none() {
            return Err(self.failure("it refused a submission"));
        }
        *submitted = number;
        Ok(Submission { index, number })
    }

    /// Runs `work` once the app lets this load submit. A clock that is read within it leaves that wait out.
    pub fn in_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.gate {
            Some(gate) => gate.pass(work),
            None => work(),
        }
    }

    /// Returns once the submission is done and the buffers that it was to map are mapped.
    pub fn wait(&self, submission: &Submission) -> Result<()> {
        let unanswered = || match CAN_WAIT {
            true => self.failure(format!("it has not answered for {} seconds", PATIENCE.as_secs())),
            false => cannot_wait(),
        };
        self.is_done_within(submission, PATIENCE)?.then_some(()).ok_or_else(unanswered)
    }

    /// As [`Self::wait`], but false if it would have to wait.
    pub fn is_done(&self, submission: &Submission) -> Result<bool> {
        self.is_done_within(submission, Duration::ZERO)
    }

    /// Resolves once a browser has answered every call so far, and done every submission. Elsewhere it does so at once.
    pub async fn settled(&self) -> Result<()> {
        std::future::poll_fn(|waker| self.poll_promises(u64::MAX, waker)).await
    }

    fn poll_promises(&self, submission: u64, waker: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.promises.poll(submission, waker).map(|failure| match failure {
            Some((error, bytes)) => Err(self.wgpu_error(error, bytes)),
            None if self.lost.load(Ordering::Relaxed) => Err(self.lost()),
            None => Ok(()),
        })
    }

    fn is_done_within(&self, submission: &Submission, time: Duration) -> Result<bool> {
        if !CAN_WAIT {
            return Ok(self
                .poll_promises(submission.number, &mut task::Context::from_waker(Waker::noop()))?
                .is_ready());
        }
        // `poll` panics if the device is lost while it waits, so the waiting is done where loss is a return value.
        if let Some(raw) = &self.raw
            && !raw.wait(submission.number, time).map_err(|fault| self.raw_error(fault, 0))?
        {
            return Ok(false);
        }
        let wait = wgpu::PollType::Wait { submission_index: submission.index.clone(), timeout: Some(time) };
        match catch_unwind(AssertUnwindSafe(|| self.device.poll(wait))) {
            Ok(Ok(_)) if !self.lost.load(Ordering::Relaxed) => Ok(true),
            Ok(Err(wgpu::PollError::Timeout)) => Ok(false),
            Ok(Err(error)) => Err(self.failure(error)),
            _ => Err(self.lost()),
        }
    }

    /// The error for `cause`, unless the device is lost, which makes everything fail.
    pub fn failure(&self, cause: impl ToString) -> Error {
        if self.is_lost() {
            return self.lost();
        }
        let cause = cause.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        Error::Device { device: self.info.name.clone(), cause }
    }

    /// The error for a step that `error` has cut short, after which the device's state cannot be trusted.
    pub fn fatal(&self, error: Error) -> Error {
        match error {
            Error::Device { .. } | Error::DeviceLost { .. } => error,
            // `OutOfMemory` would have a load plan again with less, which cannot help in the middle of a step.
            Error::OutOfMemory { .. } => self.failure("it ran out of memory in the middle of a step"),
            other => self.failure(other),
        }
    }

    pub fn is_lost(&self) -> bool {
        let says_lost = |raw: &Raw| raw.wait(0, Duration::ZERO) == Err(Fault::Lost);
        // Loss is the one cause of failure that no error scope is told of.
        let fails_without_cause = || {
            let usage = wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC;
            let probe = wgpu::BufferDescriptor { label: None, size: 4, usage, mapped_at_creation: true };
            let fails = || self.device.create_buffer(&probe).get_mapped_range_mut(..).is_err();
            CAN_WAIT && matches!(self.scoped(0, fails), (true, None))
        };
        self.lost.load(Ordering::Relaxed) || self.raw.as_ref().map_or_else(fails_without_cause, says_lost)
    }

    pub fn raw_error(&self, fault: Fault, bytes: u64) -> Error {
        match fault {
            Fault::Lost => self.lost(),
            Fault::OutOfMemory => self.out_of_memory(bytes),
            Fault::Other(cause) => self.failure(cause),
        }
    }

    fn wgpu_error(&self, error: wgpu::Error, bytes: u64) -> Error {
        match error {
            wgpu::Error::OutOfMemory { .. } => self.out_of_memory(bytes),
            error => self.failure(error),
        }
    }

    pub fn out_of_memory(&self, bytes: u64) -> Error {
        Error::OutOfMemory { device: self.info.name.clone(), bytes }
    }

    pub fn lost(&self) -> Error {
        self.lost.store(true, Ordering::Relaxed);
        Error::DeviceLost { device: self.info.name.clone() }
    }
}

/// The error of a call that would have to wait in a browser.
pub fn cannot_wait() -> Error {
    Error::Unsupported("call in a browser, which cannot wait for its GPU; use `Model::load_stream` and `poll`".into())
}

#[cfg(vulkan)]
impl Drop for Context {
    fn drop(&mut self) {
        let last = *self.submitted.get_mut().unwrap_or_else(PoisonError::into_inner);
        // A semaphore that the device may yet signal cannot be destroyed. On a lost device, none will be.
        if let Some(raw) = self.raw.take_if(|raw| raw.wait(last, PATIENCE) == Ok(false)) {
            std::mem::forget(raw);
        }
    }
}
