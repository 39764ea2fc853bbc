//! Tiny models of every family and kind. After a change here, run both recording scripts.

use onecopy::Format::{self, F16, MXFP4, Q5_0, Q8_0};
use onecopy::diagnostics::Shape;
use onecopy_testkit::tiny::TinyModel;

pub const ALL: &[&str] = &[
    "llama-linear",
    "llama-yarn",
    "mixtral",
    "qwen2",
    "qwen2vl",
    "qwen3",
    "qwen3-yarn",
    "qwen3-betas",
    "qwen3moe",
    "qwen3vl",
    "qwen3vlmoe",
    "qwen3next",
    "qwen3next-first",
    "phi3-short",
    "phi3-long",
    "phi3-window",
    "mistral3",
    "mistral3-small",
    "gemma2",
    "gemma2-27b",
    "gemma3",
    "gemma3-1b",
    "gemma3-27b",
    "gemma4",
    "gemma4-e",
    "gemma4-moe",
    "gemma4-2112-704",
    "qwen35",
    "qwen35-grouped",
    "qwen35moe",
    "gpt-oss",
    "gpt-oss-2880",
    "deepseek2-lite",
    "deepseek2-v2",
    "deepseek2-v3",
    "deepseek2-671b",
    "deepseek2-glm",
];

const EPSILON: &str = "attention.layer_norm_rms_epsilon";

pub fn tiny(case: &str) -> TinyModel {
    let shape = shape(ALL.iter().find(|known| **known == case).unwrap());
    // So large that each norm shows whether it has it.
    let tiny = TinyModel::of(&shape).with(EPSILON, 0.02_f32).with("rope.freq_base", 50_000_f32);
    let stretched = |tiny: TinyModel, kind: &str| {
        let tiny = tiny.with("rope.scaling.type", kind).with("rope.scaling.factor", 4_f32);
        tiny.with("rope.scaling.original_context_length", 512_u32)
    };
    match case {
        "llama-linear" => stretched(tiny, "linear"),
        "llama-yarn" => stretched(tiny, "yarn"),
        // As in DeepSeek's distillation into Qwen3.
        "qwen3-yarn" => stretched(tiny, "yarn").with("rope.scaling.yarn_attn_factor", 0.878_f32),
        "qwen3-betas" => stretched(tiny, "yarn").with("rope.scaling.yarn_beta_fast", 8_f32),
        // llama.cpp does not read this family's epsilon.
        "qwen2vl" => tiny.with(EPSILON, 1e-6_f32),
        "phi3-short" => phi3(tiny, 4096),
        "phi3-long" => phi3(tiny, 32),
        "phi3-window" => {
            let tiny = tiny.without(|name| name.starts_with("rope_factors")).with("attention.sliding_window", 13_u32);
            tiny.with("rope.scaling.attn_factor", 1_f32)
        }
        "mistral3-small" => tiny.with("rope.scaling.type", "none").with("attention.temperature_scale", 0_f32),
        "gemma2" | "gemma2-27b" => tiny.with("rope.freq_base", 10_000_f32),
        "gemma3-1b" => tiny.with("context_length", 32_768_u32).with("rope.scaling.factor", 1_f32),
        // Ollama's files leave these two to be assumed.
        "gemma3-27b" => tiny.with(EPSILON, 1e-6_f32).with("rope.freq_base", 1e6_f32).scaled("attn_q_norm", 0.25),
        "qwen35-grouped" => qwen35(tiny, &shape).with("ssm.v_head_reordered", false),
        "qwen35" | "qwen35moe" | "qwen3next" => qwen35(tiny, &shape),
        "qwen3next-first" => with_one_input(qwen35(tiny, &shape)),
        "gpt-oss-2880" => with_experts_in(tiny, &shape, MXFP4),
        // transformers has a fixed epsilon in the norms of what is latent.
        "deepseek2-glm" => tiny.with(EPSILON, 1e-5_f32),
        _ if shape.family == "deepseek2" => deepseek(stretched(tiny.with(EPSILON, 1e-6_f32), "yarn"), case),
        _ if shape.family == "gemma4" => tiny.with("rope.freq_base_swa", 2000_f32).scaled("output_norm", 10.0),
        _ => tiny,
    }
}

