//! What the file's keys say about attention, in the way that most families share.

use crate::program::{Attention, Builder, Rope, RopeLayout, Yarn};
use crate::{Error, Result};

pub fn norm_epsilon(model: &Builder<'_>) -> Result<f32> {
    model.positive("attention.layer_norm_rms_epsilon", None)
}

/// Each layer's key-value heads. A recurrent layer may have 0.
pub fn kv_heads(model: &Builder<'_>) -> Result<Vec<u32>> {
    let given = model.by_layer("attention.head_count_kv")?;
    given.map_or_else(|| Ok(vec![model.count("attention.head_count")? as u32; model.layers()?]), Ok)
}

/// The dimensions in a head, from the keys whose names end in `suffix`.
pub fn head_size(model: &Builder<'_>, suffix: &str) -> Result<usize> {
    let share = model.width() / model.count("attention.head_count")?;
    let size = model.count_or(&format!("attention.key_length{suffix}"), share)?;
    if model.count_or(&format!("attention.value_length{suffix}"), size)? != size {
        return Err(model.variant("keys and values of two sizes"));
    }
    Ok(size)
}

/// Attention over the whole context, with the most key-value heads that any layer has.
pub fn attention(model: &mut Builder<'_>, layout: RopeLayout) -> Result<Attention> {
    let heads = model.count("attention.head_count")?;
    let head_size = head_size(model, "")?;
    let kv_heads = model.size("attention.head_count_kv", kv_heads(model)?.into_iter().max().unwrap_or(0))?;
    Ok(Attention::plain(heads, kv_heads, head_size, rope(model, layout, head_size)?))
}

/// How much YaRN magnifies what it stretches by `factor`. Unless a model has its own `rate`, that is 0.1.
pub fn yarn_magnitude(factor: f32, rate: f32) -> f32 {
    1.0 + rate * factor.ln().max(0.0)
}

pub fn rope(model: &mut Builder<'_>, layout: RopeLayout, head_size: usize) -> Result<Rope> {
    let dimensions = model.count_or("rope.dimension_count", head_size)?;
    let mut rope = Rope::plain(layout, dimensions, model.positive("rope.freq_base", Some(10_000.0))?);
    // Files from before `rope.scaling` have `rope.scale_linear`.
    let factor = model.optional_positive("rope.scaling.factor")?.or(model.optional_positive("rope.scale_linear")?);
    let original = model.optional_count("rope.scaling.original_context_length")?;
    let original = original.unwrap_or(model.positive::<u32>("context_length", None)? as usize);
    // Ollama writes an empty type and zeros for what a checkpoint does not set.
    match (model.key("rope.scaling.type")?, factor) {
        (Some("none"), _) | (None | Some("" | "default" | "linear" | "yarn" | "longrope"), None) => {}
        (None | Some("linear"), Some(factor)) => rope.stretch = factor,
        (Some("yarn"), Some(factor)) => {
            let fast = model.optional_positive("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0);
            let slow = model.optional_positive("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0);
            let rounds = model.key("rope.scaling.yarn_truncate")?.unwrap_or(true);
            rope.yarn = Some(Yarn { original, fast, slow, rounds });
            (rope.stretch, rope.magnitude) = (factor, yarn_magnitude(factor, 0.1));
        }
        (Some(other), _) => return Err(Error::Unsupported(format!("RoPE scaling {other:?}"))),
    }
    // This is not `yarn_attn_factor`, which converters copy from a setting that the references ignore.
    rope.magnitude *= model.positive("rope.scaling.attn_factor", Some(1.0))?;
    let mut factors = |name: &str| model.optional_vector(&format!("{name}.weight"), &[dimensions / 2]);
    rope.factors = factors("rope_freqs")?.or(factors("rope_factors_short")?);
    rope.long_factors = factors("rope_factors_long")?.map(|factors| (original, factors));
    Ok(rope)
}

/// Whether each layer has a sliding window. Unless the file says otherwise, all but the last of every `period` do.
pub fn sliding_layers(model: &Builder<'_>, period: usize) -> Result<Vec<bool>> {
    const KEY: &str = "attention.sliding_window_pattern";
    if let Ok(Some(_)) = model.key::<Vec<u32>>(KEY) {
        return Ok(model.by_layer::<u32>(KEY)?.into_iter().flatten().map(|slides| slides != 0).collect());
    }
    let period = match model.key::<u32>(KEY) {
        Ok(given) => given.map_or(Ok(period), |period| model.size(KEY, period))?,
        Err(_) => return Ok(model.by_layer(KEY)?.unwrap_or_default()),
    };
    Ok((1..=model.layers()?).map(|number| number % period != 0).collect())
}

/// For a family whose sliding layers have the RoPE of the others.
pub fn refuse_sliding_base(model: &Builder<'_>, attention: &Attention) -> Result<()> {
    let own = model.optional_positive("rope.freq_base_swa")?.filter(|&base| base != attention.rope.base);
    own.map_or(Ok(()), |_| Err(model.variant("another RoPE base in its sliding layers")))
}
