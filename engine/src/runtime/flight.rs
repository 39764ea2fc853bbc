//! One batch on its way through the executors. It can be left between any two of them, and taken up again.

use std::ops::Range;
use std::task::{Poll, ready};

use super::devices::Devices;
use super::features;
use super::moves::Moves;
use super::narrow::{gather, kept_rows, narrow};
use super::runner::Stub;
use super::segments::{Segments, run_of};
use crate::gpu::{Fetched, Inputs, QueuedStep, Start};
use crate::plan::Target;
use crate::program::{Batch, EmbeddingSum, MAX_GUESS, MAX_LOGIT_ROWS, MAX_SEQUENCES, Outcome, Wanted};
use crate::sample::{Logprobs, require_finite};
use crate::{Error, Result};

pub struct Flight {
    pub stub: Stub,
    batch: Batch,
    /// Where its stages run.
    route: Segments,
    /// The moves of pages that must be made before it begins.
    moves: Moves,
    /// The stages that have been neither run nor queued: those before the output stage, or all of a head's.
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
    /// An input stage on the CPU runs at once, as does a head's embedding. They read the model's file, and so are all that
    /// can fail while the executors are sound. Only if that succeeds does it take the `moves`.
    pub fn new(batch: Batch, route: Segments, stub: Stub, moves: &mut Moves, devices: &mut Devices) -> Result<Self> {
        let mut flight = Self {
            stub,
            route,
            stages: 0..devices.output().1,
            kept: None,
            moves: Moves::default(),
            table_rows: Vec::new(),
            outputs: 0..batch.outputs().len(),
            residual: Vec::new(),
            owes_hidden: false,
            queued: None,
            outcomes: Vec::new(),
            batch,
        };
        if let Some(head) = devices.head.as_ref().filter(|_| flight.batch.is_for_head()) {
            (flight.residual, flight.owes_hidden) = (head.pair(&flight.batch)?, !flight.outputs.is_empty());
            flight.stages = head.first..if flight.owes_hidden { head.end } else { head.end_of_caching };
            flight.outputs = 0..0;
        } else {
            flight.begin_with_model(devices)?;
        }
        Ok(Self { moves: std::mem::take(moves), ..flight })
    }

