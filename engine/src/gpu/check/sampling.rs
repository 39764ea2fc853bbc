//! The sampling kernels, which must pick what the CPU picks from the same logits and noise.

use super::{KernelCheck, Trial, noise};
use crate::gpu::cache::Cache;
use crate::gpu::fuse::Slot;
use crate::gpu::inputs::{Feed, Inputs};
use crate::program::Sequence;
use crate::sample::Draw;
use crate::{Result, Sampling};

pub(super) fn check(trial: &mut Trial<'_>, cache: &mut Cache) -> Result<KernelCheck> {
    let unfiltered = Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, ..Sampling::default() };
    let penalised = Sampling { repeat_penalty: 2.0, frequency_penalty: 0.5, ..Sampling::greedy() };
    let mut wrong = false;
    for (seed, rules) in (0..).zip([
        Sampling::greedy(),
        penalised,
        Sampling::default(),
        unfiltered,
        Sampling { top_p: 0.5, ..unfiltered },
    ]) {
        // Cubed, so that a few stand out, as in a model's logits.
        let logits: Vec<_> = noise(seed, trial.executor.vocabulary).into_iter().map(|x| x.powi(3) * 2.0).collect();
        let best = Draw { rules: &Sampling::greedy(), recent: &[], noise: [0; 2] }.pick(&mut logits.clone());
        let draw = Draw { rules: &rules, recent: &[best], noise: rules.noise(seed as usize) };
        wrong |= trial.pick(cache, &logits, &draw)? != draw.pick(&mut logits.clone());
    }
    Ok(KernelCheck { kernel: "sampling".into(), error: f64::from(wrong), tolerance: 0.0 })
}

impl Trial<'_> {
    pub(super) fn pick(&mut self, cache: &mut Cache, logits: &[f32], draw: &Draw<'_>) -> Result<u32> {
        let sequences = &[Sequence { cache, position: 0, tokens: 1 }];
        let mut inputs = Inputs::new(Feed::Kept, sequences, &[]);
        inputs.add_draw(draw, logits.len());
        let (from, to) = (self.scratch(Slot::Logits), self.executor.resident.picked.clone());
        Ok(self.run(&inputs, sequences, &[(&from, logits)], (&to, 1))?[0])
    }
}
