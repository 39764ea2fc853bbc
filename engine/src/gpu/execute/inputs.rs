//! What a step sends to the device before its first dispatch.

use bytemuck::{bytes_of, cast_slice};

use super::cache::Cache;
use super::resident::Resident;
use super::uniforms::{SamplerHeader, SequenceUniform, StepUniform};
use crate::gpu::lower::fused::ScratchSlot;
use crate::program::Sequence;
use crate::sample::Draw;

/// What a step starts from.
#[derive(Debug, Clone, Copy)]
pub enum Feed<'a> {
    Tokens(&'a [u32]),
    /// The token that was last sampled for the step's one sequence.
    Sampled,
    /// The residual stream and the tokens' rows of each of the program's tables, all `[tokens, width]`.
    Residual(&'a [f32], &'a [&'a [f32]]),
    /// The scratch that the last step left.
    Kept,
}

pub struct Inputs<'a> {
    feed: Feed<'a>,
    sequences: &'a [Sequence<'a, Cache>],
    step: StepUniform,
    uniforms: Vec<SequenceUniform>,
    /// The sampler's header and the recent tokens. It is empty unless a token is to be sampled.
    sampler: Vec<u8>,
    /// Whether the token being fed counts as recent for penalties, although the host has yet to see it.
    penalises_sampled: bool,
}

impl<'a> Inputs<'a> {
    /// `outputs` are the rows whose logits are wanted.
    pub fn new(feed: Feed<'a>, sequences: &'a [Sequence<'a, Cache>], outputs: &[usize]) -> Self {
        let mut step = StepUniform { outputs: outputs.len() as u32, ..Default::default() };
        step.output_rows.iter_mut().zip(outputs).for_each(|(slot, &row)| *slot = row as u32);
        let uniform = |sequence: &Sequence<'_, Cache>| {
            let [tokens, position, bank] = [sequence.tokens, sequence.position, sequence.bank].map(|n| n as u32);
            step.tokens += tokens;
            SequenceUniform {
                first_row: step.tokens - tokens,
                tokens,
                position,
                bank,
                is_long: sequence.cache.is_long.into(),
            }
        };
        let uniforms = sequences.iter().map(uniform).collect();
        Self { feed, sequences, step, uniforms, sampler: Vec::new(), penalises_sampled: false }
    }

    pub fn add_draw(&mut self, draw: &Draw<'_>, vocabulary: usize) {
        self.penalises_sampled = matches!(self.feed, Feed::Sampled) && draw.rules.penalty_window() > 0;
        let header = SamplerHeader::new(draw, self.penalises_sampled.into(), vocabulary);
        self.sampler = [bytes_of(&header), cast_slice(draw.recent)].concat();
    }

    /// Records the copies within the device, and returns the bytes to send to the start of each buffer.
    pub fn record<'b>(
        &'b self,
        resident: &'b Resident,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Vec<(&'b wgpu::Buffer, &'b [u8])> {
        let mut writes = vec![(&resident.step, bytes_of(&self.step))];
        let sequences = self.sequences.iter().zip(&self.uniforms);
        writes.extend(sequences.map(|(sequence, uniform)| (&sequence.cache.sequence, bytes_of(uniform))));
        let sampled = || &self.sequences[0].cache.sampled;
        match self.feed {
            Feed::Tokens(tokens) => writes.push((&resident.tokens, cast_slice(tokens))),
            Feed::Residual(residual, tables) => {
                writes.push((resident.scratch(ScratchSlot::Residual), cast_slice(residual)));
                let wanted = |(table, rows): (usize, &&'b [f32])| {
                    Some((resident.reserved(ScratchSlot::Table(table))?, cast_slice(rows)))
                };
                writes.extend(tables.iter().enumerate().filter_map(wanted));
            }
            Feed::Sampled => encoder.copy_buffer_to_buffer(sampled(), 0, &resident.tokens, 0, 4),
            Feed::Kept => {}
        }
        if !self.sampler.is_empty() {
            writes.push((&resident.sampler, &self.sampler));
        }
        if self.penalises_sampled {
            encoder.copy_buffer_to_buffer(sampled(), 0, &resident.sampler, self.sampler.len() as u64, 4);
        }
        writes
    }
}
