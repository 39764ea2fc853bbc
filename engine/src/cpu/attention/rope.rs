use rayon::prelude::*;

use crate::program::{Rope, RopeLayout, Sight};

/// The cosine and sine of one pair's angle at one position, times the magnitude.
pub type Rotation = [f32; 2];

/// Fills `rotations`, which is `[tokens, pairs]`, for the tokens from `position` on.
pub fn fill_rotations(rope: &Rope, frequencies: &[f64], sight: &Sight, position: usize, rotations: &mut [Rotation]) {
    let (pairs, magnitude) = ((rope.dimensions / 2).max(1), rope.magnitude);
    rotations.par_chunks_mut(pairs).enumerate().with_min_len(16).for_each(|(token, rotations)| {
        let spot = sight.spot(position + token).on_axes();
        for (pair, turn) in rotations.iter_mut().enumerate() {
            let angles = frequencies[pair..].iter().step_by(pairs).zip(spot).map(|(each, at)| at as f64 * each);
            let (sin, cos) = angles.sum::<f64>().sin_cos();
            *turn = [cos, sin].map(|part| (part * f64::from(magnitude)) as f32);
        }
    });
}

/// Rotates one head by its token's `rotations`.
#[inline(always)]
pub fn rotate(rope: &Rope, rotations: &[Rotation], head: &mut [f32]) {
    let turn = |a: &mut f32, b: &mut f32, [cos, sin]: Rotation| (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    match rope.layout {
        RopeLayout::Adjacent => {
            for ([a, b], by) in head.as_chunks_mut().0.iter_mut().zip(rotations) {
                turn(a, b, *by);
            }
        }
        RopeLayout::HalfSplit => {
            let (low, high) = head.split_at_mut(rotations.len());
            for ((a, b), by) in low.iter_mut().zip(high).zip(rotations) {
                turn(a, b, *by);
            }
        }
    }
}
