//! Qwen2 and Qwen2.5: Llama's layers, with biases on the query, key and value, and half-split RoPE. The
//! text model of Qwen2-VL and Qwen2.5-VL is the same.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Builder, RopeLayout};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let attention = keys::attention(model, RopeLayout::HalfSplit)?;
    blocks::pre_norm_decoder(model, keys::norm_epsilon(model)?, |_| Ok(attention.clone()))
}
