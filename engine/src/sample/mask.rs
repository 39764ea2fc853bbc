//! Lets the caller restrict which tokens can be sampled.

use std::sync::{Mutex, PoisonError};

use crate::sample::Draw;
use crate::{Error, Result};

/// Changes the logits before each token is sampled. Closures like `|written: &[u32], logits: &mut [f32]| …` are masks.
///
/// With a mask the logits come to the host for every token, so a GPU cannot run ahead, and decoding is a little slower.
///
/// ```no_run
/// # fn generate(model: &onecopy::Model, prompt: &[u32], banned: u32) -> onecopy::Result<()> {
/// let forbid = |_: &[u32], logits: &mut [f32]| logits[banned as usize] = f32::NEG_INFINITY;
/// let mut session = model.session()?;
/// let tokens: onecopy::Result<Vec<u32>> = session.generate(prompt, &Default::default(), 20)?.masked(forbid).collect();
/// # Ok(()) }
/// ```
pub trait LogitMask: Send {
    /// `written` are the tokens that have been sampled under this mask. Negative infinity forbids a token, and at least
    /// one must be left. An error ends the generation.
    fn apply(&mut self, written: &[u32], logits: &mut [f32]) -> Result<()>;
}

impl<F: FnMut(&[u32], &mut [f32]) + Send> LogitMask for F {
    fn apply(&mut self, written: &[u32], logits: &mut [f32]) -> Result<()> {
        self(written, logits);
        Ok(())
    }
}

/// A mask, and the tokens that have been sampled under it.
pub struct Masking<'a> {
    /// The mutex is never locked: it only makes the owner `Sync`.
    mask: Mutex<Box<dyn LogitMask + 'a>>,
    written: Vec<u32>,
}

impl<'a> Masking<'a> {
    pub fn new(mask: Box<dyn LogitMask + 'a>) -> Self {
        Self { mask: Mutex::new(mask), written: Vec::new() }
    }

    pub fn into_mask(self) -> Box<dyn LogitMask + 'a> {
        self.mask.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies the mask, and samples. The mask cannot change the logits of the `spared` tokens, and is not told of
    /// them.
    pub fn sample(&mut self, draw: &Draw, logits: &mut [f32], spared: &[u32]) -> Result<u32> {
        let kept: Vec<_> = spared.iter().filter_map(|&token| Some((token, *logits.get(token as usize)?))).collect();
        self.mask.get_mut().unwrap_or_else(PoisonError::into_inner).apply(&self.written, logits)?;
        kept.into_iter().for_each(|(token, logit)| logits[token as usize] = logit);
        draw.suppress(logits);
        if logits.iter().any(|&logit| logit.is_nan() || logit == f32::INFINITY) {
            return Err(Error::Masked("the mask made a logit NaN or positive infinity".into()));
        }
        if !logits.iter().any(|logit| logit.is_finite()) {
            return Err(Error::Masked("the mask forbids every token".into()));
        }
        // Far enough from the ends of the range that no penalty takes an allowed token past them.
        logits.iter_mut().filter(|logit| logit.is_finite()).for_each(|logit| *logit = logit.clamp(-1e25, 1e25));
        let token = draw.sample(logits);
        self.written.extend((!spared.contains(&token)).then_some(token));
        Ok(token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::tests::random_rules;

    #[test]
    fn no_rules_sample_a_forbidden_token() {
        for seed in 0..300 {
            let (rules, allowed) = (random_rules(seed), [7 + seed as usize, 332]);
            let only = |_: &[u32], logits: &mut [f32]| {
                logits.fill(f32::NEG_INFINITY);
                (logits[allowed[0]], logits[allowed[1]]) = (f32::MIN, [f32::MIN, 0.0, f32::MAX][seed as usize % 3]);
            };
            let draw =
                Draw { rules, recent: vec![0, allowed[0] as u32, 332], noise: rules.noise(0), ..Draw::default() };
            let token = Masking::new(Box::new(only)).sample(&draw, &mut [0.0; 333], &[]).unwrap();
            assert!(allowed.contains(&(token as usize)), "{token} with {rules:?}");
        }
    }

    #[test]
    fn a_spared_token_can_be_sampled_and_is_kept_from_the_mask() {
        let draw = Draw { rules: crate::Sampling::greedy(), noise: [0; 2], ..Draw::default() };
        let mut masking = Masking::new(Box::new(|_: &[u32], logits: &mut [f32]| logits[1..].fill(f32::NEG_INFINITY)));
        let sampled = [&[1, 7][..], &[]].map(|spared| masking.sample(&draw, &mut [0.0, 1.0, 2.0], spared).unwrap());
        assert_eq!((sampled, &masking.written[..]), ([1, 0], &[0][..]));
    }

    #[test]
    fn a_mask_that_leaves_nothing_to_sample_is_an_error() {
        let draw = Draw { rules: Default::default(), noise: [0; 2], ..Draw::default() };
        for value in [f32::NEG_INFINITY, f32::INFINITY, f32::NAN] {
            let mut masking = Masking::new(Box::new(|_: &[u32], logits: &mut [f32]| logits.fill(value)));
            assert!(matches!(masking.sample(&draw, &mut [0.0; 9], &[]), Err(Error::Masked(_))));
        }
    }
}
