//! The sampling kernels, which must sample the token that the CPU samples from the same logits and noise, and score it alike.

use super::KernelCheck;
use super::trial::{Trial, batch_of, noise};
use crate::gpu::execute::inputs::{Inputs, Start};
use crate::gpu::execute::uniforms::LOGPROB_WORDS;
use crate::gpu::lower::fused::ScratchSlot;
use crate::program::{MAX_LOGIT_ROWS, Output};
use crate::sample::{Draw, Logprobs, Scoring};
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
            let scoring = Scoring { likeliest: (seed % 4).min(logits.len()), given: None };
            let draw = Draw {
                rules,
                recent: vec![best],
                suppressed: vec![],
                noise: rules.noise(seed),
                scoring: Some(scoring),
            };
            all_logits.extend(&logits);
            let token = draw.sample(&mut logits);
            expected.push(scoring.of(&logits, token));
            draws.push(draw);
        }
        wrong |= !trial.score(&all_logits, &draws)?.iter().zip(&expected).all(|(got, exact)| agree(got, exact));
    }
    Ok(KernelCheck { kernel: "sampling".into(), error: f64::from(wrong), tolerance: 0.0 })
}

/// Whether both have the same tokens, and log-probabilities that differ only by rounding.
fn agree(got: &Logprobs, exact: &Logprobs) -> bool {
    let all = |own: &Logprobs| [(own.token, own.logprob)].into_iter().chain(own.top.clone());
    all(got).zip(all(exact)).all(|(got, exact)| got.0 == exact.0 && (got.1 - exact.1).abs() < 1e-3)
}

impl Trial<'_> {
    /// Samples a token from each row of `logits`, and gives the first `count` words of `result`.
    fn sample(&mut self, logits: &[f32], draws: &[Draw], result: &wgpu::Buffer, count: usize) -> Result<Vec<u32>> {
        let outputs: Vec<_> = draws.iter().map(|draw| Output { sequence: 0, row: 0, draw: Some(draw) }).collect();
        let (batch, start) = (&batch_of(draws.len()), Start::Scratch(&[(ScratchSlot::Logits, logits)]));
        self.run(Inputs { batch, start, outputs: &outputs }, result, count)
    }

    /// The log-probabilities of those `draws` that ask for them.
    fn score(&mut self, logits: &[f32], draws: &[Draw]) -> Result<Vec<Logprobs>> {
        let words =
            self.sample(logits, draws, &self.executor.resident.logprobs.clone(), draws.len() * LOGPROB_WORDS)?;
        let each = draws.iter().zip(words.chunks(LOGPROB_WORDS));
        Ok(each.filter_map(|(draw, words)| Some(draw.scoring?.of_kernel(words))).collect())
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

    fn with_trial(vocabulary: u32, test: impl FnOnce(&mut Trial<'_>)) {
        let mut bench =
            bench(as_hardware(), &Shape { vocabulary, ..Shape::awkward(Format::Q8_0, Format::Q8_0) }, CAPACITY);
        let (executor, launches) = (&mut bench.executor, launch::sampling(vocabulary, true));
        executor.pipelines.compile(&executor.context, launches.iter().map(|launch| &launch.kernel)).unwrap();
        let (dispatches, transfers) =
            (&executor.bind(launches, 0).unwrap(), &mut TransferBuffers::new(&executor.context).unwrap());
        test(&mut Trial { executor, transfers, dispatches, prelude: &[], file: &bench.file });
    }

    fn with_sampler(vocabulary: u32, test: impl FnOnce(&mut dyn FnMut(&[f32], &Draw) -> u32)) {
        with_trial(vocabulary, |trial| {
            let sampled = trial.executor.resident.sampled.clone();
            test(&mut |logits, draw| trial.sample(logits, std::slice::from_ref(draw), &sampled, 1).unwrap()[0]);
        });
    }

    #[test]
    fn the_likeliest_tokens_are_found_among_ties_and_within_one_stripe() {
        const VOCABULARY: usize = 70_001;
        with_trial(VOCABULARY as u32, |trial| {
            let tied = noise(1, VOCABULARY).into_iter().map(|x| (x * 3.0).round());
            let striped = (0..VOCABULARY).map(|token| if token % 256 == 7 { token as f32 / 5000.0 } else { -3.0 });
            for logits in [Vec::from_iter(tied), Vec::from_iter(striped)] {
                let log_mass = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
                let exact = |token: u32| (token, (f64::from(logits[token as usize]) - log_mass) as f32);
                let mut likely = Vec::from_iter(0..VOCABULARY as u32);
                likely.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
                let ((token, logprob), top) = (exact(70_000), likely[..20].iter().copied().map(exact).collect());
                let got = trial.score(&logits, &[Draw::given(token, 20)]).unwrap().remove(0);
                assert!(agree(&got, &Logprobs { token, logprob, top, is_prompt: true }), "{got:?}");
            }
        });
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
                let draw = Draw { rules, recent: recent.to_vec(), suppressed, noise: rules.noise(7), scoring: None };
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
                    assert_eq!(sample(&logits, &Draw { rules, noise: [1, 2], ..Draw::default() }), u32::MAX);
                }
            }
        });
    }
}
