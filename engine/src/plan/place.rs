//! Deals whole layers out to devices.
//!
//! The best GPU takes the last layers, the next GPU those before them, and the CPU the first, so that the residual
//! stream crosses each boundary once and ends on the best one. The output stage is tried on every
//! device. The input stage reads one row a token, so it leaves the file only when that costs nothing else its place.

use std::ops::Range;

use super::{Machine, Usage};
use crate::program::StageBytes;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// Among the machine's.
    Gpu(usize),
    Cpu,
}

/// What a model needs on each device, from the code that allocates it.
#[derive(Debug, Clone)]
pub struct Footprint {
    /// Each layer's stages. The input stage is before them and the output stage after.
    pub layers: Vec<Range<usize>>,
    /// The input stage needs no weights of its own beside the output stage.
    pub tied: bool,
    pub gpus: Vec<DeviceFootprint>,
    pub cpu: DeviceFootprint,
}

#[derive(Debug, Clone)]
pub struct DeviceFootprint {
    pub stages: Vec<StageBytes>,
    /// Scratch that it needs if it has any stage.
    pub fixed: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    /// By stage.
    pub targets: Vec<Target>,
    /// Larger is faster: the worth of the stages on all GPUs, then on each in order.
    pub merit: Vec<u64>,
}

impl Placement {
    pub fn stages_on(&self, target: Target) -> Vec<usize> {
        (0..self.targets.len()).filter(|&stage| self.targets[stage] == target).collect()
    }

    /// Whether `target` has anything beside the input stage.
    pub fn computes_on(&self, target: Target) -> bool {
        self.targets[1..].contains(&target)
    }

    pub fn is_whole_on(&self, target: Target) -> bool {
        self.targets[1..].iter().all(|&other| other == target)
    }
}

/// The running total of some stages on one device.
#[derive(Debug, Clone, Default)]
struct Load {
    weights: u64,
    cache: u64,
    scratch: Vec<u64>,
    fixed: u64,
}

impl Load {
    fn with(mut self, device: &DeviceFootprint, stages: impl IntoIterator<Item = usize>) -> Self {
        for stage in stages.into_iter().map(|stage| &device.stages[stage]) {
            (self.weights, self.cache, self.fixed) =
                (self.weights + stage.weights, self.cache + stage.cache, device.fixed);
            self.scratch.resize(self.scratch.len().max(stage.scratch.len()), 0);
            self.scratch.iter_mut().zip(&stage.scratch).for_each(|(largest, &bytes)| *largest = bytes.max(*largest));
        }
        self
    }

    fn usage(&self) -> Usage {
        Usage { weights: self.weights, cache: self.cache, scratch: self.scratch.iter().sum::<u64>() + self.fixed }
    }
}

impl Footprint {
    pub fn output_stage(&self) -> usize {
        self.cpu.stages.len() - 1
    }

    pub fn usage(&self, target: Target, stages: &[usize]) -> Usage {
        let device = self.on(target);
        let mut usage = Load::default().with(device, stages.iter().copied()).usage();
        if self.tied && stages.first() == Some(&0) && stages.last() == Some(&self.output_stage()) {
            usage.weights -= device.stages[0].weights;
        }
        usage
    }

    /// Of every stage but the input, which can stay in the file.
    pub fn whole_on(&self, target: Target) -> Usage {
        Load::default().with(self.on(target), 1..=self.output_stage()).usage()
    }

    fn on(&self, target: Target) -> &DeviceFootprint {
        match target {
            Target::Gpu(gpu) => &self.gpus[gpu],
            Target::Cpu => &self.cpu,
        }
    }
}

/// The fastest placement that fits, with exactly `gpu_layers` on GPUs if that is given.
pub fn place(footprint: &Footprint, machine: &Machine, gpu_layers: Option<usize>) -> Option<Placement> {
    let gpu_layers = gpu_layers.map(|layers| layers.min(footprint.layers.len()));
    let gpus = if gpu_layers == Some(0) { 0 } else { machine.gpus.len() };
    let outputs = (0..gpus).map(Target::Gpu).chain([Target::Cpu]);
    // A GPU that shares RAM adds its scratch to it, so where RAM is what runs out, the CPU alone may still manage.
    let tries = outputs
        .flat_map(|output| [true, false].map(|share_ram| deal(footprint, machine, gpu_layers, output, share_ram)));
    let mut best = tries.flatten().reduce(|best, next| if next.merit > best.merit { next } else { best })?;

    let first = best.targets[1];
    if first != Target::Cpu && best.is_whole_on(first) {
        let targets = vec![first; best.targets.len()];
        if fits(footprint, machine, &targets) {
            best.targets = targets;
        }
    }
    Some(best)
}

fn deal(
    footprint: &Footprint,
    machine: &Machine,
    gpu_layers: Option<usize>,
    output: Target,
    share_ram: bool,
) -> Option<Placement> {
    let output_stage = footprint.output_stage();
    let mut targets = vec![Target::Cpu; output_stage + 1];
    targets[output_stage] = output;
    let mut layers = footprint.layers.iter().rev().take(gpu_layers.unwrap_or(usize::MAX)).peekable();
    let mut ram = if share_ram { machine.ram } else { 0 };
    for (index, (gpu, device)) in machine.gpus.iter().zip(&footprint.gpus).enumerate() {
        let mut load = Load::default().with(device, (output == Target::Gpu(index)).then_some(output_stage));
        while let Some(&stages) = layers.peek() {
            let larger = load.clone().with(device, stages.clone());
            if larger.usage().total() > gpu.room(ram) {
                break;
            }
            targets[stages.clone()].fill(Target::Gpu(index));
            load = larger;
            layers.next();
        }
        ram = ram.saturating_sub(load.usage().total().saturating_sub(gpu.dedicated));
    }
    if gpu_layers.is_some() && layers.next().is_some() || !fits(footprint, machine, &targets) {
        return None;
    }
    // A stage is worth the bytes that a token reads of it, as the CPU counts them, so that it is the same anywhere.
    // The output stage is worth a quarter less, because a GPU does nothing for it in prefill.
    let worth = |stage: usize| footprint.cpu.stages[stage].weights * if stage == output_stage { 3 } else { 4 };
    let read_on = |gpu| (0..=output_stage).filter(|&stage| targets[stage] == Target::Gpu(gpu)).map(worth).sum();
    let each: Vec<u64> = (0..machine.gpus.len()).map(read_on).collect();
    Some(Placement { merit: [each.iter().sum()].into_iter().chain(each).collect(), targets })
}

fn fits(footprint: &Footprint, machine: &Machine, targets: &[Target]) -> bool {
    let total = |target| {
        let stages: Vec<_> = (0..targets.len()).filter(|&stage| targets[stage] == target).collect();
        footprint.usage(target, &stages).total()
    };
    let mut ram = total(Target::Cpu);
    for (index, gpu) in machine.gpus.iter().enumerate() {
        let shared = total(Target::Gpu(index)).saturating_sub(gpu.dedicated);
        if shared > gpu.shared {
            return false;
        }
        ram += shared;
    }
    ram <= machine.ram
}
