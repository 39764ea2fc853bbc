//! One batch on its way through the executors. It can be left between any two of them, and taken up again.

use std::ops::Range;
use std::task::{Poll, ready};

use super::devices::{Devices, Segments};
use super::moves::Moves;
use super::narrow::{gather, kept_rows, narrow};
use super::runner::Stub;
use crate::gpu::{Fetched, Inputs, QueuedStep, Start};
use crate::plan::Target;
use crate::program::{Batch, MAX_LOGIT_ROWS, Outcome, Wanted};
use crate::sample::require_finite;
use crate::{Error, Result};

pub struct Flight {
    pub stub: Stub,
    batch: Batch,
    /// Where its stages run.
    route: Segments,
    /// The moves of pages that must be made before it begins.
    moves: Moves,
    /// The stages before the output stage that have been neither run nor queued.
    stages: Range<usize>,
    /// The only rows that the last of those stages needs, until the batch is narrowed to them.
    kept: Option<Vec<Range<usize>>>,
    /// The outputs that have been neither computed nor queued.
    outputs: Range<usize>,
    /// The residual stream while it is on the host.
    residual: Vec<f32>,
    /// Its rows of the tables that stay in the file.
    table_rows: Vec<f32>,
    /// Whether hidden states are wanted, and have not been taken from the residual stream.
    owes_hidden: bool,
    /// What a GPU is doing for it, with that GPU's index and the outputs that it is for.
    queued: Option<(usize, QueuedStep, Range<usize>)>,
    /// The outcomes that nobody has taken yet, each with the index of its sequence.
    pub outcomes: Vec<(usize, Result<Outcome>)>,
}

impl Flight {
    /// An input stage on the CPU runs at once. It reads the model's file, and so is the one stage that can fail while
    /// the executors are sound. Only if that succeeds does it take the `moves`.
    pub fn new(batch: Batch, route: Segments, stub: Stub, moves: &mut Moves, devices: &mut Devices) -> Result<Self> {
        let (mut stages, mut residual) = (0..devices.output().1, Vec::new());
        let mut table_rows = vec![0.0; devices.tables.len(batch.rows())];
        if devices.segments[0].0 == Target::Cpu {
            residual.resize(batch.rows() * devices.width, 0.0);
            devices.cpu.run(0..1, &batch, &mut table_rows, &mut residual)?;
            stages.start = 1;
        }
        let outputs = 0..batch.outputs().len();
        let owes_hidden = batch.sequences.iter().any(|sequence| matches!(sequence.wanted, Wanted::Hidden));
        let mut kept = None;
        match devices.last_feed_forward() {
            Some(stage) if outputs.is_empty() && !owes_hidden => stages.end = stage,
            Some(_) => kept = kept_rows(&batch),
            None => {}
        }
        Ok(Self {
            stub,
            batch,
            route,
            stages,
            kept,
            moves: std::mem::take(moves),
            table_rows,
            outputs,
            residual,
            owes_hidden,
            queued: None,
            outcomes: Vec::new(),
        })
    }

    pub fn is_past_its_layers(&self) -> bool {
        self.stages.is_empty()
    }

    /// Whether it needs nothing more of the executors' scratch, so that another batch can begin.
    pub fn is_launched(&self) -> bool {
        let is_streaming = self.queued.as_ref().is_some_and(|(_, step, _)| step.is_streaming());
        self.is_past_its_layers() && !is_streaming && (self.outputs.is_empty() || self.stub.is_abandoned())
    }

    pub fn is_done(&self) -> bool {
        self.is_launched() && self.queued.is_none() && !self.owes_hidden
    }

