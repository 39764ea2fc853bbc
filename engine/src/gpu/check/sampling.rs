//! The sampling kernels, which must sample the token that the CPU samples from the same logits and noise.

use super::KernelCheck;
use super::trial::{Trial, batch_of, noise};
use crate::gpu::execute::inputs::{Inputs, Start};
use crate::gpu::lower::fused::ScratchSlot;
use crate::program::{MAX_LOGIT_ROWS, Output};
use crate::sample::Draw;
use crate::{Result, Sampling};

pub(super) fn check(trial: &mut Trial<'_>) -> Result<KernelCheck> {
    let unfiltered = Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, ..Sampling::default() };
    let penalised = Sampling { repeat_penalty: 2.0, frequency_penalty: 0.5, ..Sampling::greedy() };
    let all_rules =
        [Sampling::greedy(), penalised, Sampling::default(), unfiltered, Sampling { top_p: 0.5, ..unfiltered }];
    let mut wrong = false;
    // One row alone, as many as a round has, and a few.
    for seeds in [0..1, 1..1 + MAX_LOGIT_ROWS, 9..9 + MAX_LOGIT_ROWS, 17..20] {
        let (mut all_logits, mut draws, mut expected) = (Vec::new(), Vec::new(), Vec::new());
        for seed in seeds {
            // The noise is cubed, so that a few stand out, as in a model's logits.
            let logits = noise(seed as u64, trial.executor.vocabulary).into_iter().map(|x| x.powi(3) * 2.0);
            let (mut logits, rules) = (Vec::from_iter(logits), all_rules[seed % all_rules.len()]);
            let best = Draw::after(Sampling::greedy(), &[], 0).sample(&mut logits);
            let draw = Draw { rules, recent: vec![best], suppressed: vec![], noise: rules.noise(seed) };
            all_logits.extend(&logits);
            expected.push(draw.sample(&mut logits));
            draws.push(draw);
        }
        wrong |= trial.sample(&all_logits, &draws)? != expected;
    }
    Ok(KernelCheck { kernel: "sampling".into(), error: f64::from(wrong), tolerance: 0.0 })
}

impl Trial<'_> {
    /// Samples a token from each row of `logits`.
    fn sample(&mut self, logits: &[f32], draws: &[Draw]) -> Result<Vec<u32>> {
        let outputs: Vec<_> = draws.iter().map(|draw| Output { sequence: 0, row: 0, draw: Some(draw) }).collect();
        let (batch, start) = (&batch_of(draws.len()), Start::Scratch(&[(ScratchSlot::Logits, logits)]));
        self.run(Inputs { batch, start, outputs: &outputs }, &self.executor.resident.sampled.clone(), draws.len())
    }
}

#[cfg(test)]
mod tests {
    use onecopy_loader::quant::Format;

    use super::super::tests::{CAPACITY, as_hardware, bench};
    use super::*;
    use crate::gpu::lower::launch;
    use crate::gpu::queue::transfer::TransferBuffers;
    use crate::sample::tests::{assert_draws_follow_the_rules, random_rules};
    use crate::synthetic::Shape;

    fn with_sampler(vocabulary: u32, test: impl FnOnce(&mut dyn FnMut(&[f32], &Draw) -> u32)) {
        let mut bench =
            bench(as_hardware(), &Shape { vocabulary, ..Shape::awkward(Format::Q8_0, Format::Q8_0) }, CAPACITY);
        let (executor, launches) = (&mut bench.executor, launch::sampling(vocabulary));
        executor.pipelines.compile(&executor.context, launches.iter().map(|launch| &launch.kernel)).unwrap();
        let (dispatches, transfers) =
            (&executor.bind(launches, 0).unwrap(), &mut TransferBuffers::new(&executor.context).unwrap());
        let mut trial = Trial { executor, transfers, dispatches, prelude: &[], file: &bench.file };
        test(&mut |logits, draw| trial.sample(logits, std::slice::from_ref(draw)).unwrap()[0]);
    }

    #[test]
    fn draws_follow_the_rules() {
        with_sampler(333, |sample| assert_draws_follow_the_rules(333, sample));
    }

    #[test]
    fn it_samples_what_the_cpu_samples() {
        // More chunks than a workgroup has lanes, and a last one that is not full.
        with_sampler(40_001, |sample| {
            for seed in 0..150 {
                let rules = random_rules(seed);
                // Every third case has few distinct values, so that cuts fall on ties.
                let shape = |x: f32| if seed % 3 == 0 { (x * 3.0).round() } else { x.powi(5) };
                let logits: Vec<_> = noise(seed, 40_001).into_iter().map(shape).collect();
                let mut likely: Vec<u32> = (0..40_001).collect();
                likely.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
                let recent = [likely[0], likely[2], likely[0], likely[40_000]];
                let suppressed = likely[..seed as usize % 4].to_vec();
                let draw = Draw { rules, recent: recent.to_vec(), suppressed, noise: rules.noise(7) };
                assert_eq!(sample(&logits, &draw), draw.sample(&mut logits.clone()), "{rules:?}");
            }
        });
    }

    #[test]
    fn a_logit_that_is_not_finite_is_reported() {
        with_sampler(333, |sample| {
            for (at, value) in [(0, f32::NAN), (332, f32::INFINITY), (256, f32::NEG_INFINITY)] {
                for rules in [Sampling::greedy(), Sampling::default()] {
                    let mut logits = noise(1, 333);
                    logits[at] = value;
                    assert_eq!(
                        sample(&logits, &Draw { rules, recent: vec![], suppressed: vec![], noise: [1, 2] }),
                        u32::MAX
                    );
                }
            }
        });
    }
}
