//! Gemma 4: dense, with experts beside the dense network, or (E2B, E4B) with shared caches and an input for each layer.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{blocks, keys};
use crate::program::{
    Activation, Attention, Builder, Head, Keys, Linear, Norm, Program, Role, Rope, RopeLayout, Selection, StageBuilder,
    Value, Vector,
};
use crate::{Error, Result};

/// The attention of a global layer, and of a sliding one.
fn kinds_of_attention(model: &mut Builder<'_>, epsilon: f32) -> Result<[Attention; 2]> {
    let global = Attention { scale: 1.0, value_norm: Some(epsilon), ..keys::attention(model, RopeLayout::HalfSplit)? };
    if global.rope.factors.is_none() {
        return Err(Error::InvalidModel("it has no \"rope_freqs.weight\" to say how much of a head rotates".into()));
    }
    let head_size = keys::head_size(model, "_swa")?;
    let dimensions = model.count_or("rope.dimension_count_swa", head_size)?;
    let rope = Rope::plain(RopeLayout::HalfSplit, dimensions, model.positive("rope.freq_base_swa", Some(10_000.0))?);
    let local = Attention { head_size, rope, window: Some(model.count("attention.sliding_window")?), ..global.clone() };
    Ok([global, local])
}

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let (layers, epsilon) = (model.layers()?, keys::norm_epsilon(model)?);
    let [global, local] = kinds_of_attention(model, epsilon)?;
    let (sliding, kv_heads) = (keys::sliding_layers(model, 6)?, keys::kv_heads(model)?);
    let first_sharing = layers.saturating_sub(model.optional_count("attention.shared_kv_layers")?.unwrap_or(0));
    let layer_inputs = LayerInputs::new(model, epsilon)?;

    blocks::input(model, (model.width() as f32).sqrt())?;
    // The last stage with a cache of its own, among the global layers and among the sliding ones.
    let mut owners = [None; 2];
    for layer in 0..layers {
        let (kind, owner) = if sliding[layer] { (&local, &mut owners[1]) } else { (&global, &mut owners[0]) };
        let attention = Attention { kv_heads: model.size("attention.head_count_kv", kv_heads[layer])?, ..kind.clone() };
        let no_owner = || Error::InvalidModel(format!("layer {layer} shares a cache that no earlier layer has"));
        let shared = (layer >= first_sharing).then(|| owner.ok_or_else(no_owner)).transpose()?;
        let stage = add_layer(model, layer, attention, shared, layer_inputs.as_ref())?;
        *owner = shared.or(Some(stage));
    }
    blocks::output(model, epsilon)
}

/// The assistant that drafts for `program`. Its narrow layers have only queries, and read the model's last caches.
pub fn assistant(model: &mut Builder<'_>, program: &Program) -> Result<Head> {
    let (width, epsilon) = (model.width(), keys::norm_epsilon(model)?);
    let (kinds, sliding) = (kinds_of_attention(model, epsilon)?, keys::sliding_layers(model, 6)?);
    if program.stages.iter().any(|stage| stage.attention().is_some_and(|(own, _)| own.window == Some(1))) {
        return Err(Error::InvalidModel("the model's sliding window leaves it no key to see".into()));
    }
    model.stage(Role::Bridge, |stage| stage.linear(Value::RESIDUAL, "nextn.pre_projection", Some(width)))?;
    for (layer, &slides) in sliding.iter().enumerate().take(model.layers()?) {
        let cache = program.stages.iter().enumerate().rev().find_map(|(index, stage)| match stage.attention()? {
            (owner, Keys::Own { .. }) if owner.window.is_some() == slides => Some((index, owner)),
            _ => None,
        });
        let no_cache = || Error::InvalidModel(format!("its layer {layer} reads a kind of cache that the model lacks"));
        let (stage, &Attention { kv_heads, window, .. }) = cache.ok_or_else(no_cache)?;
        add_layer(
            model,
            layer,
            Attention { kv_heads, window, ..kinds[usize::from(slides)].clone() },
            Some(stage),
            None,
        )?;
    }
    model.stage(Role::Bridge, |stage| stage.rms_norm(Value::RESIDUAL, "output_norm", epsilon))?;
    model.stage(Role::Output, |stage| stage.linear(Value::RESIDUAL, "token_embd", None))?;
    model.stage(Role::Bridge, |stage| stage.linear(Value::RESIDUAL, "nextn.post_projection", Some(program.width)))?;
    model.finish_head(program, program.embedding().clone(), None)
}

/// Adds a layer, which may read the cache of the `shared` stage. Returns the index of its attention's stage.
fn add_layer(
    model: &mut Builder<'_>,
    layer: usize,
    attention: Attention,
    shared: Option<usize>,
    layer_inputs: Option<&LayerInputs>,
) -> Result<usize> {
    let epsilon = keys::norm_epsilon(model)?;
    let index = blocks::residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
        let x = self_attention(stage, x, attention, shared, epsilon)?;
        stage.rms_norm(x, "post_attention_norm", epsilon)
    })?;
    model.stage(Role::FeedForward { layer }, |stage| {
        let x = feed_forward(stage, epsilon)?;
        let mut x = stage.add(Value::RESIDUAL, x);
        if let Some(inputs) = layer_inputs {
            let branch = inputs.branch(stage, x, layer)?;
            x = stage.add(x, branch);
        }
        Ok(stage.optional_vector("layer_output_scale.weight", &[1])?.map_or(x, |factor| stage.scale(x, factor)))
    })?;
    Ok(index)
}

