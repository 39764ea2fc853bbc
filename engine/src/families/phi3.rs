//! Phi-3, Phi-3.5 and Phi-4: Llama's layers with fused matrices, two sets of RoPE factors, and in the 4K models a
//! sliding window in every layer.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Activation, Attention, Builder, Fusion, Role, RopeLayout};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let (attention, epsilon) = (keys::attention(model, RopeLayout::HalfSplit)?, keys::norm_epsilon(model)?);
    // A window that is no shorter than the context hides nothing.
    let context = model.positive::<u32>("context_length", None)? as usize;
    let window = model.optional_count("attention.sliding_window")?.filter(|&window| window < context);
    let attention = Attention { window, ..attention };
    blocks::input(model, 1.0)?;
    for layer in 0..model.layers()? {
        blocks::residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
            blocks::self_attention(stage, x, attention.clone())
        })?;
        blocks::residual(model, Role::FeedForward { layer }, ("ffn_norm", epsilon), |stage, x| {
            let halves = stage.halves("ffn_up", stage.width(x), 1, Fusion::Stacked)?;
            let [gate, up] = halves.map(|linear| stage.matmul(x, linear));
            let hidden = stage.gated_activation(gate, up, Activation::Silu);
            stage.linear(hidden, "ffn_down", Some(stage.width(x)))
        })?;
    }
    blocks::output(model, epsilon)
}
