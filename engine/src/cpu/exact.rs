//! The ops' definitions in `f64`, for tests to compare with.

use std::f64::consts::PI;

use crate::program::Activation;

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn activate(activation: Activation, g: f64, u: f64) -> f64 {
    match activation {
        Activation::Silu => g * sigmoid(g) * u,
        Activation::Gelu => g * sigmoid(2.0 * (2.0 / PI).sqrt() * (g + 0.044715 * g.powi(3))) * u,
        Activation::Sigmoid => sigmoid(g) * u,
        Activation::ClampedSilu => g.min(7.0) * sigmoid(1.702 * g.min(7.0)) * (u.clamp(-7.0, 7.0) + 1.0),
    }
}

pub fn rms_norm(row: &[f64], gain: &[f64], epsilon: f32) -> Vec<f64> {
    let rms = (dot(row, row) / row.len() as f64 + f64::from(epsilon)).sqrt();
    row.iter().zip(gain).map(|(value, gain)| value / rms * gain).collect()
}

/// The distance between the two, over the length of `want`.
pub fn relative_error(have: &[f32], want: &[f64]) -> f64 {
    assert_eq!(have.len(), want.len());
    let errors: Vec<_> = have.iter().zip(want).map(|(&have, want)| f64::from(have) - want).collect();
    (dot(&errors, &errors) / dot(want, want)).sqrt()
}
