//! Qwen3, dense or with experts: Qwen2's layers, with a norm on each head's query and key in place of the biases.
//! The text model of Qwen3-VL is the same.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Builder, RopeLayout};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let (attention, epsilon) = (keys::attention(model, RopeLayout::HalfSplit)?, keys::norm_epsilon(model)?);
    blocks::pre_norm_decoder(model, epsilon, |stage| blocks::with_head_norms(stage, &attention, epsilon))
}
