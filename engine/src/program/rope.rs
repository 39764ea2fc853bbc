use std::f64::consts::TAU;

use onecopy_loader::gguf::Gguf;

use super::Vector;
use crate::{Error, Result};

/// Rotary position embedding: pair `i` of a head, `(a, b)`, becomes `(a cos - b sin, a sin + b cos) * magnitude`.
#[derive(Debug, Clone)]
pub struct Rope {
    pub layout: RopeLayout,
    /// How many of a head's first dimensions rotate; the rest pass through.
    pub dimensions: usize,
    pub base: f32,
    pub axes: Axes,
    /// Divides every frequency, or with `yarn` only the slow ones.
    pub stretch: f32,
    pub yarn: Option<Yarn>,
    pub magnitude: f32,
    /// A divisor for each pair's frequency.
    pub factors: Option<Vector>,
    /// Factors that take the place of `factors` for all of a text that has more tokens than this.
    pub long_factors: Option<(usize, Vector)>,
    /// With `(period, rate)`, all of a query is multiplied by `1 + rate · ln(1 + ⌊position / period⌋)`.
    pub query_growth: Option<(usize, f32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RopeLayout {
    /// Pair `i` is dimensions `2i` and `2i + 1`.
    Adjacent,
    /// Pair `i` is dimensions `i` and `i + dimensions / 2`.
    HalfSplit,
}

/// Which pairs turn with a token's time, with its row and with its column. For text the three are the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Axes {
    Time,
    /// The pairs go by time, row and column in turn, until this many have gone by each of the last two.
    Interleaved {
        rows: usize,
        columns: usize,
    },
    /// Half of the pairs go by the row and half by the column, with the same frequencies.
    Halves {
        is_row_first: bool,
    },
}

impl Axes {
    pub fn count(self) -> usize {
        if self == Self::Time { 1 } else { 3 }
    }

    /// The axis of one of `pairs`, and the exponent of the base that divides its frequency.
    fn of_pair(self, pair: usize, pairs: usize) -> (usize, f64) {
        let (axis, index, count) = match self {
            Self::Time => (0, pair, pairs),
            Self::Interleaved { rows, columns } => {
                (if pair / 3 < [0, rows, columns][pair % 3] { pair % 3 } else { 0 }, pair, pairs)
            }
            Self::Halves { is_row_first } => {
                (if (pair < pairs / 2) == is_row_first { 1 } else { 2 }, pair % (pairs / 2), pairs / 2)
            }
        };
        (axis, index as f64 / count as f64)
    }
}

/// A pair that turns `fast` times or more in the `original` context is not stretched, one that turns `slow` times or
/// fewer is stretched fully, and those between are blended.
#[derive(Debug, Clone, Copy)]
pub struct Yarn {
    pub original: usize,
    pub fast: f32,
    pub slow: f32,
    /// Whether the blend is widened to whole pairs, as in YaRN's own code.
    pub rounds: bool,
}

impl Rope {
    /// RoPE with nothing scaled.
    pub fn plain(layout: RopeLayout, dimensions: usize, base: f32) -> Self {
        let (axes, (yarn, factors, long_factors, query_growth)) = (Axes::Time, Default::default());
        Self { layout, dimensions, base, axes, stretch: 1.0, yarn, magnitude: 1.0, factors, long_factors, query_growth }
    }

    /// What multiplies a query at `position`.
    pub fn query_factor(&self, position: usize) -> f32 {
        self.query_growth.map_or(1.0, |(period, rate)| 1.0 + rate * ((position / period) as f32).ln_1p())
    }

    /// The context that YaRN stretches the original one to.
    pub fn yarn_context(&self) -> Option<usize> {
        self.yarn.map(|yarn| (yarn.original as f64 * f64::from(self.stretch)) as usize)
    }

    /// The angle for one position in radians, as `[axes, pairs]`, with 0 where a pair goes by another axis. A text that
    /// `is_long` has the long factors.
    pub fn frequencies(&self, file: &Gguf, is_long: bool) -> Result<Vec<f64>> {
        self.frequencies_from(|factors| factors.read(file), is_long)
    }

    /// As [`Self::frequencies`], with factors that `read` gives.
    pub fn frequencies_from(&self, read: impl Fn(&Vector) -> Result<Vec<f32>>, is_long: bool) -> Result<Vec<f64>> {
        let pairs = self.dimensions / 2;
        let long = self.long_factors.as_ref().filter(|_| is_long).map(|(_, factors)| factors);
        let factors = long.or(self.factors.as_ref()).map_or_else(|| Ok(vec![1.0; pairs]), read)?;
        let mut frequencies = vec![0.0; self.axes.count() * pairs];
        for (pair, factor) in factors.into_iter().enumerate() {
            let ((axis, exponent), stretched) = (self.axes.of_pair(pair, pairs), self.stretched_share(pair));
            let natural = f64::from(self.base).powf(-exponent) / f64::from(factor);
            frequencies[axis * pairs + pair] = natural * (1.0 - stretched + stretched / f64::from(self.stretch));
        }
        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            return Err(Error::InvalidModel("its RoPE frequencies are not finite".into()));
        }
        Ok(frequencies)
    }

    fn stretched_share(&self, pair: usize) -> f64 {
        let Some(Yarn { original, fast, slow, rounds }) = self.yarn else { return 1.0 };
        let pair_that_turns = |turns: f32| {
            (self.dimensions / 2) as f64 * (original as f64 / (TAU * f64::from(turns))).log(self.base.into())
        };
        let (first, last) = (pair_that_turns(fast), pair_that_turns(slow));
        let (first, last) = if rounds { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(self.dimensions as f64 - 1.0));
        ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0)
    }
}
