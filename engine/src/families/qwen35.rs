//! Qwen3.5, dense or with experts: three layers of Gated DeltaNet to each one of gated attention. Qwen3-Next
//! is the same, with some of DeltaNet's rows in another order.

use std::ops::Range;

use super::{blocks, keys};
use crate::program::{
    Activation, Attention, Builder, DeltaNet, Head, Keys, Linear, Matrix, Norm, Program, Role, RopeLayout,
    StageBuilder, TAPS, Table, Value,
};
use crate::{Error, Result};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    // For text, the three sections of its RoPE all have the token's position, which makes it the ordinary one.
    let (attention, epsilon) = (keys::attention(model, RopeLayout::HalfSplit)?, keys::norm_epsilon(model)?);
    blocks::input(model, 1.0)?;
    for layer in 0..model.layers()? {
        blocks::residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
            // Writers have three ways to say which layer is which, and the tensors cannot be misread.
            if stage.has("attn_output") {
                gated_attention(stage, x, &attention, epsilon)
            } else if stage.has("ssm_conv1d") {
                delta_net(stage, x, epsilon)
            } else {
                Err(stage.model.variant(format_args!("neither attention nor DeltaNet in layer {layer}")))
            }
        })?;
        blocks::residual(model, Role::FeedForward { layer }, ("post_attention_norm", epsilon), feed_forward)?;
    }
    blocks::output(model, epsilon)
}

/// The block that drafts for `program`: one more layer of attention. What its file lacks is the model's own.
pub fn draft_block(model: &mut Builder<'_>, program: &Program) -> Result<Head> {
    let (attention, epsilon) = (keys::attention(model, RopeLayout::HalfSplit)?, keys::norm_epsilon(model)?);
    let (layer, width) = (model.layers()? - 1, program.width);
    let name = |own: &str| format!("blk.{layer}.nextn.{own}");
    let weight = |own: &str| format!("{}.weight", name(own));
    let norm = |model: &mut Builder<'_>, own| model.vector(&weight(own), &[width]).map(|gain| Norm { gain, epsilon });
    let matrix = |model: &mut Builder<'_>, own, models: &Matrix| match model.has(&weight(own)) {
        true => model.matrix(&weight(own), width, None, 1),
        false => Ok(models.clone()),
    };
    let norms = [norm(model, "enorm")?, norm(model, "hnorm")?];
    let embedding = Table { matrix: matrix(model, "embed_tokens", &program.embedding().matrix)?, scale: 1.0 };
    let output = Linear { matrix: matrix(model, "shared_head_head", program.output_matrix())?, bias: None };
    let final_norm = match model.has(&weight("shared_head_norm")) {
        true => norm(model, "shared_head_norm")?,
        false => program.final_norm().expect("Qwen3.5 ends with a norm").clone(),
    };

    model.stage(Role::Bridge, |stage| stage.linear(Value::RESIDUAL, &name("eh_proj"), Some(width)))?;
    blocks::residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
        gated_attention(stage, x, &attention, epsilon)
    })?;
    blocks::residual(model, Role::FeedForward { layer }, ("post_attention_norm", epsilon), feed_forward)?;
    model.stage(Role::Bridge, |stage| Ok(stage.norm(Value::RESIDUAL, final_norm)))?;
    model.stage(Role::Output, |stage| Ok(stage.matmul(Value::RESIDUAL, output)))?;
    model.finish_head(program, embedding, Some(norms))
}

fn gated_attention(stage: &mut StageBuilder<'_, '_>, x: Value, attention: &Attention, epsilon: f32) -> Result<Value> {
    let Attention { heads, kv_heads, head_size, .. } = *attention;
    let [both, key, value] = blocks::query_key_value(stage, x, 2 * heads * head_size, kv_heads * head_size)?;
    // Each head's query is followed by its gate.
    let [query, gate] = both.split([head_size; 2]).map(|linear| stage.matmul(x, linear));
    let [key, value] = [key, value].map(|linear| stage.matmul(x, linear));
    let attention = blocks::with_head_norms(stage, attention, epsilon)?;
    let mixed = stage.attention(query, Keys::Own { key, value }, Some(gate), attention)?;
    stage.linear(mixed, "attn_output", Some(stage.width(x)))
}