    fn begin_with_model(&mut self, devices: &mut Devices) -> Result<()> {
        let batch = &self.batch;
        self.table_rows.resize(devices.tables.len(batch.rows()), 0.0);
        if devices.segments[0].0 == Target::Cpu {
            self.residual.resize(batch.rows() * devices.width, 0.0);
            devices.cpu.run(0..1, batch, &mut self.table_rows, &mut self.residual)?;
            devices.encoder.iter().try_for_each(|encoder| encoder.add_to(batch, &mut self.residual))?;
            self.stages.start = 1;
        }
        if let Some(rows) = features::level(batch, 0, devices.width) {
            features::replace_in_tables(devices, rows, &mut self.table_rows);
            (self.residual, self.stages.start) = (rows.to_vec(), 1);
        }
        // A head needs the hidden states of the rows that have an outcome, and of all rows to fill its own cache.
        let fills_head = devices.head.as_ref().is_some_and(|head| head.has_cache());
        self.owes_hidden = fills_head
            || devices.head.is_some() && !self.outputs.is_empty()
            || batch.sequences.iter().any(|sequence| matches!(sequence.wanted, Wanted::Hidden | Wanted::Pooled(_)));
        match devices.last_feed_forward() {
            Some(stage) if self.outputs.is_empty() && !self.owes_hidden => self.stages.end = stage,
            Some(_) if !fills_head => self.kept = kept_rows(batch),
            _ => {}
        }
        Ok(())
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

    /// Whether it can be forgotten. If nobody wants its outcomes, a GPU's buffers are first taken back for later steps.
    pub fn is_spent(&mut self, devices: &mut Devices) -> bool {
        if !(self.stub.is_abandoned() && self.is_launched()) {
            return false;
        }
        if let Some((index, step, _)) =
            self.queued.take_if(|(index, step, _)| devices.gpu(*index).status(step).is_ready())
        {
            // A device that has failed says so to the next batch.
            let _ = devices.gpu(index).receive(step);
        }
        self.queued.is_none()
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
            ready!(if self.batch.is_for_head() { self.run_head(devices) } else { self.run_layers(devices) })?;
        } else if std::mem::take(&mut self.owes_hidden) {
            self.give_hidden(devices)?;
        } else {
            ready!(self.run_output(devices))?;
        }
        Poll::Ready(Ok(()))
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
        let (target, end) = run_of(&self.route, self.stages.start);
        let mut stages = self.stages.start..end.min(self.stages.end - usize::from(self.kept.is_some()));
        if target == Target::Cpu {
            ready!(devices.turn_of_the_cpu());
        }
        // The host adds a view's further features, so the residual stream comes back for each.
        let mut stops_early = false;
        for (stage, rows) in features::stops(&self.batch, devices.width) {
            if stage + 1 == stages.start {
                self.residual.iter_mut().zip(rows).for_each(|(value, feature)| *value += feature);
            } else if stages.contains(&stage) {
                (stages.end, stops_early) = (stage + 1, true);
            }
        }
        match target {
            Target::Gpu(index) => self.enqueue(devices, index, stages.clone(), stops_early)?,
            Target::Cpu => {
                stages.end = if devices.allowance.is_some() { stages.start + 1 } else { stages.end };
                devices.cpu.run(stages.clone(), &self.batch, &mut self.table_rows, &mut self.residual)?;
            }
        }
        self.stages.start = stages.end;
        Poll::Ready(Ok(()))
    }

    /// Runs or queues the next of a head's stages. Its one output comes when its output stage is among them.
    fn run_head(&mut self, devices: &mut Devices) -> Poll<Result<()>> {
        let ((target, end), first) = (run_of(&self.route, self.stages.start), self.stages.start);
        let stages = first..if target == Target::Cpu { first + 1 } else { end.min(self.stages.end) };
        let has_output = devices.head.as_ref().is_some_and(|head| stages.contains(&head.output));
        let (batch, outputs) = (&self.batch, if has_output { self.batch.outputs() } else { Vec::new() });
        if let Target::Gpu(index) = target {
            let fetched = 0..if self.owes_hidden || stages.end < self.stages.end { batch.rows() } else { 0 };
            let (gpu, inputs) =
                (devices.gpu(index), Inputs { batch, start: Start::Residual(&self.residual, &[]), outputs: &outputs });
            let step = gpu.enqueue(stages.clone(), inputs, &[fetched]).map_err(|error| gpu.fatal(error))?;
            self.queued = Some((index, step, 0..outputs.len()));
        } else {
            ready!(devices.turn_of_the_cpu());
            if has_output {
                let outcomes = devices.cpu.outcomes(first, batch, &self.residual, &outputs)?;
                self.outcomes.extend(outcomes.into_iter().map(|outcome| (0, outcome)));
            } else {
                devices.cpu.run_resizing(first, batch, &mut self.residual)?;
            }
        }
        self.stages.start = stages.end;
        Poll::Ready(Ok(()))
    }

    fn run_output(&mut self, devices: &mut Devices) -> Poll<Result<()>> {
        if let (Target::Gpu(index), stage) = devices.output() {
            return Poll::Ready(self.enqueue(devices, index, stage..stage, false));
        }
        ready!(devices.turn_of_the_cpu());
        let outputs =
            &self.batch.outputs()[self.outputs.start..self.outputs.end.min(self.outputs.start + MAX_LOGIT_ROWS)];
        let outcomes = devices.cpu.outcomes(devices.output().1, &self.batch, &self.residual, outputs)?;
        self.outcomes.extend(outputs.iter().map(|output| output.sequence).zip(outcomes));
        self.outputs.start += outputs.len();
        Poll::Ready(Ok(()))
    }

