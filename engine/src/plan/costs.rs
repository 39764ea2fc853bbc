//! What a placed model takes on each device, for any sizes of its pools of pages.

use std::collections::BTreeMap;

use super::{Footprint, Placement, Target};
use crate::program::Keeping;

/// One device's costs. A model has one for each of the machine's GPUs, and then one for the CPU.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Costs {
    pub weights: u64,
    pub scratch: u64,
    /// For each kind of page, the bytes of one in each of the device's layers.
    pub pages: BTreeMap<Keeping, Vec<u64>>,
}

impl Costs {
    pub fn of_each_device(footprint: &Footprint, placement: &Placement) -> Vec<Self> {
        let targets = (0..footprint.gpus.len()).map(Target::Gpu).chain([Target::Cpu]);
        let costs = |target| {
            let stages = placement.stages_on(target);
            let usage = footprint.usage(target, &stages, &placement.streamed);
            let mut pages = BTreeMap::<_, Vec<_>>::new();
            for (keeping, bytes) in stages.iter().filter_map(|&stage| footprint.on(target).stages[stage].page) {
                pages.entry(keeping).or_default().push(bytes);
            }
            Self { weights: usage.weights, scratch: usage.scratch, pages }
        };
        targets.map(costs).collect()
    }

    pub fn page_bytes(&self, keeping: Keeping) -> u64 {
        self.pages.get(&keeping).into_iter().flatten().sum()
    }

    /// The bytes in each layer's pool, if the pools have this many pages.
    fn pools(&self, size: impl Fn(Keeping) -> usize) -> impl Iterator<Item = u64> {
        self.pages.iter().flat_map(move |(&keeping, layers)| {
            let pages = size(keeping) as u64;
            layers.iter().map(move |bytes| bytes * pages)
        })
    }

    pub fn held(&self, size: impl Fn(Keeping) -> usize) -> u64 {
        self.weights + self.scratch + self.pools(size).sum::<u64>()
    }

    /// As [`Self::held`], while a pool is resized: one layer is then held twice.
    pub fn peak(&self, size: impl Fn(Keeping) -> usize) -> u64 {
        self.held(&size) + self.pools(size).max().unwrap_or(0)
    }
}