fn self_attention(
    stage: &mut StageBuilder<'_, '_>,
    x: Value,
    mut attention: Attention,
    shared: Option<usize>,
    epsilon: f32,
) -> Result<Value> {
    let Attention { heads, kv_heads, head_size, .. } = attention;
    let (width, query_rows, key_rows) = (stage.width(x), heads * head_size, kv_heads * head_size);
    let (query, key, value) = if stage.has("attn_qkv") || stage.has("attn_v") {
        let [query, key, value] = blocks::query_key_value(stage, x, query_rows, key_rows)?;
        (query, Some(key), Some(value))
    } else {
        (stage.weights("attn_q", width, Some(query_rows), 1)?, None, None)
    };
    let query = stage.matmul(x, query);
    attention.query_norm = Some(stage.norm_weights("attn_q_norm", head_size, epsilon)?);
    let keys = if let Some(owner) = shared {
        Keys::Shared { stage: owner }
    } else {
        attention.key_norm = Some(stage.norm_weights("attn_k_norm", head_size, epsilon)?);
        let key = key.map_or_else(|| stage.weights("attn_k", width, Some(key_rows), 1), Ok)?;
        let key = stage.matmul(x, key);
        // With no matrix for the values, the keys serve as them.
        Keys::Own { key, value: value.map_or(key, |value| stage.matmul(x, value)) }
    };
    let mixed = stage.attention(query, keys, None, attention)?;
    stage.linear(mixed, "attn_output", Some(stage.width(x)))
}

fn feed_forward(stage: &mut StageBuilder<'_, '_>, epsilon: f32) -> Result<Value> {
    let x = stage.rms_norm(Value::RESIDUAL, "ffn_norm", epsilon)?;
    let mut x = blocks::feed_forward(stage, x, "", Activation::Gelu)?;
    if stage.has("ffn_gate_inp") {
        let dense = stage.rms_norm(x, "post_ffw_norm_1", epsilon)?;
        let width = stage.width(x);
        let gain = Vector { scale: (width as f32).sqrt().recip(), ..stage.vector("ffn_gate_inp.scale", &[width])? };
        let routed = stage.norm(Value::RESIDUAL, Norm { gain, epsilon });
        let input = stage.rms_norm(Value::RESIDUAL, "pre_ffw_norm_2", epsilon)?;
        let mixture = blocks::experts(stage, input, routed, Activation::Gelu)?;
        let mixture = stage.rms_norm(mixture, "post_ffw_norm_2", epsilon)?;
        x = stage.add(dense, mixture);
    }
    stage.rms_norm(x, "post_ffw_norm", epsilon)
}

/// Each layer's input is `(own row · √size + norm(projection · embedding)) / √2`. It depends on the token alone, so
/// each layer works out its own, and nothing more crosses between devices.
struct LayerInputs {
    size: usize,
    own_rows: usize,
    embedding: usize,
    projections: Linear,
    norm: Norm,
}

impl LayerInputs {
    fn new(model: &mut Builder<'_>, epsilon: f32) -> Result<Option<Self>> {
        let Some(size) = model.optional_count("embedding_length_per_layer_input")? else { return Ok(None) };
        let (width, all) = (model.width(), size * model.layers()?);
        let matrix = model.matrix("per_layer_model_proj.weight", width, Some(all), 1)?;
        let gain = Vector { scale: FRAC_1_SQRT_2, ..model.vector("per_layer_proj_norm.weight", &[size])? };
        Ok(Some(Self {
            size,
            own_rows: model.table("per_layer_token_embd.weight", all, (size as f32).sqrt() * FRAC_1_SQRT_2)?,
            embedding: model.table("token_embd.weight", width, 1.0)?,
            projections: Linear { matrix, bias: None },
            norm: Norm { gain, epsilon },
        }))
    }

    fn branch(&self, stage: &mut StageBuilder<'_, '_>, x: Value, layer: usize) -> Result<Value> {
        let (width, first) = (stage.width(x), layer * self.size);
        let embedding = stage.lookup(self.embedding, 0, width);
        let selection = Selection { first, run: self.size, stride: self.projections.matrix.rows };
        let projected = stage.matmul(embedding, self.projections.select(selection));
        let projected = stage.norm(projected, self.norm.clone());
        let own = stage.lookup(self.own_rows, first, self.size);
        let input = stage.add(own, projected);

        let gate = stage.linear(x, "inp_gate", Some(self.size))?;
        let hidden = stage.gated_activation(gate, input, Activation::Gelu);
        let x = stage.linear(hidden, "proj", Some(width))?;
        stage.rms_norm(x, "post_norm", self.norm.epsilon)
    }
}
