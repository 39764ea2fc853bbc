//! Which experts each token goes to, and which tokens each expert gets.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use crate::cpu::elementwise::PARALLEL_GRAIN;
use crate::program::{MAX_EXPERTS, Router};

/// One of the experts that a token uses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ExpertChoice {
    pub expert: u32,
    /// The token's place among that expert's tokens.
    pub rank: u32,
    pub weight: f32,
}

pub struct Routes<'a> {
    /// `[tokens, used]`, each token's in the order of the experts.
    pub choices: &'a [ExpertChoice],
    /// The first expert's tokens, then the second's.
    tokens: &'a [u32],
    /// Where each expert's start in `tokens`, and where the last one's end.
    starts: &'a [u32],
}

impl<'a> Routes<'a> {
    /// The words of memory that [`Self::new`] takes.
    pub fn words(tokens: u64, count: usize, used: usize) -> u64 {
        tokens.saturating_mul((used * (CHOICE_WORDS + 1)) as u64).saturating_add(count as u64 + 1)
    }

    /// Routes each token to the `used` experts that it is to `choose`. `scores` is `[tokens, count]`.
    pub fn new(
        scores: &[f32],
        count: usize,
        used: usize,
        choose: impl Fn(&[f32], &mut [ExpertChoice]) + Sync,
        memory: &'a mut [u32],
    ) -> Self {
        let pairs = scores.len() / count * used;
        let (choices, memory) = memory.split_at_mut(pairs * CHOICE_WORDS);
        let (tokens, memory) = memory.split_at_mut(pairs);
        let (choices, starts): (&mut [ExpertChoice], _) = (bytemuck::cast_slice_mut(choices), &mut memory[..=count]);
        let rows =
            choices.par_chunks_mut(used).zip(scores.par_chunks(count)).with_min_len(PARALLEL_GRAIN.div_ceil(4 * count));
        rows.for_each(|(choices, scores)| choose(scores, choices));

        // A counting sort groups the tokens by expert.
        starts.fill(0);
        for choice in &mut *choices {
            let so_far = &mut starts[choice.expert as usize + 1];
            choice.rank = *so_far;
            *so_far += 1;
        }
        for expert in 0..count {
            starts[expert + 1] += starts[expert];
        }
        for (at, choice) in choices.iter().enumerate() {
            tokens[(starts[choice.expert as usize] + choice.rank) as usize] = (at / used) as u32;
        }
        Self { choices, tokens, starts }
    }

    /// How many tokens these experts get in all.
    pub fn load_of(&self, experts: std::ops::Range<usize>) -> usize {
        (self.starts[experts.end] - self.starts[experts.start]) as usize
    }

    pub fn tokens_of(&self, expert: usize) -> &[u32] {
        &self.tokens[self.starts[expert] as usize..self.starts[expert + 1] as usize]
    }
}

const CHOICE_WORDS: usize = size_of::<ExpertChoice>() / size_of::<u32>();

/// Fills `choices` with the experts that `router` takes for one token's `scores`, and with their weights.
pub fn choose(router: Router, bias: Option<&[f32]>, scores: &[f32], choices: &mut [ExpertChoice]) {
    let sigmoid = |score: f32| 1.0 / (1.0 + (-score).exp());
    if router.is_sigmoid || router.groups > 1 {
        // A softmax keeps the order of the scores, so they stand for its weights.
        let merits = &mut [0.0; MAX_EXPERTS][..scores.len()];
        for (expert, (merit, &score)) in merits.iter_mut().zip(scores).enumerate() {
            *merit = if router.is_sigmoid { sigmoid(score) + bias.map_or(0.0, |bias| bias[expert]) } else { score };
        }
        leave_out_groups(router, merits);
        take_best(merits, choices);
    } else {
        take_best(scores, choices);
    }
    // A number that is not finite spoils the token, even if its expert is passed over.
    let is_finite = scores.iter().chain(bias.into_iter().flatten()).all(|number| number.is_finite());
    let (highest, factor) = (scores[choices[0].expert as usize], if is_finite { router.factor } else { f32::NAN });
    let weigh = |score: f32| if router.is_sigmoid { sigmoid(score) } else { (score - highest).exp() };
    choices.iter_mut().for_each(|choice| choice.weight = weigh(scores[choice.expert as usize]));
    let total = match router {
        Router { normalizes: true, .. } => choices.iter().map(|choice| choice.weight).sum::<f32>() + 1e-20,
        Router { is_sigmoid: true, .. } => 1.0,
        _ => scores.iter().map(|&score| weigh(score)).sum(),
    };
    choices.iter_mut().for_each(|choice| choice.weight = choice.weight / total * factor);
    choices.sort_unstable_by_key(|choice| choice.expert);
}

/// Gives the least merit to every expert outside the best groups.
fn leave_out_groups(Router { is_sigmoid, groups, used_groups, .. }: Router, merits: &mut [f32]) {
    let (size, of_groups) = (merits.len() / groups, &mut [0.0; MAX_EXPERTS / 2][..groups]);
    for (of_group, merits) in of_groups.iter_mut().zip(merits.chunks(size)) {
        let best = &mut [ExpertChoice::zeroed(); 2][..1 + usize::from(is_sigmoid)];
        take_best(merits, best);
        *of_group = best.iter().map(|choice| choice.weight).sum();
    }
    for (group, merits) in merits.chunks_mut(size).enumerate() {
        let is_ahead = |&other: &usize| (of_groups[other], group) > (of_groups[group], other);
        if (0..groups).filter(is_ahead).count() >= used_groups {
            merits.fill(f32::NEG_INFINITY);
        }
    }
}

/// Fills `choices` with the highest of `merits`, the highest first. Each has its merit for a weight.
fn take_best(merits: &[f32], choices: &mut [ExpertChoice]) {
    let (mut held, used) = (0, choices.len());
    for (expert, &merit) in (0..).zip(merits) {
        if held < used || merit > choices[used - 1].weight {
            held = used.min(held + 1);
            let mut at = held - 1;
            while at > 0 && merit > choices[at - 1].weight {
                choices[at] = choices[at - 1];
                at -= 1;
            }
            choices[at] = ExpertChoice { expert, rank: 0, weight: merit };
        }
    }
}
