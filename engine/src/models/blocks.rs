//! The pieces that families share.

use crate::program::{Activation, Attention, Builder, Role, Rope, RopeLayout, StageBuilder, Value};
use crate::{Error, Result};

pub fn norm_epsilon(model: &Builder<'_>) -> Result<f32> {
    model.positive("attention.layer_norm_rms_epsilon", None)
}

/// The heads and RoPE that the file's keys describe.
pub fn attention_from_keys(model: &mut Builder<'_>, layout: RopeLayout) -> Result<Attention> {
    let heads = model.count("attention.head_count")?;
    let head_size = model.count_or("attention.key_length", model.width() / heads)?;
    let stretch = match model.key("rope.scaling.type")? {
        Some("none") => 1.0,
        // Files from before `rope.scaling` have `rope.scale_linear`, and a factor of 0 means none.
        None | Some("linear") => match model.key("rope.scaling.factor")?.or(model.key("rope.scale_linear")?) {
            None | Some(0.0) => 1.0,
            factor => model.positive("rope.scaling.factor", factor)?,
        },
        Some(other) => return Err(Error::Unsupported(format!("RoPE scaling {other:?}"))),
    };
    let dimensions = model.count_or("rope.dimension_count", head_size)?;
    let rope = Rope {
        layout,
        dimensions,
        base: model.positive("rope.freq_base", Some(10_000.0))?,
        stretch,
        factors: model.optional_vector("rope_freqs.weight", dimensions / 2)?,
    };
    let kv_heads = model.count_or("attention.head_count_kv", heads)?;
    Ok(Attention { heads, kv_heads, head_size, scale: (head_size as f32).sqrt().recip(), rope })
}

pub fn input(model: &mut Builder<'_>) -> Result<()> {
    model.stage(Role::Input, |stage| stage.embed("token_embd"))
}

/// Without an `output` tensor, the embedding is the output matrix too.
pub fn output(model: &mut Builder<'_>, epsilon: f32) -> Result<()> {
    let matrix = if model.has("output.weight") { "output" } else { "token_embd" };
    model.stage(Role::Output, |stage| {
        let x = stage.rms_norm(Value::RESIDUAL, "output_norm", epsilon)?;
        stage.linear(x, matrix, None)
    })
}

pub fn self_attention(stage: &mut StageBuilder<'_, '_>, x: Value, attention: &Attention) -> Result<Value> {
    let query = stage.linear(x, "attn_q", Some(attention.heads * attention.head_size))?;
    let key = stage.linear(x, "attn_k", Some(attention.kv_heads * attention.head_size))?;
    let value = stage.linear(x, "attn_v", Some(attention.kv_heads * attention.head_size))?;
    let mixed = stage.attention([query, key, value], attention)?;
    stage.linear(mixed, "attn_output", Some(stage.width(x)))
}

/// Its inner width is the tensors' own: some writers leave a stale `feed_forward_length`.
pub fn gated_feed_forward(stage: &mut StageBuilder<'_, '_>, x: Value, activation: Activation) -> Result<Value> {
    let gate = stage.linear(x, "ffn_gate", None)?;
    let up = stage.linear(x, "ffn_up", Some(stage.width(gate)))?;
    let hidden = stage.gated_activation(gate, up, activation);
    stage.linear(hidden, "ffn_down", Some(stage.width(x)))
}

/// The whole of a model whose layers are attention and SwiGLU, each after an RMS norm and added to the residual stream.
pub fn pre_norm_decoder(model: &mut Builder<'_>, attention: &Attention) -> Result<()> {
    let epsilon = norm_epsilon(model)?;
    input(model)?;
    for layer in 0..model.count("block_count")? {
        model.stage(Role::Attention { layer }, |stage| {
            let x = stage.rms_norm(Value::RESIDUAL, "attn_norm", epsilon)?;
            let x = self_attention(stage, x, attention)?;
            Ok(stage.add(Value::RESIDUAL, x))
        })?;
        model.stage(Role::FeedForward { layer }, |stage| {
            let x = stage.rms_norm(Value::RESIDUAL, "ffn_norm", epsilon)?;
            let x = gated_feed_forward(stage, x, Activation::Silu)?;
            Ok(stage.add(Value::RESIDUAL, x))
        })?;
    }
    output(model, epsilon)
}
