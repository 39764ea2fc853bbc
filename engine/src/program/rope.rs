use onecopy_loader::gguf::Gguf;

use super::Vector;
use crate::{Error, Result};

/// Rotary position embedding: pair `i` of a head, `(a, b)`, becomes `(a cos - b sin, a sin + b cos)`.
#[derive(Debug, Clone)]
pub struct Rope {
    pub layout: RopeLayout,
    /// How many of a head's first dimensions rotate; the rest pass through.
    pub dimensions: usize,
    pub base: f32,
    /// Divides every frequency: linear scaling.
    pub stretch: f32,
    /// Divide each pair's frequency.
    pub factors: Option<Vector>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RopeLayout {
    /// Pair `i` is dimensions `2i` and `2i + 1`.
    Adjacent,
    /// Pair `i` is dimensions `i` and `i + dimensions / 2`.
    HalfSplit,
}

impl Rope {
    /// Each pair's angle for one position, in radians.
    pub fn frequencies(&self, file: &Gguf) -> Result<Vec<f64>> {
        let pairs = self.dimensions / 2;
        let factors = self.factors.as_ref().map_or_else(|| Ok(vec![1.0; pairs]), |factors| factors.read(file))?;
        let frequency = |(pair, factor): (usize, f32)| {
            f64::from(self.base).powf(-(pair as f64) / pairs as f64) / f64::from(factor) / f64::from(self.stretch)
        };
        let frequencies: Vec<_> = factors.into_iter().enumerate().map(frequency).collect();
        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            return Err(Error::InvalidModel("its RoPE frequencies are not finite".into()));
        }
        Ok(frequencies)
    }
}
