//! Variants that no family here computes. A tensor that nothing reads betrays most of them; these need a look.

use crate::Result;
use crate::program::Contents;

/// Keys that change the arithmetic: each with the values that leave it alone, and what any other value means.
const NUMBERS: &[(&str, &[f32], &str)] = &[
    ("attention.clamp_kqv", &[0.0], "a limit on queries, keys and values"),
    ("attention.max_alibi_bias", &[0.0], "ALiBi"),
    ("attention.output_scale", &[0.0, 1.0], "a scale on attention's output"),
    ("attention.scale", &[0.0], "its own scale on attention scores"),
    ("attention.temperature_scale", &[0.0], "queries that grow with their position"),
    ("attention.value_scale", &[0.0, 1.0], "a scale on attention's values"),
    ("attn_logit_softcapping", &[0.0], "a cap on attention scores"),
    ("embedding_scale", &[0.0], "its own scale on the embedding"),
    ("expert_gating_func", &[0.0, 1.0, 3.0], "a router that is not a softmax"),
    ("expert_group_count", &[0.0, 1.0], "experts in groups"),
    ("expert_weights_scale", &[0.0, 1.0], "a scale on the experts' weights"),
    ("logit_scale", &[0.0, 1.0], "a scale on its logits"),
    ("residual_scale", &[0.0, 1.0], "a scale on each branch"),
    ("rope.scale", &[0.0, 1.0], "a scale on RoPE under a name that llama.cpp ignores"),
    ("rope.scaling.alpha", &[0.0, 1.0], "NTK scaling of RoPE"),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0], "YaRN with a blend of its own"),
    ("rope.scaling.yarn_log_multiplier", &[0.0], "YaRN with a multiplier of its own"),
    ("router_logit_softcapping", &[0.0], "a cap on the router's scores"),
];

/// Keys that must not be false.
const TRUTHS: &[(&str, &str)] = &[
    ("attention.causal", "attention that is not causal"),
    ("expert_weights_norm", "experts' weights that do not add up to 1"),
    ("norm_top_k_prob", "experts' weights that do not add up to 1"),
];

/// Tensors that take the place of others, whose absence would otherwise be reported as damage.
const TENSORS: &[(&str, &str)] = &[
    ("blk.0.ffn_gate.0.weight", "a tensor for each expert, as the first Mixtral files do; download a newer one"),
    ("blk.0.ssm_ba.weight", "the layers of Qwen3-Next"),
];

pub fn refuse(file: &Contents<'_>) -> Result<()> {
    let refusal = |key, value: &dyn std::fmt::Display, what| {
        Err(file.variant(format_args!("{what} ({} is {value})", file.key_name(key))))
    };
    for &(key, neutral, what) in NUMBERS {
        if let Some(value) = file.key::<f32>(key)?.filter(|value| !neutral.contains(value)) {
            return refusal(key, &value, what);
        }
    }
    for &(key, what) in TRUTHS {
        if file.key(key)? == Some(false) {
            return refusal(key, &false, what);
        }
    }
    let found = TENSORS.iter().find(|(name, _)| file.tensors.contains_key(*name));
    found.map_or(Ok(()), |(_, what)| Err(file.variant(what)))
}
