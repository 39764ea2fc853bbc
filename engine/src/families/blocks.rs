//! The building blocks that families share.

use super::keys;
use crate::Result;
use crate::program::{
    Activation, Attention, Builder, Experts, Fusion, Keys, Linear, Pooling, Readout, Role, Router, StageBuilder, Value,
};

pub fn input(model: &mut Builder<'_>, scale: f32) -> Result<()> {
    model.stage(Role::Input, |stage| stage.embed("token_embd", scale)).map(drop)
}

/// Adds the output stage. Without an `output` tensor, the embedding is the output matrix too.
pub fn output(model: &mut Builder<'_>, epsilon: f32) -> Result<()> {
    if model.pooling()? == Some(Pooling::Rank) {
        return pooled_output(model, Some(epsilon), &["cls.output"]);
    }
    let matrix = if model.has("output.weight") { "output" } else { "token_embd" };
    let cap = model.optional_positive("final_logit_softcapping")?;
    let built = model.stage(Role::Output, |stage| {
        let x = stage.rms_norm(Value::RESIDUAL, "output_norm", epsilon)?;
        let logits = stage.linear(x, matrix, None)?;
        Ok(cap.map_or(logits, |cap| stage.softcap(logits, cap)))
    });
    built.map(drop)
}

/// Ends a model that has no logits: with an RMS norm if it has an `epsilon`, and after pooling with these `layers`.
pub fn pooled_output(model: &mut Builder<'_>, epsilon: Option<f32>, layers: &[&str]) -> Result<()> {
    let (mut readout, mut width) =
        (Readout { layers: Vec::new(), ranks: model.pooling()? == Some(Pooling::Rank) }, model.width());
    model.stage(Role::Output, |stage| {
        for name in layers {
            width = readout.layers.push_mut(stage.weights(name, width, None, 1)?).matrix.rows;
        }
        epsilon.map_or(Ok(Value::RESIDUAL), |epsilon| stage.rms_norm(Value::RESIDUAL, "output_norm", epsilon))
    })?;
    let says_yes_or_no =
        model.key::<Vec<&str>>("classifier.output_labels")?.is_some_and(|labels| labels == ["yes", "no"]);
    if readout.ranks && width != 1 + usize::from(says_yes_or_no) {
        return Err(model
            .variant(format_args!("a classifier of {width} labels, where a reranker has one, or \"yes\" and \"no\"")));
    }
    model.readout = Some(readout);
    Ok(())
}

/// A stage that adds `branch` of the normed residual stream to that stream. Returns its index.
pub fn residual(
    model: &mut Builder<'_>,
    role: Role,
    (norm, epsilon): (&str, f32),
    branch: impl FnOnce(&mut StageBuilder<'_, '_>, Value) -> Result<Value>,
) -> Result<usize> {
    model.stage(role, |stage| {
        let x = stage.rms_norm(Value::RESIDUAL, norm, epsilon)?;
        let x = branch(stage, x)?;
        Ok(stage.add(Value::RESIDUAL, x))
    })
}

/// `attention` with this layer's norms of each head's query and key.
pub fn with_head_norms(stage: &mut StageBuilder<'_, '_>, attention: &Attention, epsilon: f32) -> Result<Attention> {
    let mut norm = |name| stage.norm_weights(name, attention.head_size, epsilon).map(Some);
    Ok(Attention { query_norm: norm("attn_q_norm")?, key_norm: norm("attn_k_norm")?, ..attention.clone() })
}

/// The query, key and value matrices for `x`, with these numbers of rows.
pub fn query_key_value(stage: &mut StageBuilder<'_, '_>, x: Value, queries: usize, keys: usize) -> Result<[Linear; 3]> {
    stage.parts("attn_qkv", stage.width(x), [("attn_q", queries), ("attn_k", keys), ("attn_v", keys)])
}

/// Attention over `x`, with its projections.
pub fn self_attention(stage: &mut StageBuilder<'_, '_>, x: Value, attention: Attention) -> Result<Value> {
    let Attention { heads, kv_heads, head_size, .. } = attention;
    let linears = query_key_value(stage, x, heads * head_size, kv_heads * head_size)?;
    let [query, key, value] = linears.map(|linear| stage.matmul(x, linear));
    let mixed = stage.attention(query, Keys::Own { key, value }, None, attention)?;
    stage.linear(mixed, "attn_output", Some(stage.width(x)))
}

