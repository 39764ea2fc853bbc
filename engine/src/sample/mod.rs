//! Samples the next token from the logits.
//!
//! The order is llama.cpp's: penalties, top-k, top-p, min-p, then temperature. Tokens that tie at a cut are all kept.
//! The draw adds Gumbel noise to each logit and takes the largest, which needs no sum and no order, so the GPU's
//! kernels can follow the same rules with the same noise.

mod logprobs;
mod mask;

use std::collections::HashMap;

use onecopy_loader::gguf::Metadata;
use onecopy_loader::overrides::{MAX_PENALTY_WINDOW, Overrides};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub use self::logprobs::{Logprobs, MAX_TOP_LOGPROBS, Scoring};
pub use self::mask::{LogitMask, Masking};
use crate::program::FIRST_VIEW_TOKEN;
use crate::{Error, Result};

/// The most recent and suppressed tokens together in a draw that an executor samples. The host samples longer ones.
pub const MAX_LISTED_TOKENS: usize = 4096;

/// How tokens are sampled. The default is llama.cpp's.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. 0 always takes the most likely token.
    pub temperature: f32,
    /// Keeps this many of the most likely tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the most likely tokens that together have this share of the probability. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the best. 0 keeps all.
    pub min_p: f32,
    /// Divides a recent token's logit, or multiplies it if it is negative. 1 is none.
    pub repeat_penalty: f32,
    /// Subtracted from a recent token's logit once.
    pub presence_penalty: f32,
    /// Subtracted from a recent token's logit for each time that it occurs.
    pub frequency_penalty: f32,
    /// How many tokens count as recent, the prompt's included. Past 4,096, a GPU decodes a little slower, as with a mask.
    pub repeat_last_n: usize,
    /// The same seed gives the same noise on every device.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repeat_last_n: 64,
            seed: 0,
        }
    }
}

impl Sampling {
    /// Rules that always take the most likely token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    /// As [`Model::sampling`](crate::Model::sampling), with a warning for each of the file's keys that is left out.
    #[doc(hidden)]
    pub fn of_file(metadata: &Metadata) -> (Self, Vec<String>) {
        let (mut rules, mut warnings) = (Self::default(), Vec::new());
        for (key, _) in metadata.settings() {
            let Some(name) = key.strip_prefix("general.sampling.") else { continue };
            match rules.with_key(name, metadata.get(key).ok().flatten()) {
                Ok(changed) => rules = changed,
                Err(cause) => warnings.push(format!("the file's {key:?} is ignored: {cause}")),
            }
        }
        (rules, warnings)
    }

    /// Applies one of a file's sampling keys. Negative numbers mean what they do in llama.cpp.
    fn with_key(mut self, name: &str, number: Option<f32>) -> Result<Self> {
        let unusable = |why: &str| Err(Error::InvalidOption(why.into()));
        match (name, number) {
            ("temp", Some(number)) => self.temperature = if number < 0.0 { 0.0 } else { number },
            ("top_k", Some(number)) => self.top_k = number as usize,
            ("top_p", Some(number)) => self.top_p = number,
            ("min_p", Some(number)) => self.min_p = number,
            ("penalty_repeat", Some(number)) => self.repeat_penalty = number,
            ("penalty_last_n", Some(..0.0)) => self.repeat_last_n = MAX_PENALTY_WINDOW,
            ("penalty_last_n", Some(number)) => self.repeat_last_n = number as usize,
            // These samplers are off, or the key matters only when they are on.
            ("mirostat" | "xtc_probability", Some(0.0)) | ("mirostat_tau" | "mirostat_eta" | "xtc_threshold", _) => {}
            ("sequence", _) => return unusable("the order of the samplers is fixed"),
            (_, None) => return unusable("it is not a number"),
            _ => return unusable("there is no such sampler"),
        }
        self.validate().map(|()| self)
    }

    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<()> {
        let settings = Overrides {
            temperature: Some(self.temperature),
            top_p: Some(self.top_p),
            min_p: Some(self.min_p),
            repeat_penalty: Some(self.repeat_penalty),
            presence_penalty: Some(self.presence_penalty),
            frequency_penalty: Some(self.frequency_penalty),
            repeat_last_n: Some(self.repeat_last_n),
            ..Overrides::default()
        };
        settings.check().map_err(Error::InvalidOption)
    }

