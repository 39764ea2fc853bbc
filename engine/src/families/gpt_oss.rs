//! gpt-oss: experts in every layer, biases everywhere, attention sinks, and a sliding window in every other layer.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Activation, Attention, Builder, Role, RopeLayout};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let (attention, epsilon) = (keys::attention(model, RopeLayout::HalfSplit)?, keys::norm_epsilon(model)?);
    let (window, sliding) = (model.count("attention.sliding_window")?, keys::sliding_layers(model, 2)?);
    keys::refuse_sliding_base(model, &attention)?;
    blocks::input(model, 1.0)?;
    for (layer, &slides) in sliding.iter().enumerate().take(model.layers()?) {
        blocks::residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
            let sinks = Some(stage.vector("attn_sinks.weight", &[attention.heads])?);
            blocks::self_attention(stage, x, Attention { sinks, window: slides.then_some(window), ..attention.clone() })
        })?;
        blocks::residual(model, Role::FeedForward { layer }, ("post_attention_norm", epsilon), |stage, x| {
            blocks::experts(stage, x, x, Activation::ClampedSilu)
        })?;
    }
    blocks::output(model, epsilon)
}
