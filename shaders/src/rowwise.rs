//! The kernel for what no projection can take in: norms after a branch, sums of branches, and gates.

use minijinja::{Value, context};
use serde::Serialize;

use crate::Norm;
use crate::unroll::value;

/// How a gate and an up value combine. `common/activations.wgsl` has each formula.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the formulas say it")]
pub enum Activation {
    Silu,
    Gelu,
    Sigmoid,
    ClampedSilu,
}

/// Where a value is within a buffer's rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Columns {
    /// The columns in a whole row.
    pub width: u32,
    /// The column at which the value starts.
    pub column: u32,
}

/// A formula over each token's row.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Rowwise {
    /// The columns in a row of the result, a multiple of 4.
    pub width: u32,
    /// Where the result goes in the output, at a multiple of 4.
    pub to: Columns,
    /// How many buffers it uses, up to [`Self::MAX_BUFFERS`]. The first is the output.
    pub buffers: u32,
    /// Each term refers only to earlier ones, and the last is the result.
    pub terms: Vec<Term>,
}

impl Rowwise {
    /// These and the weights make the 8 storage buffers that a device with wgpu's default limits can bind.
    pub const MAX_BUFFERS: usize = 7;

    pub(crate) fn constants(&self) -> Value {
        let inputs = (1..self.buffers).map(|index| context! { index, binding => index + 1 });
        let terms = self.terms.iter().enumerate().map(|(index, term)| context! { index, ..value(term) });
        let (inputs, terms) = (inputs.collect::<Value>(), terms.collect::<Value>());
        context! { inputs, terms, to => value(self.to), width => self.width, result => self.terms.len() - 1 }
    }
}

/// A row of numbers for each token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase", tag = "kind")]
#[allow(missing_docs, reason = "a field is a term's index, a buffer's, or an offset in the weights")]
pub enum Term {
    /// A row that is read from a buffer, whose width and column are multiples of 4.
    Row {
        buffer: u32,
        at: Columns,
    },
    /// One number from a buffer, repeated all along the row.
    Number {
        buffer: u32,
        at: Columns,
    },
    /// The `used` rows that experts wrote for the token, weighted as `choices` says.
    Mixture {
        buffer: u32,
        choices: u32,
        used: u32,
    },
    Norm {
        of: u32,
        norm: Norm,
    },
    /// A row less its mean.
    Centred {
        of: u32,
    },
    /// A vector of the weights, which is the same for every token.
    Vector {
        at: u32,
    },
    Sum {
        left: u32,
        right: u32,
    },
    Gated {
        gate: u32,
        up: u32,
        activation: Activation,
    },
    Scaled {
        of: u32,
        factor_at: u32,
    },
    Clamped {
        of: u32,
        least_at: u32,
        most_at: u32,
    },
}
