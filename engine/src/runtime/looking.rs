//! Runs a loaded tower on one view. It waits for its GPU, so it is for a thread that has nothing else to do.

use std::ops::Range;

use onecopy_loader::gguf::Gguf;

use super::Executors;
use super::segments::run_of;
use crate::gpu::{Inputs, Start};
use crate::plan::Target;
use crate::program::{Batch, Features, Grid, Mutual, PROJECTED_ROWS, Sequence, Tower, View};
use crate::sample::require_finite;
use crate::{Error, Result};

pub struct Looking<'a> {
    pub tower: &'a Tower,
    pub file: &'a Gguf,
    pub executors: &'a mut Executors,
    /// This is asked before each stage.
    pub is_cancelled: &'a (dyn Fn() -> bool + Sync),
}

impl Looking<'_> {
    /// The features of a view that has these `tokens` and these `patches` of pixels.
    pub fn features(&mut self, tokens: Grid, patches: Vec<f32>) -> Result<Features> {
        let Tower { program, design } = self.tower;
        let grid = design.layout.patches(tokens);
        let mut whole = batch_of(grid.len());
        whole.sequences[0].sight.view =
            Some(View { start: 0, grid, is_spatial: true, mutual: Mutual::Nowhere, features: None });
        let mut rows = self.run(Tower::PATCHES, &whole, patches)?;
        design.positions.add_to(&mut rows, grid, self.file)?;

        let (mut levels, mut next) = (vec![Vec::new(); design.levels.len()], Tower::PATCHES.end);
        // The first level comes from the last layer, so it is made last.
        for index in (1..levels.len()).chain([0]) {
            let level = design.levels[index];
            rows = self.run(std::mem::replace(&mut next, level.source + 1)..level.source + 1, &whole, rows)?;
            let merged = design.merging.merge(&rows, grid.len() / tokens.len(), program.width, self.file)?;
            let width = merged.len() / tokens.len();
            for some in merged.chunks(PROJECTED_ROWS * width) {
                let stage = level.projector..level.projector + 1;
                levels[index].extend(self.run(stage, &batch_of(some.len() / width), some.to_vec())?);
            }
        }
        let features = levels.concat();
        let damaged = |_| Error::InvalidModel("its vision tower computes numbers that are not finite".into());
        require_finite(&features).map(|()| features.into()).map_err(damaged)
    }

    /// Takes `rows` through `stages`. Between those they stay on a GPU.
    fn run(&mut self, stages: Range<usize>, batch: &Batch, mut rows: Vec<f32>) -> Result<Vec<f32>> {
        for stage in stages.clone() {
            if (self.is_cancelled)() {
                return Err(Error::Cancelled);
            }
            let devices = &mut self.executors.devices;
            let (Target::Gpu(index), _) = run_of(&devices.segments, stage) else {
                devices.cpu.run_resizing(stage, batch, &mut rows)?;
                continue;
            };
            let start = if stage == stages.start { Start::Residual(&rows, &[]) } else { Start::Scratch(&[]) };
            let fetched = 0..if stage + 1 == stages.end { batch.rows() } else { 0 };
            let step =
                devices.gpu(index).enqueue(stage..stage + 1, Inputs { batch, start, outputs: &[] }, &[fetched])?;
            self.executors.block_on(|executors| executors.devices.gpu(index).status(&step))?;
            rows = self.executors.devices.gpu(index).receive(step)?.residual;
        }
        Ok(rows)
    }
}

fn batch_of(rows: usize) -> Batch {
    let mut batch = Batch::of(Sequence::in_first_pages(0..rows, []));
    batch.deal_scratch_pages();
    batch
}
