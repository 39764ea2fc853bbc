//! The count of what a model holds on each of a device's heaps, and the buffers that are counted.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::vulkan::RawBuffer;
use crate::device::DeviceInfo;

/// Why a call past wgpu failed.
#[derive(Debug, PartialEq, Eq)]
#[cfg_attr(not(vulkan), expect(dead_code, reason = "only raw Vulkan fails so"))]
pub enum Fault {
    Lost,
    OutOfMemory,
    Other(String),
}

pub fn storage_descriptor(label: &str, size: u64) -> wgpu::BufferDescriptor<'_> {
    let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
    wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false }
}

/// Buffers that have been dropped in a browser, which would keep their memory until it next collects garbage. Recorded
/// commands may still name them, so they are destroyed only after the next submission.
#[derive(Default)]
pub struct Dropped(Mutex<Vec<wgpu::Buffer>>);

impl Dropped {
    pub fn destroy(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).drain(..).for_each(|buffer| buffer.destroy());
    }
}

impl Drop for Dropped {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// What this model has taken from one heap.
struct Account {
    heap: usize,
    free: u64,
    used: AtomicU64,
}

pub struct Allocator {
    accounts: Vec<Arc<Account>>,
    /// The most bytes that the caller lets this model hold.
    budget: u64,
    /// The bytes that are held now, on all heaps.
    held: Arc<AtomicU64>,
    peak: AtomicU64,
    pub dropped: Arc<Dropped>,
}

/// A storage buffer, which is not zeroed. Dropping it gives its heap the room back.
pub struct Allocation {
    backing: Backing,
    account: Option<Arc<Account>>,
    held: Arc<AtomicU64>,
    dropped: Arc<Dropped>,
}

/// A buffer on a heap that we chose, or one that wgpu placed.
pub enum Backing {
    Raw { raw: RawBuffer, heap: usize },
    Portable(wgpu::Buffer),
}

impl Allocator {
    pub fn new(info: &DeviceInfo, budget: Option<u64>) -> Self {
        let account = |heap: usize| Arc::new(Account { heap, free: info.heaps[heap].free, used: AtomicU64::new(0) });
        let accounts = info.usable_heaps().into_iter().map(account).collect();
        let budget = budget.unwrap_or(u64::MAX);
        Self { accounts, budget, held: Arc::default(), peak: AtomicU64::new(0), dropped: Arc::default() }
    }

    /// Whether `size` more bytes would stay within the caller's budget.
    pub fn is_within_budget(&self, size: u64) -> bool {
        size <= self.budget.saturating_sub(self.held())
    }

    /// The heaps to try for `size` more bytes, best first. A heap's last 3% is offered only after all other room.
    ///
    /// Some drivers grant more than a heap has and lose the device later, so our own count decides, not the driver.
    pub fn heaps_with_room(&self, size: u64) -> impl Iterator<Item = usize> {
        let with_room = move |percent: u64| {
            let fits = move |account: &&Arc<Account>| {
                account.used.load(Ordering::Relaxed) + size <= account.free / 100 * percent
            };
            self.accounts.iter().filter(fits).map(|account| account.heap)
        };
        with_room(97).chain(with_room(100))
    }

    /// Counts a new buffer as held until the result is dropped.
    pub fn count(&self, backing: Backing) -> Allocation {
        let account = match backing {
            Backing::Raw { heap, .. } => self.accounts.iter().find(|account| account.heap == heap).cloned(),
            Backing::Portable(_) => None,
        };
        let allocation = Allocation { backing, account, held: self.held.clone(), dropped: self.dropped.clone() };
        let size = allocation.buffer().size();
        if let Some(account) = &allocation.account {
            account.used.fetch_add(size, Ordering::Relaxed);
        }
        self.peak.fetch_max(self.held.fetch_add(size, Ordering::Relaxed) + size, Ordering::Relaxed);
        allocation
    }

    /// The bytes that are held now, on all heaps.
    pub fn held(&self) -> u64 {
        self.held.load(Ordering::Relaxed)
    }

    /// The most that has been held at once, on all heaps.
    pub fn peak(&self) -> u64 {
        self.peak.load(Ordering::Relaxed)
    }
}

impl Allocation {
    pub fn buffer(&self) -> &wgpu::Buffer {
        match &self.backing {
            Backing::Raw { raw, .. } => &raw.buffer,
            Backing::Portable(buffer) => buffer,
        }
    }

    /// The raw buffer, if the host can write straight into it.
    pub fn raw_and_mappable(&mut self) -> Option<&mut RawBuffer> {
        match &mut self.backing {
            Backing::Raw { raw, .. } if raw.mappable => Some(raw),
            _ => None,
        }
    }

    pub fn range(&self, bytes: std::ops::Range<u64>) -> wgpu::BindingResource<'_> {
        let size = wgpu::BufferSize::new(bytes.end - bytes.start);
        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: self.buffer(), offset: bytes.start, size })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.held.fetch_sub(self.buffer().size(), Ordering::Relaxed);
        if let Some(account) = &self.account {
            account.used.fetch_sub(self.buffer().size(), Ordering::Relaxed);
        }
        if cfg!(browser) {
            self.dropped.0.lock().unwrap_or_else(PoisonError::into_inner).push(self.buffer().clone());
        }
    }
}
