//! Resizes as Pillow does, since the towers were trained on that: along the rows and then down the columns, in bytes
//! after each, with a filter that widens as the image shrinks.

use std::borrow::Cow;
use std::f64::consts::PI;

use rayon::prelude::*;

use super::sizing::Size;

#[derive(Debug, Clone, Copy)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// An image's bytes, as `[height, width, 3]`.
pub struct Pixels<'a> {
    pub size: Size,
    pub bytes: Cow<'a, [u8]>,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, x: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }

    /// For each of `to` pixels in a line, the first of the `from` that it reads, and the weights of those.
    fn taps(self, from: usize, to: usize) -> Vec<(usize, Vec<f32>)> {
        let step = from as f64 / to as f64;
        let (stretch, reach) = (step.max(1.0), step.max(1.0) * self.radius());
        let each = (0..to).map(|index| (index as f64 + 0.5) * step).map(|centre| {
            let read = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
            let weights =
                Vec::from_iter(read.clone().map(|at| self.weight((at as f64 + 0.5 - centre).abs() / stretch)));
            let total: f64 = weights.iter().sum();
            (read.start, weights.iter().map(|weight| (weight / total) as f32).collect())
        });
        each.collect()
    }
}

impl Pixels<'_> {
    pub fn resized(&self, size @ [width, height]: Size, filter: Filter) -> Pixels<'static> {
        let ([old_width, old_height], byte) = (self.size, |sum: f32| (sum + 0.5) as u8);
        let (taps, mut narrowed) = (filter.taps(old_width, width), vec![0; 3 * width * old_height]);
        narrowed.par_chunks_mut(3 * width).zip(self.bytes.par_chunks(3 * old_width)).for_each(|(line, old)| {
            for (pixel, (first, weights)) in line.as_chunks_mut().0.iter_mut().zip(&taps) {
                let mut sums = [0.0; 3];
                for (old, weight) in old.as_chunks::<3>().0[*first..].iter().zip(weights) {
                    sums = std::array::from_fn(|colour| sums[colour] + f32::from(old[colour]) * weight);
                }
                *pixel = sums.map(byte);
            }
        });
        let mut bytes = vec![0; 3 * width * height];
        bytes.par_chunks_mut(3 * width).zip(filter.taps(old_height, height)).for_each(|(line, (first, weights))| {
            let mut sums = vec![0.0; line.len()];
            for (old, weight) in narrowed[first * line.len()..].chunks(line.len()).zip(weights) {
                sums.iter_mut().zip(old).for_each(|(sum, &old)| *sum += f32::from(old) * weight);
            }
            line.iter_mut().zip(sums).for_each(|(value, sum)| *value = byte(sum));
        });
        Pixels { size, bytes: bytes.into() }
    }
}