fn delta_net(stage: &mut StageBuilder<'_, '_>, x: Value, epsilon: f32) -> Result<Value> {
    let model = &stage.model;
    let (key_heads, value_heads) = (model.count("ssm.group_count")?, model.count("ssm.time_step_rank")?);
    let size = model.count("ssm.state_size")?;
    if model.count("ssm.conv_kernel")? != TAPS || model.count("ssm.inner_size")? != value_heads * size {
        return Err(model.variant(format_args!("a convolution not of {TAPS} taps, or keys and values of two sizes")));
    }
    if !value_heads.is_multiple_of(key_heads) {
        return Err(Error::InvalidModel(format!("{value_heads} value heads cannot share {key_heads} key heads")));
    }
    let (width, channels) = (stage.width(x), (2 * key_heads + value_heads) * size);
    let [mixed, gate] = if stage.has("ssm_in") {
        // Qwen3-Next's first files have each key head's query, key, values and gates together.
        let (name, each) = (stage.full_name("ssm_in.weight"), value_heads / key_heads);
        let all = stage.model.matrix(&name, width, Some(channels + value_heads * size), 1)?;
        let heads = |own: Range<usize>| {
            (0..key_heads).flat_map(move |key| own.clone().map(move |own| key * (2 + 2 * each) + own))
        };
        let mixed = all.with_runs(size, [0..1, 1..2, 2..2 + each].into_iter().flat_map(heads));
        [mixed, all.with_runs(size, heads(2 + each..2 + 2 * each))].map(|matrix| Linear { matrix, bias: None })
    } else {
        stage.parts("attn_qkv_gate", width, [("attn_qkv", channels), ("attn_gate", value_heads * size)])?
    };
    // Qwen3-Next keeps each key head's value heads together, and has their betas and then their alphas.
    let is_grouped = stage.has("ssm_ba");
    let [beta, alpha] = if is_grouped {
        stage.weights("ssm_ba", width, Some(2 * value_heads), 1)?.split([value_heads / key_heads; 2])
    } else {
        stage.parts("ssm_beta_alpha", width, [("ssm_beta", value_heads), ("ssm_alpha", value_heads)])?
    };
    let inputs = [mixed, gate, alpha, beta].map(|linear| stage.matmul(x, linear));
    let net = DeltaNet {
        key_heads,
        value_heads,
        size,
        tiled: stage.model.key("ssm.v_head_reordered")?.unwrap_or(!is_grouped),
        taps: stage.vector("ssm_conv1d.weight", &[TAPS, channels])?,
        decay: stage.vector("ssm_a", &[value_heads])?,
        alpha_bias: stage.vector("ssm_dt.bias", &[value_heads])?,
        norm: stage.norm_weights("ssm_norm", size, epsilon)?,
    };
    let mixed = stage.delta_net(inputs, net)?;
    stage.linear(mixed, "ssm_out", Some(stage.width(x)))
}

fn feed_forward(stage: &mut StageBuilder<'_, '_>, x: Value) -> Result<Value> {
    if !stage.has("ffn_gate_inp") {
        return blocks::feed_forward(stage, x, "", Activation::Silu);
    }
    let mixture = blocks::experts(stage, x, x, Activation::Silu)?;
    let gate = stage.linear(x, "ffn_gate_inp_shexp", Some(1))?;
    let shared = blocks::feed_forward(stage, x, "_shexp", Activation::Silu)?;
    let shared = stage.gated_activation(gate, shared, Activation::Sigmoid);
    Ok(stage.add(mixture, shared))
}