/// A gated feed-forward network. Its inner width is the tensors' own: some writers leave a stale `feed_forward_length`.
/// `suffix` ends their names.
pub fn feed_forward(stage: &mut StageBuilder<'_, '_>, x: Value, suffix: &str, activation: Activation) -> Result<Value> {
    let gate = stage.linear(x, &format!("ffn_gate{suffix}"), None)?;
    let up = stage.linear(x, &format!("ffn_up{suffix}"), Some(stage.width(gate)))?;
    let hidden = stage.gated_activation(gate, up, activation);
    stage.linear(hidden, &format!("ffn_down{suffix}"), Some(stage.width(x)))
}

/// The experts' mixture for `x`, chosen by what the router makes of `routed`.
pub fn experts(stage: &mut StageBuilder<'_, '_>, x: Value, routed: Value, activation: Activation) -> Result<Value> {
    experts_by(stage, Router::PLAIN, x, routed, activation)
}

/// The same with any kind of `router`.
pub fn experts_by(
    stage: &mut StageBuilder<'_, '_>,
    router: Router,
    x: Value,
    routed: Value,
    activation: Activation,
) -> Result<Value> {
    let (count, used) = (stage.model.count("expert_count")?, stage.model.count("expert_used_count")?);
    let width = stage.width(x);
    let scores = stage.linear(routed, "ffn_gate_inp", Some(count))?;
    let [gate, up] = if stage.has("ffn_gate_up_exps") {
        stage.halves("ffn_gate_up_exps", width, count, Fusion::Stacked)?
    } else if stage.has("ffn_pairs_exps") {
        stage.halves("ffn_pairs_exps", width, count, Fusion::Alternating)?
    } else {
        let gate = stage.weights("ffn_gate_exps", width, None, count)?;
        let hidden = gate.matrix.rows / count;
        [gate, stage.weights("ffn_up_exps", width, Some(hidden), count)?]
    };
    let down = stage.weights("ffn_down_exps", gate.matrix.rows / count, Some(width), count)?;
    let scales = stage.optional_vector("ffn_down_exps.scale", &[count])?;
    let choice_bias = if router.is_sigmoid { stage.optional_vector("exp_probs_b.bias", &[count])? } else { None };
    stage.experts(x, scores, Experts { count, used, router, choice_bias, gate, up, down, activation, scales })
}

/// The whole of a model whose layers are attention and SwiGLU, dense or in experts, each after an RMS norm.
///
/// No layer has a sliding window. Converters copy that key from configurations that turn the window off, and llama.cpp
/// does not read it in these families.
pub fn pre_norm_decoder(
    model: &mut Builder<'_>,
    epsilon: f32,
    attention: impl Fn(&mut StageBuilder<'_, '_>) -> Result<Attention>,
) -> Result<()> {
    let has_experts = model.optional_count("expert_count")?.is_some();
    input(model, 1.0)?;
    for layer in 0..model.layers()? {
        residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
            let attention = attention(stage)?;
            self_attention(stage, x, attention)
        })?;
        residual(model, Role::FeedForward { layer }, ("ffn_norm", epsilon), |stage, x| {
            if has_experts {
                experts(stage, x, x, Activation::Silu)
            } else {
                feed_forward(stage, x, "", Activation::Silu)
            }
        })?;
    }
    output(model, epsilon)
}

/// The input and the layers of a Gemma: attention and GeGLU, each between two RMS norms. `attention` is told whether the
/// layer has a sliding window, as all but the last of every `period` do.
pub fn twice_normed_layers(
    model: &mut Builder<'_>,
    period: usize,
    epsilon: f32,
    attention: impl Fn(&mut StageBuilder<'_, '_>, bool) -> Result<Attention>,
) -> Result<()> {
    let sliding = keys::sliding_layers(model, period)?;
    input(model, (model.width() as f32).sqrt())?;
    for (layer, &slides) in sliding.iter().enumerate().take(model.layers()?) {
        residual(model, Role::Attention { layer }, ("attn_norm", epsilon), |stage, x| {
            let attention = attention(stage, slides)?;
            let x = self_attention(stage, x, attention)?;
            stage.rms_norm(x, "post_attention_norm", epsilon)
        })?;
        residual(model, Role::FeedForward { layer }, ("ffn_norm", epsilon), |stage, x| {
            let x = feed_forward(stage, x, "", Activation::Gelu)?;
            stage.rms_norm(x, "post_ffw_norm", epsilon)
        })?;
    }
    Ok(())
}
