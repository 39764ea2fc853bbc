//! Gemma 3: a norm before and after each branch, and five layers with a sliding window to each global one.
//! Conversion has added the 1 to each norm's gain. EmbeddingGemma is the same as an encoder, with two dense layers after
//! pooling.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Attention, Builder, Encoder, Rope, RopeLayout};

/// The 27B alone scales its scores by its width over its heads. No key says so.
const LAYERS_OF_27B: usize = 62;

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let window = model.optional_count("attention.sliding_window")?;
    layers(model, window)?;
    blocks::output(model, keys::norm_epsilon(model)?)
}

pub fn embedding(model: &mut Builder<'_>) -> Result<()> {
    model.encoder = Some(Encoder::default());
    // Half of the window lies on each side of a token.
    let window = model.optional_count("attention.sliding_window")?;
    layers(model, window.map(|window| window / 2 + 1))?;
    let dense = Vec::from_iter(["dense_2", "dense_3"].into_iter().filter(|name| model.has(&format!("{name}.weight"))));
    blocks::pooled_output(model, Some(keys::norm_epsilon(model)?), &dense)
}

fn layers(model: &mut Builder<'_>, window: Option<usize>) -> Result<()> {
    let (mut global, epsilon) = (keys::attention(model, RopeLayout::HalfSplit)?, keys::norm_epsilon(model)?);
    global.is_bidirectional = model.encoder.is_some();
    if model.layers()? == LAYERS_OF_27B {
        global.scale = (global.heads as f32 / model.width() as f32).sqrt();
    }
    let base = model.positive("rope.freq_base_swa", Some(10_000.0))?;
    let local =
        Attention { window, rope: Rope::plain(global.rope.layout, global.rope.dimensions, base), ..global.clone() };
    blocks::twice_normed_layers(model, 6, epsilon, |stage, slides| {
        blocks::with_head_norms(stage, if slides && window.is_some() { &local } else { &global }, epsilon)
    })
}
