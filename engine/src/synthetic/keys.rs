//! A shape's metadata, as its family's files spell it.

use onecopy_loader::gguf::{IntoValue, Metadata};

use super::Shape;
use crate::program::TAPS;

struct Keys {
    family: &'static str,
    metadata: Metadata,
}

impl Keys {
    fn set(&mut self, key: &str, value: impl IntoValue) -> &mut Self {
        self.metadata.set(format!("{}.{key}", self.family), value);
        self
    }

    /// A head's size, and how much of it rotates.
    fn head(&mut self, suffix: &str, size: u32, rotated: u32) -> &mut Self {
        self.set(&format!("attention.key_length{suffix}"), size)
            .set(&format!("attention.value_length{suffix}"), size)
            .set(&format!("rope.dimension_count{suffix}"), rotated)
    }
}

pub fn metadata(shape: &Shape) -> Metadata {
    let mut keys = Keys { family: shape.family, metadata: Metadata::default() };
    keys.set("block_count", shape.layers)
        .set("context_length", shape.context)
        .set("embedding_length", shape.width)
        .set("feed_forward_length", shape.hidden)
        .set("attention.head_count", shape.heads);
    if shape.family == "gemma4" {
        gemma4(&mut keys, shape);
    } else {
        keys.set("attention.head_count_kv", shape.kv_heads).head("", shape.head_size, shape.rope_dimensions);
    }
    keys.metadata.set("general.architecture", shape.family);
    keys.set("rope.freq_base", 10_000_f32).set("attention.layer_norm_rms_epsilon", 1e-5_f32);
    if shape.experts > 0 {
        keys.set("expert_count", shape.experts)
            .set("expert_used_count", shape.used_experts)
            .set("expert_feed_forward_length", shape.expert_hidden);
    }
    match shape.family {
        "phi3" => {
            keys.set("rope.scaling.original_context_length", 4096_u32).set("rope.scaling.attn_factor", 1.19_f32);
        }
        "deepseek2" => deepseek2(&mut keys, shape),
        "gemma2" => {
            // Scores are about 1, so this cap shows.
            keys.set("attn_logit_softcapping", 2_f32).set("final_logit_softcapping", 3_f32);
            keys.set("attention.sliding_window", shape.window);
        }
        "mistral3" => {
            stretched(&mut keys, "yarn", 16.0, 12);
            keys.set("rope.scaling.yarn_log_multiplier", 1_f32).set("attention.temperature_scale", 0.3_f32);
        }
        "gemma3" => sliding_and_stretched(&mut keys, shape, "linear", 8.0),
        "gpt-oss" => sliding_and_stretched(&mut keys, shape, "yarn", 32.0),
        _ if shape.is_hybrid() => qwen35(&mut keys, shape),
        "qwen2vl" | "qwen3vl" | "qwen3vlmoe" => {
            // The pairs of a head that turn with time, with an image's rows, and with its columns.
            let (pairs, each) = (shape.rope_dimensions as i32 / 2, shape.rope_dimensions as i32 / 6);
            keys.set("rope.dimension_sections", vec![pairs - 2 * each, each, each, 0]);
        }
        "bert" | "nomic-bert" => {
            keys.set("attention.causal", false)
                .set("attention.layer_norm_epsilon", 1e-12_f32)
                .set("pooling_type", 1_u32);
        }
        "gemma-embedding" => {
            keys.set("attention.sliding_window", shape.window).set("attention.sliding_window_pattern", shape.period);
            keys.set("pooling_type", 1_u32);
        }
        _ => {}
    }
    if shape.ranks {
        let labels = if shape.family == "bert" { &["LABEL_0"][..] } else { &["yes", "no"] };
        keys.set("pooling_type", 4_u32).set("classifier.output_labels", labels.to_vec());
    }
    keys.metadata
}

fn sliding_and_stretched(keys: &mut Keys, shape: &Shape, scaling: &str, factor: f32) {
    keys.set("attention.sliding_window", shape.window).set("attention.sliding_window_pattern", shape.period);
    stretched(keys, scaling, factor, 4096);
}

fn stretched(keys: &mut Keys, scaling: &str, factor: f32, original: u32) {
    keys.set("rope.scaling.type", scaling)
        .set("rope.scaling.factor", factor)
        .set("rope.scaling.original_context_length", original);
}

fn deepseek2(keys: &mut Keys, shape: &Shape) {
    let Shape { heads, head_size, rope_dimensions, latent, value_size, expert_groups, .. } = *shape;
    let (kv_heads, suffix) = if shape.fuses_latent_maps { (heads, "") } else { (1, "_mla") };
    keys.set("attention.head_count_kv", kv_heads)
        .set("attention.key_length", latent + rope_dimensions)
        .set("attention.value_length", latent)
        .set(&format!("attention.key_length{suffix}"), head_size + rope_dimensions)
        .set(&format!("attention.value_length{suffix}"), value_size)
        .set("attention.kv_lora_rank", latent)
        .set("attention.q_lora_rank", shape.query_rank)
        .set("leading_dense_block_count", shape.period - 1)
        .set("expert_shared_count", 2_u32);
    if expert_groups > 0 {
        keys.set("expert_gating_func", 2_u32).set("expert_weights_norm", true).set("expert_weights_scale", 2.5_f32);
        keys.set("expert_group_count", expert_groups).set("expert_group_used_count", expert_groups.div_ceil(2));
    }
}

fn gemma4(keys: &mut Keys, shape: &Shape) {
    let (kv_heads, sliding): (Vec<_>, Vec<_>) =
        (0..shape.layers).map(|layer| (shape.kv_heads_of(layer), !shape.is_global(layer))).unzip();
    keys.set("attention.head_count_kv", kv_heads)
        .head("", 2 * shape.head_size, 2 * shape.rope_dimensions)
        .head("_swa", shape.head_size, shape.rope_dimensions)
        .set("attention.sliding_window", shape.window)
        .set("attention.sliding_window_pattern", sliding)
        .set("attention.shared_kv_layers", shape.shared_layers)
        .set("embedding_length_per_layer_input", shape.layer_input)
        .set("final_logit_softcapping", 30_f32);
}

fn qwen35(keys: &mut Keys, shape: &Shape) {
    keys.set("full_attention_interval", shape.period)
        .set("ssm.conv_kernel", TAPS as u32)
        .set("ssm.state_size", shape.delta_size)
        .set("ssm.group_count", shape.delta_key_heads)
        .set("ssm.time_step_rank", shape.delta_value_heads)
        .set("ssm.inner_size", shape.delta_value_heads * shape.delta_size);
}