fn shape(case: &'static str) -> Shape {
    let mut shape = Shape::LLAMA_1B;
    (shape.layers, shape.width, shape.hidden, shape.tied) = (2, 96, 160, true);
    (shape.heads, shape.kv_heads, shape.head_size, shape.rope_dimensions) = (6, 2, 32, 32);
    (shape.format, shape.richer_format, shape.window) = (F16, F16, 13);
    if case.ends_with("moe") || case.starts_with("qwen3next") || ["mixtral", "gpt-oss"].contains(&case) {
        (shape.experts, shape.used_experts, shape.expert_hidden) = (6, 2, 64);
        shape.tied = case == "gemma4-moe";
    }
    shape.family = match case.split('-').next().unwrap() {
        "mixtral" => "llama",
        "gpt" => "gpt-oss",
        family => family,
    };
    match shape.family {
        "qwen2" | "qwen2vl" | "phi3" => shape.width = shape.heads * shape.head_size,
        "deepseek2" => {
            (shape.head_size, shape.value_size, shape.latent, shape.query_rank) = (64, 96, 128, 64);
            (shape.layers, shape.period, shape.tied) = (3, 2, false);
            (shape.experts, shape.used_experts, shape.expert_hidden) = (16, 3, 32);
        }
        "gemma3" => (shape.layers, shape.period) = (7, 6),
        "gemma4" | "gpt-oss" => (shape.layers, shape.period) = (4, 2),
        "qwen35" | "qwen35moe" | "qwen3next" => {
            (shape.layers, shape.period, shape.head_size, shape.rope_dimensions) = (3, 3, 64, 16);
            (shape.delta_key_heads, shape.delta_value_heads, shape.delta_size) = (2, 6, 32);
        }
        _ => {}
    }
    match case {
        "mixtral" => shape.hidden = shape.expert_hidden,
        "phi3-short" | "phi3-long" => shape.rope_dimensions = 24,
        "gemma2-27b" => (shape.layers, shape.width, shape.hidden, shape.heads) = (46, 64, 32, 4),
        "deepseek2-lite" => (shape.query_rank, shape.fuses_latent_maps) = (0, true),
        "deepseek2-v3" => shape.expert_groups = 4,
        "deepseek2-glm" => shape.expert_groups = 1,
        // Ollama's files leave its groups to be told by its depth and its experts.
        "deepseek2-671b" => {
            (shape.layers, shape.period, shape.width, shape.hidden, shape.heads) = (61, 61, 32, 32, 2);
            (shape.experts, shape.used_experts, shape.expert_groups, shape.fuses_latent_maps) = (256, 8, 8, true);
        }
        "gemma3-1b" => shape.layers = 26,
        "gemma3-27b" => (shape.layers, shape.width, shape.hidden, shape.heads, shape.kv_heads) = (62, 64, 32, 32, 16),
        // A third layer has two experts so nearly tied that the cache's rounding decides between them.
        "gemma4-moe" => shape.layers = 2,
        "gemma4-e" => (shape.layers, shape.shared_layers, shape.layer_input) = (6, 2, 32),
        // Published widths that are no multiple of 256. Every expert is used, so rounding cannot change the choice.
        "gemma4-2112-704" => {
            (shape.layers, shape.width, shape.hidden, shape.format, shape.richer_format) = (2, 256, 2112, Q8_0, Q5_0);
            (shape.experts, shape.used_experts, shape.expert_hidden) = (2, 2, 704);
        }
        "gpt-oss-2880" => {
            (shape.layers, shape.width, shape.tied) = (2, 2880, false);
            (shape.experts, shape.used_experts, shape.expert_hidden) = (2, 2, 96);
        }
        _ => {}
    }
    shape
}

/// The prompt is shorter than one `original` context and longer than the other.
fn phi3(tiny: TinyModel, original: u32) -> TinyModel {
    let magnitude = 131_072_f64.log(original.into()).sqrt() as f32;
    tiny.with("rope.scaling.original_context_length", original).with("rope.scaling.attn_factor", magnitude)
}

fn deepseek(tiny: TinyModel, case: &str) -> TinyModel {
    let rate: f32 = if ["deepseek2-lite", "deepseek2-v2"].contains(&case) { 0.0707 } else { 0.1 };
    let tiny = tiny.with("rope.scaling.yarn_log_multiplier", rate);
    if case != "deepseek2-v2" {
        return tiny;
    }
    tiny.with("expert_group_count", 4_u32).with("expert_group_used_count", 1_u32).with("expert_weights_scale", 4_f32)
}

fn qwen35(tiny: TinyModel, shape: &Shape) -> TinyModel {
    // The references use two other epsilons for the length of DeltaNet's queries and keys, which large taps hide.
    let tiny = tiny.scaled("ssm_conv1d", 16.0).with("rope.dimension_sections", vec![3, 3, 2, 0]);
    tiny.with("expert_shared_feed_forward_length", shape.hidden)
}

/// DeltaNet's input as one tensor. Its rows are random, so they are in the checkpoint's order as well as in any.
fn with_one_input(mut tiny: TinyModel) -> TinyModel {
    while let Some(at) = tiny.tensors.iter().position(|tensor| tensor.0.ends_with("attn_gate.weight")) {
        let (gate, (name, dims, _, bytes)) = (tiny.tensors.remove(at), &mut tiny.tensors[at - 1]);
        *name = name.replace("attn_qkv", "ssm_in");
        dims[1] += gate.1[1];
        bytes.extend(gate.3);
    }
    tiny
}

fn with_experts_in(mut tiny: TinyModel, shape: &Shape, format: Format) -> TinyModel {
    let mut shape = shape.clone();
    (shape.format, shape.richer_format) = (format, format);
    let pairs = tiny.tensors.iter_mut().zip(TinyModel::of(&shape).tensors);
    pairs.filter(|(tensor, _)| tensor.0.ends_with("_exps.weight")).for_each(|(tensor, other)| *tensor = other);
    tiny
}
