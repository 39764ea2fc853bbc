//! What the host holds of a model's draft head.

use std::sync::Arc;

use onecopy_loader::gguf::Gguf;

use super::segments::{Segments, segments};
use crate::plan::Target;
use crate::program::{Batch, Input, Program, Role, Table};
use crate::{Result, cpu};

pub struct LoadedHead {
    /// Where the model's stages and its own are held.
    pub segments: Segments,
    /// Its first stage, the end of those that fill its cache, its output stage and the end of all.
    pub first: usize,
    pub end_of_caching: usize,
    pub output: usize,
    pub end: usize,
    file: Arc<Gguf>,
    embedding: Table,
    norms: Option<[cpu::LoadedNorm; 2]>,
}

impl LoadedHead {
    /// There is none if the plan's `targets` end with the model's own stages.
    pub fn load(program: &Program, targets: &[Target], file: &Arc<Gguf>) -> Result<Option<Self>> {
        let (first, end) = (program.stages.len(), targets.len());
        let Some(head) = program.head.as_ref().filter(|_| end > first) else { return Ok(None) };
        let output =
            head.stages.iter().position(|stage| stage.role == Role::Output).expect("a head has an output stage");
        let norms = match &head.norms {
            Some([one, other]) => Some([cpu::LoadedNorm::load(one, file)?, cpu::LoadedNorm::load(other, file)?]),
            None => None,
        };
        Ok(Some(Self {
            segments: segments(targets),
            first,
            end_of_caching: first + head.caching_stages(),
            output: first + output,
            end,
            file: file.clone(),
            embedding: head.embedding.clone(),
            norms,
        }))
    }

    pub fn has_cache(&self) -> bool {
        self.end_of_caching > self.first
    }

    /// What its first stage takes: `[tokens, 2, width]`, each token's embedding and then its hidden state.
    pub fn pair(&self, batch: &Batch) -> Result<Vec<f32>> {
        let width = self.embedding.matrix.columns;
        let mut embedded = vec![0.0; batch.rows() * width];
        self.embedding.look_up(&self.file, &batch.tokens(), &mut embedded)?;
        let hidden = batch.sequences.iter().flat_map(|sequence| match &sequence.input {
            Input::Paired { hidden, .. } => hidden.chunks_exact(width),
            _ => unreachable!("all of a head's batch is for the head"),
        });
        let mut paired = Vec::from_iter(embedded.chunks_exact(width).zip(hidden).flat_map(<[_; 2]>::from)).concat();
        paired.chunks_exact_mut(width).zip(self.norms.iter().flatten().cycle()).for_each(|(row, norm)| norm.apply(row));
        Ok(paired)
    }
}
