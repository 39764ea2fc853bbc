//! Runs a loaded model's own kernels on made-up inputs, and compares them with `f64` arithmetic on the file's weights.
//!
//! The first use of a device, `doctor` and the tests all come through here.

mod attention;
mod projection;
mod sampling;
#[cfg(test)]
pub mod tests;
mod workbench;

use std::collections::HashSet;

use onecopy_loader::gguf::Gguf;
use onecopy_loader::quant::Format;
use onecopy_shaders::Kernel;
use serde::Serialize;

pub use self::workbench::Workbench;
use super::cache::Cache;
use super::choose::Styles;
use super::executor::Executor;
use super::frame::Frame;
use super::inputs::Inputs;
use super::layout::Task;
use super::recorder::{Dispatch, commands_for};
use super::schedule::{self, Launch, Mode};
use crate::Result;
use crate::program::Sequence;

/// How one kernel's results compare with exact arithmetic.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelCheck {
    /// Its name, formats and shape.
    pub kernel: String,
    /// The largest error of any token, relative to the size of its results. It is 1 or more for a result that is not
    /// finite or is written out of place.
    pub error: f64,
    /// What the kernel's arithmetic allows.
    pub tolerance: f64,
}

impl KernelCheck {
    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Launches that can be checked together.
#[derive(Debug, Clone)]
pub struct Subject {
    /// A stage and one of its tasks; none for sampling.
    task: Option<(usize, usize)>,
    mode: Mode,
    pub launches: Vec<Launch>,
}

impl Subject {
    pub fn kernels(&self) -> Vec<&Kernel> {
        self.launches.iter().map(|launch| &launch.kernel).collect()
    }
}

/// Which kernels to list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    MatVec,
    Matmul,
    /// Those that have no styles.
    Fixed,
}

impl Executor {
    /// Every kernel of `group` that a step could use under `styles`, once.
    pub(super) fn subjects(&self, group: Group, styles: Styles) -> Vec<Subject> {
        let reachable = |mode: &&Mode| **mode <= Mode::of(self.capacity.batch);
        let mut subjects = Vec::new();
        for (&stage, resident) in &self.resident.stages {
            for (index, task) in resident.layout.tasks.iter().enumerate() {
                let modes: &[_] = match (group, task) {
                    (Group::MatVec, Task::Project { .. }) => &[Mode::One, Mode::Few],
                    (Group::Matmul, Task::Project { .. }) if stage != self.output_stage => &[Mode::Many],
                    (Group::Fixed, Task::Embed { .. } | Task::Attend { .. }) => &[Mode::of(self.capacity.batch)],
                    _ => &[],
                };
                subjects.extend(modes.iter().filter(reachable).map(|&mode| Subject {
                    task: Some((stage, index)),
                    mode,
                    launches: schedule::launches(task, stage, mode, styles, &self.context.profile),
                }));
            }
        }
        if group == Group::Fixed && self.resident.stages.contains_key(&self.output_stage) {
            subjects.push(Subject {
                task: None,
                mode: Mode::One,
                launches: schedule::sampling(self.vocabulary as u32),
            });
        }
        let mut seen = HashSet::new();
        subjects.retain(|subject| seen.insert(subject.kernels().into_iter().cloned().collect::<Vec<_>>()));
        subjects
    }

    /// Checks each of `subjects`. Scratch and `cache` are left holding rubbish.
    pub(super) fn check(&mut self, subjects: &[Subject], file: &Gguf, cache: &mut Cache) -> Result<Vec<KernelCheck>> {
        self.pipelines.compile(&self.context, subjects.iter().flat_map(Subject::kernels))?;
        let mut frame = Frame::new(&self.context)?;
        let check = |subject: &Subject| {
            let dispatches = self.bind(subject.launches.clone())?;
            let stage = subject.task.map_or(self.output_stage, |(stage, _)| stage);
            let task = subject.task.map(|(stage, index)| self.resident.stages[&stage].layout.tasks[index].clone());
            let trial = &mut Trial { executor: self, frame: &mut frame, dispatches: &dispatches, stage, file };
            match &task {
                Some(Task::Embed { table, .. }) => projection::check_embed(trial, cache, table),
                Some(Task::Project { job, .. }) => projection::check(trial, cache, job, subject.mode),
                Some(Task::Attend { job, .. }) => attention::check(trial, cache, job),
                None => sampling::check(trial, cache),
            }
        };
        subjects.iter().map(check).collect()
    }
}

/// Some dispatches, ready to run on inputs of our choosing.
struct Trial<'a> {
    executor: &'a mut Executor,
    frame: &'a mut Frame,
    dispatches: &'a [Dispatch],
    stage: usize,
    file: &'a Gguf,
}

impl Trial<'_> {
    /// Sets the start of each of `buffers`, runs, and returns the first `count` numbers of `result`.
    fn run<T: bytemuck::Pod>(
        &mut self,
        inputs: &Inputs<'_>,
        sequences: &[Sequence<'_, Cache>],
        buffers: &[(&wgpu::Buffer, &[f32])],
        (result, count): (&wgpu::Buffer, usize),
    ) -> Result<Vec<T>> {
        let Executor { context, resident, recorder, .. } = &mut *self.executor;
        let mut values = vec![T::zeroed(); count];
        context.checked(0, || {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            let mut writes = inputs.record(resident, &mut encoder);
            writes.extend(buffers.iter().map(|&(buffer, values)| (buffer, bytemuck::cast_slice(values))));
            self.frame.send(context, &mut encoder, &writes)?;
            let commands = commands_for(self.dispatches, self.stage, sequences);
            let fetch = |encoder: &mut _| self.frame.fetch(context, encoder, result, size_of_val(&values[..]) as u64);
            let submission = recorder.submit(context, encoder, &commands, fetch)?;
            recorder.wait(context, submission)?;
            self.frame.receive(context, bytemuck::cast_slice_mut(&mut values))
        })?;
        Ok(values)
    }

    fn scratch(&self, slot: super::fuse::Slot) -> wgpu::Buffer {
        self.executor.resident.scratch(slot).clone()
    }

    /// Named after its last kernel.
    fn verdict(&self, error: f64, tolerance: f64) -> KernelCheck {
        let kernel = self.dispatches.last().map(|dispatch| dispatch.launch.kernel.to_string()).unwrap_or_default();
        KernelCheck { kernel, error, tolerance }
    }
}

/// Numbers of size 1, the same every time.
fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut values = vec![0.0; count];
    Format::F32.fill_random(seed, 0, 1.0, bytemuck::cast_slice_mut(&mut values));
    values
}

/// The distance between each `(got, exact)`, relative to the size of the exact ones plus `floor`.
fn relative_error(pairs: impl Iterator<Item = (f64, f64)>, floor: f64) -> f64 {
    let (distance, size) = pairs
        .fold((0.0, 0.0), |(distance, size), (got, exact)| (distance + (got - exact).powi(2), size + exact * exact));
    let error = f64::sqrt(distance) / (f64::sqrt(size) + floor);
    if error.is_finite() { error } else { 1.0 }
}

/// 1 if anything after the first `written` numbers has changed.
fn trespass(before: &[f32], after: &[f32], written: usize) -> f64 {
    f64::from(before[written..] != after[written..])
}
