//! Gemma 2: a norm before and after each branch, a sliding window in every other layer, and caps on scores and logits.
//! Conversion has added the 1 to each norm's gain.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Attention, Builder, RopeLayout};

/// The 27B alone scales its scores by its width over its heads. No key says so.
const LAYERS_OF_27B: usize = 46;

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let (mut attention, epsilon) = (keys::attention(model, RopeLayout::HalfSplit)?, keys::norm_epsilon(model)?);
    attention.score_cap = model.optional_positive("attn_logit_softcapping")?;
    if model.layers()? == LAYERS_OF_27B {
        attention.scale = (attention.heads as f32 / model.width() as f32).sqrt();
    }
    keys::refuse_sliding_base(model, &attention)?;
    let window = model.count_or("attention.sliding_window", 4096)?;
    blocks::twice_normed_layers(model, 2, epsilon, |_, slides| {
        Ok(Attention { window: slides.then_some(window), ..attention.clone() })
    })?;
    blocks::output(model, epsilon)
}