    /// Queues `stages` on a GPU, and the next outputs if the output stage follows them there. Logits are megabytes a
    /// row, so only one round of them is under way at a time. If it `stops_early`, the host wants the residual stream.
    fn enqueue(&mut self, devices: &mut Devices, index: usize, stages: Range<usize>, stops_early: bool) -> Result<()> {
        let (all, has_output) = (self.batch.outputs(), devices.output().0 == Target::Gpu(index));
        let ends_layers = stages.end == self.stages.end;
        let left = &all[self.outputs.clone()];
        let sampled = left.partition_point(|output| output.draw.is_some());
        let most = if sampled > MAX_SEQUENCES { MAX_SEQUENCES } else { (sampled + 1).next_multiple_of(MAX_LOGIT_ROWS) };
        let count = if ends_layers && has_output { left.len().min(most) } else { 0 };
        let is_needed_elsewhere = if ends_layers {
            self.owes_hidden || !has_output && !left.is_empty()
        } else {
            stops_early || run_of(&self.route, stages.end).0 != Target::Gpu(index)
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
        let token = |(token, logprobs): (u32, Option<Logprobs>)| {
            let outcome = logprobs.map_or(Outcome::Token(token), Outcome::Scored);
            ((token as usize) < vocabulary).then_some(outcome).ok_or(Error::NonFiniteLogits)
        };
        let row = |row: &[f32]| require_finite(row).map(|()| Outcome::Logits(row.to_vec()));
        let outcomes = tokens.into_iter().map(token).chain(logits.chunks_exact(vocabulary).map(row));
        self.outcomes.extend(self.batch.outputs()[outputs].iter().map(|output| output.sequence).zip(outcomes));
    }

    fn give_hidden(&mut self, devices: &Devices) -> Result<()> {
        if self.batch.is_for_head() {
            self.outcomes.push((0, Ok(Outcome::Hidden(std::mem::take(&mut self.residual)))));
            return Ok(());
        }
        let normed = |rows: Range<usize>| {
            let mut states = self.residual[rows.start * devices.width..rows.end * devices.width].to_vec();
            if let Some(norm) = &devices.final_norm {
                states.chunks_exact_mut(devices.width).for_each(|row| norm.apply(row));
            }
            states
        };
        let hidden = |states: Vec<f32>| require_finite(&states).map(|()| Outcome::Hidden(states));
        let (mut texts, mut pooled) = (Vec::new(), Vec::new());
        for (index, (sequence, rows)) in self.batch.with_rows().enumerate() {
            let last = |count: usize| rows.end - count..rows.end;
            match (&sequence.wanted, &devices.head) {
                (Wanted::Hidden, _) => self.outcomes.push((index, hidden(normed(rows)))),
                (wanted @ &Wanted::Pooled(pooling), _) => {
                    let mut sum = EmbeddingSum::new(devices.width, pooling);
                    sum.add(&normed(last(wanted.last_rows(rows.len()))));
                    pooled.extend(sum.embedding());
                    texts.push(index);
                }
                (wanted, Some(head)) => {
                    let count = if head.has_cache() { rows.len() } else { wanted.last_rows(rows.len()).min(MAX_GUESS) };
                    let states = last(count).map(|row| normed(row..row + 1));
                    self.outcomes.push((index, Ok(Outcome::ForHead(states.collect()))));
                }
                _ => {}
            }
        }
        if !texts.is_empty() {
            let pooled = if let Some(readout) = &devices.readout { readout.run(pooled)? } else { pooled };
            let vectors = pooled.chunks(pooled.len() / texts.len()).map(|vector| hidden(vector.to_vec()));
            self.outcomes.extend(texts.into_iter().zip(vectors));
        }
        Ok(())
    }
}