    /// How many recent tokens the penalties look at, which is 0 if they are all off.
    pub(crate) fn penalty_window(&self) -> usize {
        let penalises = self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0;
        if penalises { self.repeat_last_n } else { 0 }
    }

    pub(crate) fn kept_by_top_k(&self, vocabulary: usize) -> usize {
        if self.top_k == 0 { vocabulary } else { self.top_k.min(vocabulary) }
    }

    /// The logarithm of min-p. It is kept finite, since a shader may assume that floats are.
    pub(crate) fn log_min_p(&self) -> f32 {
        self.min_p.ln().max(-1e30)
    }

    /// Whether sampling is random, and top-k, top-p or min-p may remove tokens first.
    pub(crate) fn filters(&self, vocabulary: usize) -> bool {
        self.temperature > 0.0 && (self.kept_by_top_k(vocabulary) < vocabulary || self.top_p < 1.0 || self.min_p > 0.0)
    }

    /// The noise for the token at `position`, so that a rewound session draws as it did before.
    pub(crate) fn noise(&self, position: usize) -> [u32; 2] {
        let mut stream = ChaCha8Rng::seed_from_u64(self.seed);
        stream.set_word_pos(2 * position as u128);
        [stream.next_u32(), stream.next_u32()]
    }
}

/// Everything that decides one token, beside the logits.
#[derive(Debug, Clone, Default)]
pub struct Draw {
    pub rules: Sampling,
    /// The latest tokens, for the penalties. There are no more than the rules' penalty window.
    pub recent: Vec<u32>,
    /// The tokens that are never sampled, each once. They leave at least one.
    pub suppressed: Vec<u32>,
    pub noise: [u32; 2],
    /// An executor scores the logits as sampling leaves them, so a draw that asks for this has no recent tokens there.
    pub scoring: Option<Scoring>,
}

impl Draw {
    /// The draw for the token that follows `text` and `unseen` more tokens, which only a GPU knows yet.
    pub fn after(rules: Sampling, text: &[u32], unseen: usize) -> Self {
        let known = rules.penalty_window().saturating_sub(unseen).min(text.len());
        let recent = text[text.len() - known..].iter().copied().filter(|&token| token < FIRST_VIEW_TOKEN).collect();
        let noise = rules.noise(text.len() + unseen);
        Self { rules, recent, noise, ..Self::default() }
    }

    /// The draw that only scores a prompt's `token`.
    pub fn given(token: u32, likeliest: usize) -> Self {
        Self { rules: Sampling::greedy(), scoring: Some(Scoring { likeliest, given: Some(token) }), ..Self::default() }
    }

    /// The draw for the token that follows `text` and then `draft`.
    pub fn after_draft(rules: Sampling, text: &[u32], draft: &[u32]) -> Self {
        let mut draw = Self::after(rules, text, draft.len());
        draw.recent.extend(&draft[draft.len().saturating_sub(rules.penalty_window())..]);
        draw
    }

    /// How many tokens it lists, which [`MAX_LISTED_TOKENS`] limits on an executor.
    pub fn listed(&self) -> usize {
        self.recent.len() + self.suppressed.len()
    }

    /// The nearest draw that an executor can sample, which is good enough for a draft.
    pub fn shortened(mut self) -> Self {
        self.suppressed.truncate(MAX_LISTED_TOKENS);
        self.recent.drain(..self.listed().saturating_sub(MAX_LISTED_TOKENS));
        Self { scoring: None, ..self }
    }

    /// Samples a token. The logits must be finite, but for forbidden tokens', which are negative infinity.
    pub fn sample(&self, logits: &mut [f32]) -> u32 {
        self.suppress(logits);
        self.penalise(logits);
        let cut = if self.rules.filters(logits.len()) { self.cut(logits) } else { f32::MIN };
        let kept = (0..).zip(logits.iter()).filter(|&(_, &logit)| logit >= cut);
        let scored = kept.map(|(token, &logit)| (token, self.perturbed(logit, token)));
        scored.reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(0, |(token, _)| token)
    }

    pub fn suppress(&self, logits: &mut [f32]) {
        self.suppressed.iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
    }

