//! DeepSeek-V2, V3 and R1, and GLM-4.7-Flash: latent attention, and after a few dense layers routed and shared experts.
//!
//! A head's key and value are linear maps of one latent vector. So the key's map is applied to the query instead, and the
//! value's to the result, and the cache holds only that vector and the one small key that rotates.

use super::{blocks, keys};
use crate::Result;
use crate::program::{
    Activation, Attention, Builder, Linear, Rearranged, Role, RopeLayout, Router, StageBuilder, Value,
};

/// The dimensions in a head before it is made latent: those of its key that do not rotate, and those of its value.
type Sizes = [usize; 2];

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let ((attention, sizes), epsilon) = (attention(model)?, keys::norm_epsilon(model)?);
    let router = router(model)?;
    blocks::input(model, 1.0)?;
    for layer in 0..model.layers()? {
        blocks::residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
            latent_attention(stage, x, &attention, sizes, epsilon)
        })?;
        blocks::residual(model, Role::FeedForward { layer }, ("ffn_norm", epsilon), |stage, x| {
            if !stage.has("ffn_gate_inp") {
                return blocks::feed_forward(stage, x, "", Activation::Silu);
            }
            let mixture = blocks::experts_by(stage, router, x, x, Activation::Silu)?;
            let shared = blocks::feed_forward(stage, x, "_shexp", Activation::Silu)?;
            Ok(stage.add(mixture, shared))
        })?;
    }
    blocks::output(model, epsilon)
}

fn attention(model: &mut Builder<'_>) -> Result<(Attention, Sizes)> {
    // Older files have no `_mla` keys, and give those sizes in the plain ones.
    let size = |name: &str| model.optional_count(&format!("{name}_mla"))?.map_or_else(|| model.count(name), Ok);
    let (key_size, value_size) = (size("attention.key_length")?, size("attention.value_length")?);
    let (mut rope, mut scale) = (keys::rope(model, RopeLayout::Adjacent, key_size)?, (key_size as f32).sqrt().recip());
    if rope.dimensions >= key_size {
        return Err(model.variant(format_args!("RoPE over {} of a key's {key_size} dimensions", rope.dimensions)));
    }
    // YaRN's magnitude goes to the whole of each score, and not to the dimensions that rotate.
    if let (Some(_), Some(rate)) = (rope.yarn, model.optional_positive("rope.scaling.yarn_log_multiplier")?) {
        rope.magnitude /= keys::yarn_magnitude(rope.stretch, 0.1);
        scale *= keys::yarn_magnitude(rope.stretch, rate).powi(2);
    }
    let sizes = [key_size - rope.dimensions, value_size];
    let plain = Attention::plain(model.count("attention.head_count")?, 1, model.count("attention.kv_lora_rank")?, rope);
    Ok((Attention { scale, is_latent: true, ..plain }, sizes))
}

fn router(model: &Builder<'_>) -> Result<Router> {
    let is_sigmoid = match model.key::<u32>("expert_gating_func")? {
        Some(1) => false,
        Some(2) => true,
        // GLM-4.7-Flash's first files do not say. Only a sigmoid router has a bias.
        None | Some(0) => model.has(&format!("blk.{}.exp_probs_b.bias", model.layers()? - 1)),
        Some(other) => return Err(model.variant(format_args!("a router of kind {other}"))),
    };
    let groups = model.optional_count("expert_group_count")?.unwrap_or(1);
    Ok(Router {
        is_sigmoid,
        normalizes: model.key("expert_weights_norm")?.unwrap_or(false),
        factor: model.optional_positive("expert_weights_scale")?.unwrap_or(1.0),
        groups,
        used_groups: if groups > 1 { model.count("expert_group_used_count")? } else { 1 },
    })
}

fn latent_attention(
    stage: &mut StageBuilder<'_, '_>,
    x: Value,
    attention: &Attention,
    [fixed, value_size]: Sizes,
    epsilon: f32,
) -> Result<Value> {
    let (heads, latent, rotated) = (attention.heads, attention.head_size, attention.rope.dimensions);
    let (source, name) = if stage.has("attn_q_a") {
        let compressed = stage.linear(x, "attn_q_a", None)?;
        (stage.rms_norm(compressed, "attn_q_a_norm", epsilon)?, "attn_q_b")
    } else {
        (x, "attn_q")
    };
    let queries = stage.weights(name, stage.width(source), Some(heads * (fixed + rotated)), 1)?;
    let [query, rotating] = queries.split([fixed, rotated]).map(|linear| stage.matmul(source, linear));
    let keys = stage.weights("attn_kv_a_mqa", stage.width(x), Some(latent + rotated), 1)?;
    let key = keys.split([latent, rotated]).map(|linear| stage.matmul(x, linear));

    let [to_latent, to_value] = if stage.has("attn_kv_b") {
        // Older files have each head's two maps as the checkpoint does, both from the latent vector.
        let name = stage.full_name("attn_kv_b.weight");
        let matrix = stage.model.matrix(&name, latent, Some(heads * (fixed + value_size)), 1)?;
        let [to_key, to_value] = Linear { matrix, bias: None }.split([fixed, value_size]);
        let matrix = Rearranged { is_transposed: true, count: heads, ..Rearranged::of(to_key.matrix) }.into_matrix();
        [Linear { matrix, bias: None }, to_value]
    } else {
        [
            stage.weights("attn_k_b", fixed, Some(latent), heads)?,
            stage.weights("attn_v_b", latent, Some(value_size), heads)?,
        ]
    };
    let query = stage.matmul_by_head(query, to_latent, heads)?;
    let key_norm = Some(stage.norm_weights("attn_kv_a_norm", latent, epsilon)?);
    let mixed = stage.latent_attention([query, rotating], key, Attention { key_norm, ..attention.clone() })?;
    let values = stage.matmul_by_head(mixed, to_value, heads)?;
    stage.linear(values, "attn_output", Some(stage.width(x)))
}
