//! Phi-3, Phi-3.5 and Phi-4: Llama's layers with fused matrices, and two sets of RoPE factors.
//!
//! Like llama.cpp, this ignores `attention.sliding_window`, which most of these files set to more than their context.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Activation, Builder, Role, RopeLayout};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let (attention, epsilon) = (keys::attention(model, RopeLayout::HalfSplit)?, keys::norm_epsilon(model)?);
    blocks::input(model, 1.0)?;
    for layer in 0..model.layers()? {
        blocks::residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
            blocks::self_attention(stage, x, attention.clone())
        })?;
        blocks::residual(model, Role::FeedForward { layer }, ("ffn_norm", epsilon), |stage, x| {
            let [gate, up] = stage.halves("ffn_up", stage.width(x), 1)?.map(|linear| stage.matmul(x, linear));
            let hidden = stage.gated_activation(gate, up, Activation::Silu);
            stage.linear(hidden, "ffn_down", Some(stage.width(x)))
        })?;
    }
    blocks::output(model, epsilon)
}