    fn penalise(&self, logits: &mut [f32]) {
        let mut counts = HashMap::new();
        self.recent.iter().for_each(|&token| *counts.entry(token as usize).or_insert(0.0) += 1.0);
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.rules;
        for (token, count) in counts {
            let logit = logits[token];
            let shrunk = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
            logits[token] = shrunk - count * frequency_penalty - presence_penalty;
        }
    }

    /// The lowest logit that top-k, top-p and min-p all keep.
    fn cut(&self, logits: &[f32]) -> f32 {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let mut cut = f32::MIN;
        let mut kept = logits.to_vec();
        let top_k = self.rules.kept_by_top_k(logits.len());
        if top_k < logits.len() {
            cut = *kept.select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a)).1;
            kept.retain(|&logit| logit >= cut);
        }
        if self.rules.top_p < 1.0 {
            let mass = |logit: f32| f64::from((logit - best).exp());
            let whole: f64 = kept.iter().map(|&logit| mass(logit)).sum();
            // All the tokens below this weigh under 1 - p together, so they need no sorting.
            let floor = best + (whole * f64::from(1.0 - self.rules.top_p) / kept.len() as f64).ln().min(0.0) as f32;
            kept.retain(|&logit| logit >= floor);
            kept.sort_unstable_by(|a, b| b.total_cmp(a));
            let mut missing = whole * f64::from(self.rules.top_p);
            let completes = |&logit: &f32| {
                missing -= mass(logit);
                missing <= 0.0
            };
            cut = kept.into_iter().find(completes).unwrap_or(cut.max(floor));
        }
        cut.max(best + self.rules.log_min_p())
    }

    fn perturbed(&self, logit: f32, token: u32) -> f32 {
        if self.rules.temperature == 0.0 {
            return logit;
        }
        let bits = mix_bits(mix_bits(token ^ self.noise[0]).wrapping_add(self.noise[1]));
        let uniform = ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0_f32.next_down());
        logit - self.rules.temperature * (-(-uniform).ln_1p()).ln()
    }
}

/// The tokens that a file says are never to be generated, as Gemma 4's marks for images and audio are.
pub fn suppressed_tokens(metadata: &Metadata, vocabulary: usize) -> Result<Vec<u32>> {
    const KEY: &str = "tokenizer.ggml.suppress_tokens";
    let mut tokens = metadata.get::<Vec<u32>>(KEY)?.unwrap_or_default();
    tokens.retain(|&token| (token as usize) < vocabulary);
    tokens.sort_unstable();
    tokens.dedup();
    if tokens.len() == vocabulary { Err(Error::InvalidModel(format!("{KEY} has every token"))) } else { Ok(tokens) }
}

pub fn require_finite(logits: &[f32]) -> Result<()> {
    if logits.iter().all(|logit| logit.is_finite()) { Ok(()) } else { Err(Error::NonFiniteLogits) }
}

