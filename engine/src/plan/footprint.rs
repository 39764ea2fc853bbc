//! What a model needs on each device, and which of its stages belong together.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Streamed, Target, Usage};
use crate::program::{StageBytes, StreamedBytes};

/// A model's sizes on each device. They come from the code that allocates.
#[derive(Debug, Clone)]
pub struct Footprint {
    /// The layers, which lie between the input stage and the output stage.
    pub layers: Vec<Layer>,
    /// The bytes that one token reads of the matrices of each of the model's own stages.
    pub token_bytes: Vec<u64>,
    /// The stages of its draft head, which follow those. Each may have to be with one of the model's.
    pub head: Vec<Option<usize>>,
    /// Whether the input stage shares the output stage's weights when both are on one device.
    pub tied: bool,
    /// Whether the input stage must be the CPU's: it reads tables that stay in the file, or the model has a readout.
    pub input_on_cpu: bool,
    pub gpus: Vec<DeviceFootprint>,
    pub cpu: DeviceFootprint,
    /// What the best GPU needs for each stage that it could stream.
    pub streamable: BTreeMap<usize, StreamedBytes>,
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
    ring: Vec<u64>,
    fixed: u64,
}

impl RunningUsage {
    pub fn with(mut self, device: &DeviceFootprint, stages: impl IntoIterator<Item = usize>) -> Self {
        for stage in stages.into_iter().map(|stage| &device.stages[stage]) {
            (self.weights, self.cache, self.fixed) =
                (self.weights + stage.weights, self.cache + stage.cache, device.fixed);
            widen(&mut self.scratch, &stage.scratch);
        }
        self
    }

    pub fn usage(&self) -> Usage {
        let scratch = self.scratch.iter().sum::<u64>() + self.ring_bytes() + self.fixed;
        Usage { weights: self.weights, cache: self.cache, scratch }
    }

    pub fn ring_bytes(&self) -> u64 {
        self.ring.iter().sum()
    }
}

/// Makes each of some shared buffers large enough for one more use.
fn widen(largest: &mut Vec<u64>, sizes: &[u64]) {
    largest.resize(largest.len().max(sizes.len()), 0);
    largest.iter_mut().zip(sizes).for_each(|(largest, &bytes)| *largest = bytes.max(*largest));
}

impl Footprint {
    pub fn output_stage(&self) -> usize {
        self.token_bytes.len() - 1
    }

    /// What `target` needs before it has any stage of its own, if the `streamed` ones are streamed.
    pub fn for_streaming(&self, target: Target, streamed: &Streamed) -> RunningUsage {
        let mut usage = RunningUsage::default();
        for stage in streamed.keys().filter(|_| target == Target::STREAMING) {
            widen(&mut usage.scratch, &self.streamable[stage].scratch);
            widen(&mut usage.ring, &self.streamable[stage].ring);
        }
        usage
    }

    pub fn usage(&self, target: Target, stages: &[usize], streamed: &Streamed) -> Usage {
        let device = self.on(target);
        let mut usage = self.for_streaming(target, streamed).with(device, stages.iter().copied()).usage();
        if self.tied && stages.first() == Some(&0) && stages.contains(&self.output_stage()) {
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

    pub fn on(&self, target: Target) -> &DeviceFootprint {
        match target {
            Target::Gpu(gpu) => &self.gpus[gpu],
            Target::Cpu => &self.cpu,
        }
    }
}
