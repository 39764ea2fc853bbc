//! The recurrent kernel.

use minijinja::{Value, context};
use serde::Serialize;

use crate::Norm;
use crate::unroll::value;

/// One layer of Gated DeltaNet. Columns are within a token's row of the input, and offsets within the weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct DeltaNet {
    /// With a query and a key each.
    pub key_heads: u32,
    /// With a state each.
    pub value_heads: u32,
    /// Of every head: a multiple of 32, up to 128.
    pub size: u32,
    /// Whether value heads take the key heads in turn, and not in runs.
    pub tiled: bool,
    /// Of the input's row, a multiple of 4.
    pub width: u32,
    /// The column of the queries, keys and values, a multiple of 4.
    pub mixed: u32,
    /// The column of the output's gates, a multiple of 4.
    pub gate: u32,
    /// The column of what sets each head's decay.
    pub alpha: u32,
    /// The column of what sets how strongly each head writes.
    pub beta: u32,
    /// Four for each channel.
    pub taps_at: u32,
    /// For each value head.
    pub decay_at: u32,
    /// For each value head.
    pub alpha_bias_at: u32,
    /// Of each head's result.
    pub norm: Norm,
    /// Tokens prepared at once, up to 16.
    pub chunk: u32,
}

impl DeltaNet {
    /// The workgroup memory that it declares.
    pub fn shared_bytes(&self) -> u32 {
        self.chunk * (12 * self.size + 16) + 64 * self.size
    }

    pub(crate) fn constants(&self) -> Value {
        context! { rows => self.size / 8, ..value(self) }
    }
}