/// Chris Wellons's lowbias32, which `common/sampling.wgsl` has too.
fn mix_bits(value: u32) -> u32 {
    let x = (value ^ value >> 16).wrapping_mul(0x7feb_352d);
    let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn random_rules(seed: u64) -> Sampling {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut any = |choices: &[f32]| choices[random.next_u32() as usize % choices.len()];
        Sampling {
            temperature: any(&[0.0, 0.3, 1.0, 5.0]),
            top_k: any(&[0.0, 1.0, 40.0, 157.0, 158.0, 3000.0, 1e6]) as usize,
            top_p: any(&[1.0, 1.0, 0.0, 0.37, 0.95]),
            min_p: any(&[0.0, 0.0, 0.05, 1.0]),
            repeat_penalty: any(&[1.0, 1.5]),
            presence_penalty: any(&[0.0, 0.5]),
            frequency_penalty: any(&[0.0, -0.25]),
            repeat_last_n: 64,
            seed,
        }
    }

    /// Draws many times, and compares the counts with probabilities worked out by hand.
    pub fn assert_draws_follow_the_rules(vocabulary: usize, sample: &mut dyn FnMut(&[f32], &Draw) -> u32) {
        const DRAWS: usize = 1500;
        const TOKENS: [usize; 5] = [300, 7, 256, 255, 0];
        // The other tokens share the last 0.02.
        let mut logits = vec![(0.02 / (vocabulary - 5) as f32).ln(); vocabulary];
        TOKENS.iter().zip([0.4_f32, 0.3, 0.15, 0.08, 0.05]).for_each(|(&token, chance)| logits[token] = chance.ln());
        let all = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, ..Sampling::default() };
        let root = f64::sqrt;
        // Unscaled weights of the five, then of all the others.
        for (rules, recent, weights) in [
            (all, &[][..], [0.4, 0.3, 0.15, 0.08, 0.05, 0.02]),
            (Sampling { top_k: 3, ..all }, &[], [0.4, 0.3, 0.15, 0.0, 0.0, 0.0]),
            (Sampling { top_p: 0.9, ..all }, &[], [0.4, 0.3, 0.15, 0.08, 0.0, 0.0]),
            // 0.8 of the three's 0.85 is reached by two.
            (Sampling { top_k: 3, top_p: 0.8, ..all }, &[], [0.4, 0.3, 0.0, 0.0, 0.0, 0.0]),
            (Sampling { min_p: 0.3, temperature: 2.0, ..all }, &[], [root(0.4), root(0.3), root(0.15), 0.0, 0.0, 0.0]),
            // Doubling a log squares its chance, and each ln 2 taken off halves it.
            (
                Sampling { repeat_penalty: 2.0, presence_penalty: -2_f32.ln(), frequency_penalty: 2_f32.ln(), ..all },
                &[300, 7, 300],
                [0.16 / 2.0, 0.09, 0.15, 0.08, 0.05, 0.02],
            ),
        ] {
            let mut counts = [0.0; 6];
            for position in 0..DRAWS {
                let token = sample(
                    &logits,
                    &Draw { rules, recent: recent.to_vec(), noise: rules.noise(position), ..Draw::default() },
                );
                counts[TOKENS.iter().position(|&known| known == token as usize).unwrap_or(5)] += 1.0;
            }
            let expected = weights.map(|weight| weight / weights.iter().sum::<f64>() * DRAWS as f64);
            let terms = counts.iter().zip(expected).filter(|&(&count, expected)| count + expected > 0.0);
            let chi_square: f64 = terms.map(|(count, expected)| (count - expected).powi(2) / expected).sum();
            // With five degrees of freedom, chance exceeds this once in 10,000.
            assert!(chi_square < 25.7, "{rules:?}: {counts:?} against {expected:?}");
        }
    }

    #[test]
    fn a_files_keys_are_its_defaults_and_those_that_cannot_be_are_named() {
        let mut keys = Metadata::default();
        keys.set("general.sampling.temp", 0.6_f32).set("general.sampling.top_k", 20_i32);
        keys.set("general.sampling.top_p", 7_f32).set("general.sampling.min_p", 0_f32);
        keys.set("general.sampling.penalty_last_n", -1_i32).set("general.sampling.penalty_repeat", 1.5_f32);
        keys.set("general.sampling.mirostat", 2_i32).set("general.sampling.xtc_probability", 0_f32);
        let (rules, warnings) = Sampling::of_file(&keys);
        let Sampling { temperature, top_k, top_p, min_p, repeat_last_n, repeat_penalty, .. } = rules;
        assert_eq!(
            (temperature, top_k, top_p, min_p, repeat_last_n, repeat_penalty),
            (0.6, 20, 0.95, 0.0, 1 << 22, 1.5)
        );
        assert!(matches!(&warnings[..], [one, other] if one.contains("mirostat") && other.contains("top-p is 7")));
    }

    #[test]
    fn draws_follow_the_rules() {
        assert_draws_follow_the_rules(333, &mut |logits, draw| draw.sample(&mut logits.to_vec()));
    }

    #[test]
    fn greedy_takes_the_first_of_the_best() {
        let draw = Draw { rules: Sampling::greedy(), noise: [1, 2], ..Draw::default() };
        assert_eq!(draw.sample(&mut [-1.0, 3.0, 2.0, 3.0]), 1);
    }

    #[test]
    fn settings_out_of_range_are_named() {
        for (rules, name) in [
            (Sampling { temperature: f32::NAN, ..Sampling::default() }, "temperature"),
            (Sampling { top_p: 1.5, ..Sampling::default() }, "top-p"),
            (Sampling { repeat_penalty: 0.0, ..Sampling::default() }, "repeat penalty"),
            (Sampling { repeat_last_n: 1 << 23, ..Sampling::default() }, "recent tokens"),
        ] {
            assert!(rules.validate().unwrap_err().to_string().contains(name));
        }
    }
}
