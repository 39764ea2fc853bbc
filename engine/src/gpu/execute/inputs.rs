//! Turns a batch into a list of commands, with all that must reach the device before the first of them.

use std::borrow::Cow;

use bytemuck::{Pod, cast_slice};

use super::executor::Executor;
use super::uniforms::{DrawRecord, StepUniform};
use crate::Result;
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::lower::work::WorkLists;
use crate::gpu::queue::command::{Command, CommandList, Dispatch};
use crate::gpu::queue::transfer::TransferBuffers;
use crate::program::{Batch, Input, MAX_LOGIT_ROWS, Output};

/// What a step on one GPU starts from.
#[derive(Debug, Clone, Copy)]
pub enum Start<'a> {
    /// The batch's own input.
    Tokens,
    /// The residual stream and the tokens' rows of each of the program's tables, all `[tokens, width]`.
    Residual(&'a [f32], &'a [&'a [f32]]),
    /// The scratch that the last step left, after these numbers are written to the start of their slots.
    Scratch(&'a [(ScratchSlot, &'a [f32])]),
}

/// What one GPU is to know of a step.
#[derive(Debug, Clone, Copy)]
pub struct Inputs<'a> {
    pub batch: &'a Batch,
    pub start: Start<'a>,
    /// The rows that go through the output stage, those that are sampled first.
    pub outputs: &'a [Output<'a>],
}

/// What is written to the start of each buffer, and then copied from the tokens that the last batch sampled.
#[derive(Default)]
struct Opening<'a> {
    writes: Vec<(&'a wgpu::Buffer, Cow<'a, [u8]>)>,
    /// The index of a sampled token, the buffer and the index that it goes to, and how many follow in both.
    copies: Vec<(usize, &'a wgpu::Buffer, usize, usize)>,
}

impl<'a> Opening<'a> {
    fn write<T: Pod>(&mut self, buffer: &'a wgpu::Buffer, values: &[T]) {
        self.writes.push((buffer, cast_slice(values).to_vec().into()));
    }

    fn lend<T: Pod>(&mut self, buffer: &'a wgpu::Buffer, values: &'a [T]) {
        self.writes.push((buffer, cast_slice(values).into()));
    }

    fn copy_sampled(&mut self, from: usize, buffer: &'a wgpu::Buffer, to: usize) {
        match self.copies.last_mut() {
            Some((first, same, at, count)) if *same == buffer && (*first + *count, *at + *count) == (from, to) => {
                *count += 1;
            }
            _ => self.copies.push((from, buffer, to, 1)),
        }
    }
}

impl Executor {
    /// The list that sends `inputs`, and runs each of `sections` on its number of rows. It has no closing yet.
    pub(in crate::gpu) fn command_list(
        &self,
        inputs: Inputs<'_>,
        sections: &[(&[Dispatch], usize)],
        transfers: &mut TransferBuffers,
    ) -> Result<CommandList> {
        let mut lists = WorkLists::new(inputs.batch);
        let commands = self.commands(sections, &mut lists);
        let mut opening = Opening::default();
        for (kind, list) in &lists.made {
            opening.lend(&self.resident.work[kind], &list.words);
        }
        self.add_start(inputs, &mut opening);
        self.add_outputs(inputs, &mut opening);

        let context = &*self.context;
        context.checked(0, || {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            let writes: Vec<_> = opening.writes.iter().map(|(buffer, bytes)| (*buffer, 0, &bytes[..])).collect();
            transfers.send(context, &mut encoder, &writes)?;
            for &(from, buffer, to, count) in &opening.copies {
                let [from, to, size] = [from, to, count].map(|tokens| 4 * tokens as u64);
                encoder.copy_buffer_to_buffer(&self.resident.sampled, from, buffer, to, size);
            }
            Ok(CommandList { opening: Some(encoder), commands, closing: None })
        })
    }

    /// A command for each dispatch that has work, or for each piece of its pool.
    pub(super) fn commands(&self, sections: &[(&[Dispatch], usize)], lists: &mut WorkLists<'_>) -> Vec<Command> {
        let mut commands = Vec::new();
        for (dispatch, rows) in sections.iter().flat_map(|&(all, rows)| all.iter().map(move |one| (one, rows))) {
            let each = dispatch.launch.workloads(rows, dispatch.launch.pool.map(|stage| self.pool(stage)), lists);
            commands.extend(each.map(|(piece, workload)| Command {
                dispatch: dispatch.clone(),
                piece: piece.cloned(),
                workload,
            }));
        }
        commands
    }

    fn add_start<'a>(&'a self, Inputs { batch, start, .. }: Inputs<'a>, opening: &mut Opening<'a>) {
        let resident = &self.resident;
        match start {
            Start::Tokens => {
                if batch.sequences.iter().any(|sequence| matches!(sequence.input, Input::Tokens(_))) {
                    opening.write(&resident.tokens, &batch.tokens());
                }
                for (sequence, rows) in batch.with_rows() {
                    if let Input::Sampled(index) = sequence.input {
                        opening.copy_sampled(index, &resident.tokens, rows.start);
                    }
                }
            }
            Start::Residual(residual, tables) => {
                opening.lend(resident.scratch(ScratchSlot::Residual), residual);
                for (table, rows) in tables.iter().enumerate() {
                    if let Some(buffer) = resident.reserved(ScratchSlot::Table(table)) {
                        opening.lend(buffer, rows);
                    }
                }
            }
            Start::Scratch(slots) => {
                slots.iter().for_each(|&(slot, values)| opening.lend(resident.scratch(slot), values))
            }
        }
    }

    /// Adds each round's uniform, and the draws with their recent tokens.
    fn add_outputs<'a>(&'a self, Inputs { batch, outputs, .. }: Inputs<'_>, opening: &mut Opening<'a>) {
        // The layers read the first round's uniform, so it is written even if there is no output.
        let rounds = outputs.chunks(MAX_LOGIT_ROWS).chain(outputs.is_empty().then_some(outputs));
        for (round, outputs) in rounds.enumerate() {
            let [count, first_output, tokens] = [outputs.len(), round * MAX_LOGIT_ROWS, batch.rows()].map(|n| n as u32);
            let mut step = StepUniform { outputs: count, first_output, tokens, ..Default::default() };
            step.output_rows.iter_mut().zip(outputs).for_each(|(slot, output)| *slot = output.row as u32);
            opening.write(&self.resident.steps[round], &[step]);
        }
        let (mut draws, mut recent) = (Vec::new(), Vec::new());
        for (sequence, draw) in outputs.iter().map_while(|output| Some((output.sequence, output.draw?))) {
            let first = recent.len();
            recent.extend(&draw.recent);
            // The top bit is the kernel's `SUPPRESSED`.
            recent.extend(draw.suppressed.iter().map(|token| token | 1 << 31));
            // The token being fed counts as recent, although the host has yet to see it.
            if let (Input::Sampled(index), 1..) = (&batch.sequences[sequence].input, draw.rules.penalty_window()) {
                opening.copy_sampled(*index, &self.resident.recent, recent.len());
                recent.push(0);
            }
            draws.push(DrawRecord::new(draw, first..recent.len(), self.vocabulary));
        }
        opening.write(&self.resident.draws, &draws);
        opening.write::<u32>(&self.resident.recent, &recent);
    }
}
