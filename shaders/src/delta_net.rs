//! The recurrent kernel.

use minijinja::{Value, context};
use serde::Serialize;

use crate::Norm;
use crate::unroll::value;

/// One layer of Gated DeltaNet. Columns are within a token's row of the input, and offsets within the weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct DeltaNet {
    /// The heads that have a query and a key each.
    pub key_heads: u32,
    /// The heads that have a value and a recurrent state each.
    pub value_heads: u32,
    /// The dimensions of every head: a multiple of 32, up to 128.
    pub size: u32,
    /// Whether value heads take the key heads in turn, and not in runs.
    pub tiled: bool,
    /// The columns in a token's row of the input, a multiple of 4.
    pub width: u32,
    /// The column of the queries, keys and values, a multiple of 4.
    pub mixed: u32,
    /// The column of the output's gates, a multiple of 4.
    pub gate: u32,
    /// The column of the inputs that set each head's decay.
    pub alpha: u32,
    /// The column of the inputs that set how strongly each head updates its state.
    pub beta: u32,
    /// The offset of the convolution's weights, four for each channel.
    pub taps_at: u32,
    /// The offset of the rates of decay, one for each value head.
    pub decay_at: u32,
    /// The offset of the biases that are added to `alpha`, one for each value head.
    pub alpha_bias_at: u32,
    /// The RMS norm of each head's result.
    pub norm: Norm,
    /// The tokens whose convolution and norms are computed at once, up to 16.
    pub chunk: u32,
    /// The workgroups that share each head's value dimensions: 1, or 4 with heads of 128. With more than one, the norm
    /// and the gate are left to a kernel of their own.
    pub strips: u32,
    /// The tokens of a guess whose inputs a page of state has room for.
    pub kept_rows: u32,
}

impl DeltaNet {
    /// The workgroup memory that it declares.
    pub fn shared_bytes(&self) -> u32 {
        self.chunk * (12 * self.size + 16) + 8 * self.slices() * self.size / self.strips
    }

    /// The lanes that share the key dimensions of each four value dimensions.
    fn slices(&self) -> u32 {
        if self.strips == 1 { 8 } else { 16 }
    }

    pub(crate) fn constants(&self) -> Value {
        context! { slices => self.slices(), rows => self.size / self.slices(), ..value(self) }
    }
}