    /// Does the next thing: takes in what a GPU has done, runs or queues some stages, or gives some outcomes.
    pub fn advance(&mut self, devices: &mut Devices) -> Poll<Result<()>> {
        ready!(self.moves.advance(devices))?;
        if let Some((index, step, _)) = &mut self.queued {
            if step.is_streaming() {
                return devices.stream(*index, step);
            }
            ready!(devices.gpu(*index).status(step))?;
        }
        if let Some((index, step, outputs)) = self.queued.take() {
            let fetched = devices.gpu(index).receive(step).map_err(|error| devices.gpu(index).fatal(error))?;
            self.take_in(fetched, outputs, devices.vocabulary);
        } else if !self.stages.is_empty() {
            ready!(self.run_layers(devices))?;
        } else if std::mem::take(&mut self.owes_hidden) {
            self.give_hidden(devices);
        } else {
            ready!(self.run_output(devices))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Where `stage` runs, and the end of its run there.
    fn run_of(&self, stage: usize) -> (Target, usize) {
        let (target, run) = &self.route[self.route.partition_point(|(_, run)| run.end <= stage)];
        (*target, run.end)
    }

    fn run_layers(&mut self, devices: &mut Devices) -> Poll<Result<()>> {
        if let Some(kept) = self.kept.take_if(|_| self.stages.len() == 1) {
            let rows = self.batch.rows();
            // A GPU has read back only these rows.
            if self.residual.len() == rows * devices.width {
                self.residual = gather(&self.residual, rows, &kept);
            }
            let tables = devices.tables.split(&self.table_rows, rows).into_iter();
            self.table_rows = tables.flat_map(|table| gather(table, rows, &kept)).collect();
            self.route.clone_from(&devices.segments);
            narrow(&mut self.batch, &kept);
        }
        let (target, end) = self.run_of(self.stages.start);
        let mut stages = self.stages.start..end.min(self.stages.end - usize::from(self.kept.is_some()));
        match target {
            Target::Gpu(index) => self.enqueue(devices, index, stages.clone())?,
            Target::Cpu => {
                ready!(devices.turn_of_the_cpu());
                stages.end = if devices.allowance.is_some() { stages.start + 1 } else { stages.end };
                devices.cpu.run(stages.clone(), &self.batch, &mut self.table_rows, &mut self.residual)?;
            }
        }
        self.stages.start = stages.end;
        Poll::Ready(Ok(()))
    }

    fn run_output(&mut self, devices: &mut Devices) -> Poll<Result<()>> {
        if let (Target::Gpu(index), stage) = devices.output() {
            return Poll::Ready(self.enqueue(devices, index, stage..stage));
        }
        ready!(devices.turn_of_the_cpu());
        let outputs =
            &self.batch.outputs()[self.outputs.start..self.outputs.end.min(self.outputs.start + MAX_LOGIT_ROWS)];
        let outcomes = devices.cpu.outcomes(&self.batch, &self.residual, outputs)?;
        self.outcomes.extend(outputs.iter().map(|output| output.sequence).zip(outcomes));
        self.outputs.start += outputs.len();
        Poll::Ready(Ok(()))
    }

    /// Queues `stages` on a GPU, and the next outputs if the output stage follows them there. Logits are megabytes a
    /// row, so only one round of them is under way at a time.
    fn enqueue(&mut self, devices: &mut Devices, index: usize, stages: Range<usize>) -> Result<()> {
        let (all, has_output) = (self.batch.outputs(), devices.output().0 == Target::Gpu(index));
        let ends_layers = stages.end == self.stages.end;
        let left = &all[self.outputs.clone()];
        let sampled = left.partition_point(|output| output.draw.is_some());
        let count =
            if ends_layers && has_output { left.len().min((sampled + 1).next_multiple_of(MAX_LOGIT_ROWS)) } else { 0 };
        let is_needed_elsewhere = if ends_layers {
            self.owes_hidden || !has_output && !left.is_empty()
        } else {
            self.run_of(stages.end).0 != Target::Gpu(index)
        };
        let whole = 0..if is_needed_elsewhere { self.batch.rows() } else { 0 };
        let kept = self.kept.as_deref().filter(|_| stages.end + 1 == self.stages.end);
        let fetched_rows = kept.unwrap_or(std::slice::from_ref(&whole));

        let (tables, gpu) = (devices.tables.split(&self.table_rows, self.batch.rows()), devices.gpu(index));
        let start = match stages.start {
            0 => Start::Tokens,
            _ if self.residual.is_empty() => Start::Scratch(&[]),
            _ => Start::Residual(&self.residual, &tables),
        };
        let inputs = Inputs { batch: &self.batch, start, outputs: &left[..count] };
        let step = gpu.enqueue(stages, inputs, fetched_rows).map_err(|error| gpu.fatal(error))?;
        self.queued = Some((index, step, self.outputs.start..self.outputs.start + count));
        self.outputs.start += count;
        Ok(())
    }

    fn take_in(&mut self, Fetched { residual, logits, tokens }: Fetched, outputs: Range<usize>, vocabulary: usize) {
        self.residual = residual;
        let token =
            |token: u32| ((token as usize) < vocabulary).then_some(Outcome::Token(token)).ok_or(Error::NonFiniteLogits);
        let row = |row: &[f32]| require_finite(row).map(|()| Outcome::Logits(row.to_vec()));
        let outcomes = tokens.into_iter().map(token).chain(logits.chunks_exact(vocabulary).map(row));
        self.outcomes.extend(self.batch.outputs()[outputs].iter().map(|output| output.sequence).zip(outcomes));
    }

    fn give_hidden(&mut self, devices: &Devices) {
        for (index, (sequence, rows)) in self.batch.with_rows().enumerate() {
            if let Wanted::Hidden = sequence.wanted {
                let mut states = self.residual[rows.start * devices.width..rows.end * devices.width].to_vec();
                states.chunks_exact_mut(devices.width).for_each(|row| devices.final_norm.apply(row));
                self.outcomes.push((index, require_finite(&states).map(|()| Outcome::Hidden(states))));
            }
        }
    }
}
