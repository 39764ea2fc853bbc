//! What a model needs on each device, and which of its stages belong together.

use std::ops::Range;

use super::{Target, Usage};
use crate::program::StageBytes;

/// A model's sizes on each device. They come from the code that allocates.
#[derive(Debug, Clone)]
pub struct Footprint {
    /// The layers, which lie between the input stage and the output stage.
    pub layers: Vec<Layer>,
    /// The bytes that one token reads of each stage's matrices.
    pub token_bytes: Vec<u64>,
    /// Whether the input stage shares the output stage's weights when both are on one device.
    pub tied: bool,
    /// Whether the input stage reads tables that stay in the file, which only the CPU can do.
    pub input_on_cpu: bool,
    pub gpus: Vec<DeviceFootprint>,
    pub cpu: DeviceFootprint,
}

#[derive(Debug, Clone)]
pub struct Layer {
    /// The layer's stages, of which the first is its attention.
    pub stages: Range<usize>,
    /// The stage that has the layer's experts, if it has any.
    pub experts: Option<usize>,
    /// The layer whose cache it reads: itself, or an earlier one.
    pub cache_owner: usize,
}

#[derive(Debug, Clone)]
pub struct DeviceFootprint {
    pub stages: Vec<StageBytes>,
    /// The bytes of scratch that the device needs if it has any stage.
    pub fixed: u64,
}

/// The running total of some stages on one device.
#[derive(Debug, Clone, Default)]
pub struct RunningUsage {
    weights: u64,
    cache: u64,
    scratch: Vec<u64>,
    fixed: u64,
}

impl RunningUsage {
    pub fn with(mut self, device: &DeviceFootprint, stages: impl IntoIterator<Item = usize>) -> Self {
        for stage in stages.into_iter().map(|stage| &device.stages[stage]) {
            (self.weights, self.cache, self.fixed) =
                (self.weights + stage.weights, self.cache + stage.cache, device.fixed);
            self.scratch.resize(self.scratch.len().max(stage.scratch.len()), 0);
            self.scratch.iter_mut().zip(&stage.scratch).for_each(|(largest, &bytes)| *largest = bytes.max(*largest));
        }
        self
    }

    pub fn usage(&self) -> Usage {
        Usage { weights: self.weights, cache: self.cache, scratch: self.scratch.iter().sum::<u64>() + self.fixed }
    }
}

impl Footprint {
    pub fn output_stage(&self) -> usize {
        self.cpu.stages.len() - 1
    }

    pub fn usage(&self, target: Target, stages: &[usize]) -> Usage {
        let device = self.on(target);
        let mut usage = RunningUsage::default().with(device, stages.iter().copied()).usage();
        if self.tied && stages.first() == Some(&0) && stages.last() == Some(&self.output_stage()) {
            usage.weights -= device.stages[0].weights;
        }
        usage
    }

    /// What `target` would need for every stage but the input, which can stay in the file.
    pub fn whole_on(&self, target: Target) -> Usage {
        RunningUsage::default().with(self.on(target), 1..=self.output_stage()).usage()
    }

    /// The RAM that one checkpoint takes, with each stage on its target.
    pub fn checkpoint_bytes(&self, targets: &[Target]) -> u64 {
        targets.iter().enumerate().map(|(stage, &target)| self.on(target).stages[stage].checkpoint).sum()
    }

    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| layer.experts.is_some())
    }

    /// The shortest runs of layers that read no cache outside themselves, last first. Most are one layer.
    pub fn runs(&self) -> Vec<Range<usize>> {
        let (mut runs, mut run) = (Vec::new(), self.layers.len()..self.layers.len());
        for (index, layer) in self.layers.iter().enumerate().rev() {
            run.start = run.start.min(layer.cache_owner);
            if run.start == index {
                runs.push(std::mem::replace(&mut run, index..index));
            }
        }
        runs
    }

    fn on(&self, target: Target) -> &DeviceFootprint {
        match target {
            Target::Gpu(gpu) => &self.gpus[gpu],
            Target::Cpu => &self.cpu,
        }
    }
}
