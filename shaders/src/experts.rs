//! The kernels that send tokens to experts. A *choice* is one of a token's experts: number `token * used + rank`.

use serde::Serialize;

use crate::{Columns, Float};

/// The choosing of each token's experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Route {
    /// The experts in the layer, up to 1,024.
    pub experts: u32,
    /// The experts that each token uses, up to 64.
    pub used: u32,
    /// Where the router's scores are, one for each expert.
    pub scores: Columns,
    /// Whether a weight is its score's sigmoid, and not its share of the softmax of all scores.
    pub is_sigmoid: bool,
    /// The offset in the weights of what is added to each expert's sigmoid while choosing.
    pub bias_at: Option<u32>,
    /// The groups of neighbouring experts, each of at least two if there are several.
    pub groups: u32,
    /// How many of the best groups the experts are chosen from.
    pub used_groups: u32,
    /// Whether the chosen weights are divided by their sum.
    pub normalizes: bool,
    /// What multiplies every weight, if anything.
    pub factor: Option<Float>,
    /// The offset in the weights of a factor for each expert's routing weight.
    pub scales_at: Option<u32>,
}

/// The sorting of a step's choices by expert.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Grouping {
    /// The experts in the layer.
    pub experts: u32,
    /// The experts that each token uses.
    pub used: u32,
    /// Each expert's rows are padded to a multiple of this.
    pub tile: u32,
    /// Whether the experts are heads, which every token uses in order. Nothing is then sorted: the rows are
    /// `[tile of tokens][head][token]`.
    pub is_by_head: bool,
}

impl Grouping {
    /// The most rows that `tokens` can come to, padding included.
    pub fn rows(&self, tokens: u32) -> u32 {
        if self.is_by_head {
            return tokens.next_multiple_of(self.tile) * self.used;
        }
        let choices = tokens * self.used;
        (choices + choices.min(self.experts) * (self.tile - 1)) / self.tile * self.tile
    }
}

/// The experts that one dispatch holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct ExpertStack {
    /// The index in the layer of the stack's first expert.
    pub first: u32,
    /// The experts in the stack.
    pub count: u32,
    /// How many consecutive choices read one row of the input: all of a token's, or each its own.
    pub choices_per_input: u32,
    /// If the experts are [heads](Grouping::is_by_head), how many the layer has.
    pub heads: Option<u32>,
}
