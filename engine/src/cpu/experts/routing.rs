//! Which experts each token goes to, and which tokens each expert gets.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use crate::cpu::elementwise::PARALLEL_GRAIN;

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

    /// Routes each token to its `used` best experts. `scores` is `[tokens, count]`.
    pub fn new(scores: &[f32], count: usize, used: usize, memory: &'a mut [u32]) -> Self {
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

/// Fills `choices` with the highest of one token's `scores`, and their softmax.
fn choose(scores: &[f32], choices: &mut [ExpertChoice]) {
    // The best so far, the highest first. A weight is a score until the softmax.
    let (mut held, used) = (0, choices.len());
    for (expert, &score) in (0..).zip(scores) {
        if held < used || score > choices[used - 1].weight {
            held = used.min(held + 1);
            let mut at = held - 1;
            while at > 0 && score > choices[at - 1].weight {
                choices[at] = choices[at - 1];
                at -= 1;
            }
            choices[at] = ExpertChoice { expert, rank: 0, weight: score };
        }
    }
    // A score that is not finite spoils the token, even if its expert is passed over.
    let highest = if scores.iter().all(|score| score.is_finite()) { choices[0].weight } else { f32::NAN };
    choices.iter_mut().for_each(|choice| choice.weight = (choice.weight - highest).exp());
    let total: f32 = choices.iter().map(|choice| choice.weight).sum();
    choices.iter_mut().for_each(|choice| choice.weight /= total);
    choices.sort_unstable_by_key(|choice| choice.expert);
}
