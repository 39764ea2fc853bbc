//! Bytes in each kind of memory, which is how models that use unlike devices are added up.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter::Sum;
use std::ops::{Add, Sub};

use crate::device::DeviceInfo;

/// Names a GPU, whichever list of devices it was found in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuId(u64);

impl GpuId {
    pub fn of(info: &DeviceInfo) -> Self {
        let mut hasher = DefaultHasher::new();
        format!("{:?}", (info.uuid, info.pci_address, &info.name)).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Something that can run out. A byte on an integrated GPU counts against several.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memory {
    /// All that a GPU can hold.
    Gpu(GpuId),
    /// The part of that which is not the system's RAM.
    Dedicated(GpuId),
    /// A caller's budget, by its number.
    Budget(u64),
    Ram,
}

/// Sums and differences saturate.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Amounts(BTreeMap<Memory, u64>);

impl Amounts {
    pub fn of(&self, memory: Memory) -> u64 {
        self.known(memory).unwrap_or(0)
    }

    pub fn known(&self, memory: Memory) -> Option<u64> {
        self.0.get(&memory).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Memory, u64)> {
        self.0.iter().map(|(&memory, &bytes)| (memory, bytes))
    }

    pub fn count(&mut self, memory: Memory, bytes: u64) {
        self.0.insert(memory, self.of(memory).saturating_add(bytes));
    }
}

impl FromIterator<(Memory, u64)> for Amounts {
    fn from_iter<I: IntoIterator<Item = (Memory, u64)>>(each: I) -> Self {
        let mut all = Self::default();
        each.into_iter().for_each(|(memory, bytes)| all.count(memory, bytes));
        all
    }
}

impl Add<&Self> for Amounts {
    type Output = Self;

    fn add(self, other: &Self) -> Self {
        self.iter().chain(other.iter()).collect()
    }
}

impl Sub<&Self> for Amounts {
    type Output = Self;

    fn sub(self, other: &Self) -> Self {
        self.iter().map(|(memory, bytes)| (memory, bytes.saturating_sub(other.of(memory)))).collect()
    }
}

impl Sum for Amounts {
    fn sum<I: Iterator<Item = Self>>(each: I) -> Self {
        each.fold(Self::default(), |sum, next| sum + &next)
    }
}
