//! How likely the model found a token, and which tokens it found likeliest.

use onecopy_shaders::LOGPROBS;

/// The most alternatives that [`Logprobs`] can have. It is OpenAI's limit too.
pub const MAX_TOP_LOGPROBS: usize = LOGPROBS as usize - 1;

/// The natural logarithms of some tokens' probabilities at one position.
///
/// They are the model's own, from before any bias, mask, penalty or temperature.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that is at this position.
    pub token: u32,
    /// That token's log-probability.
    pub logprob: f32,
    /// The likeliest tokens with their log-probabilities, the best first.
    pub top: Vec<(u32, f32)>,
    /// Whether the token is the prompt's, and so was not sampled.
    pub is_prompt: bool,
}

/// Asks for a draw's [`Logprobs`].
#[derive(Debug, Clone, Copy)]
pub struct Scoring {
    /// How many of the likeliest tokens to list. The vocabulary has that many that are not suppressed.
    pub likeliest: usize,
    /// The prompt's token, which is scored in place of the sampled one.
    pub given: Option<u32>,
}

impl Scoring {
    /// Scores the `sampled` token. The logits are finite, or negative infinity.
    pub fn of(self, logits: &[f32], sampled: u32) -> Logprobs {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let log_mass = logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
        let logprob = |token: u32| logits[token as usize] - best - log_mass;
        let mut likeliest = Vec::<u32>::with_capacity(self.likeliest + 1);
        for (token, &logit) in (0..).zip(logits) {
            let is_better = |other: &u32| logit > logits[*other as usize];
            if likeliest.len() < self.likeliest || likeliest.last().is_some_and(is_better) {
                likeliest.insert(likeliest.partition_point(|other| !is_better(other)), token);
                likeliest.truncate(self.likeliest);
            }
        }
        let token = self.given.unwrap_or(sampled);
        let top = likeliest.into_iter().map(|token| (token, logprob(token))).collect();
        Logprobs { token, logprob: logprob(token), top, is_prompt: self.given.is_some() }
    }

    /// Reads what `logprobs.wgsl` wrote for one draw: pairs of a token and the bits of a float.
    pub fn of_kernel(self, words: &[u32]) -> Logprobs {
        let pair = |at: usize| (words[2 * at], f32::from_bits(words[2 * at + 1]));
        let (token, logprob) = pair(0);
        Logprobs { token, logprob, top: (1..=self.likeliest).map(pair).collect(), is_prompt: self.given.is_some() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logprobs_are_the_logarithms_of_the_chances_and_a_tie_goes_to_the_lower_token() {
        let chances = [0.1_f32, 0.2, 0.0, 0.5, 0.2];
        let got = Scoring { likeliest: 3, given: Some(0) }.of(&chances.map(|chance| chance.ln() + 30.0), 3);
        let all = [(got.token, got.logprob)].into_iter().chain(got.top);
        let rounded = Vec::from_iter(all.map(|(token, logprob)| (token, (logprob.exp() * 1e4).round())));
        assert_eq!(rounded, [(0, 1000.0), (3, 5000.0), (1, 2000.0), (4, 2000.0)]);
    }
}
