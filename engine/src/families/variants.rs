//! Variants that no family here computes. A tensor that nothing reads betrays most of them; these need a look.

use onecopy_loader::gguf::Metadata;

use crate::program::Contents;
use crate::{Error, Result};

/// Each `general.type` that is no model, and what the file is then.
const NOT_MODELS: &[(&str, &str)] = &[
    ("adapter", "a LoRA adapter and not a model; merge it into its base model, as llama-export-lora does"),
    ("imatrix", "an importance matrix for quantizing, and not a model"),
    ("mmproj", "the projector for a model's images or audio; use the model's own file"),
];

/// How the keys begin of a file whose matrices expect a rotated input.
const ROTATION: &str = "prism.hadamard.";

/// Keys that change the arithmetic: each with the values that leave it alone, and what any other value means.
const NUMBERS: &[(&str, &[f32], &str)] = &[
    ("attention.clamp_kqv", &[0.0], "a limit on queries, keys and values"),
    ("attention.max_alibi_bias", &[0.0], "ALiBi"),
    ("attention.output_scale", &[0.0, 1.0], "a scale on attention's output"),
    ("attention.rope_pattern", &[1.0], "layers without RoPE"),
    ("attention.scale", &[0.0], "its own scale on attention scores"),
    ("attention.temperature_scale", &[0.0], "queries that grow with their position"),
    ("attention.value_scale", &[0.0, 1.0], "a scale on attention's values"),
    ("attn_logit_softcapping", &[0.0], "a cap on attention scores"),
    ("embedding_scale", &[0.0], "its own scale on the embedding"),
    ("expert_gating_func", &[0.0, 1.0, 3.0], "a router that is not a softmax"),
    ("expert_group_count", &[0.0, 1.0], "experts in groups"),
    ("expert_weights_scale", &[0.0, 1.0], "a scale on the experts' weights"),
    ("logit_scale", &[0.0, 1.0], "a scale on its logits"),
    ("num_loops", &[0.0, 1.0], "layers that run several times"),
    ("residual_scale", &[0.0, 1.0], "a scale on each branch"),
    ("rope.scale", &[0.0, 1.0], "a scale on RoPE under a name that llama.cpp ignores"),
    ("rope.scaling.alpha", &[0.0, 1.0], "NTK scaling of RoPE"),
    ("rope.scaling.mscale", &[0.0, 1.0], "YaRN with a multiplier of its own"),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0], "YaRN with a blend of its own"),
    ("rope.scaling.yarn_log_multiplier", &[0.0], "YaRN with a multiplier of its own"),
    ("router_logit_softcapping", &[0.0], "a cap on the router's scores"),
    ("swiglu_clamp_exp", &[0.0], "its own limit on the experts' activations"),
    ("swiglu_clamp_shexp", &[0.0], "a limit on its activations"),
];

/// The keys of `NUMBERS` and `TRUTHS` that a family does read.
const OWN_KEYS: &[(&str, &[&str])] = &[
    (
        "deepseek2",
        &[
            "expert_gating_func",
            "expert_group_count",
            "expert_weights_norm",
            "expert_weights_scale",
            "rope.scaling.yarn_log_multiplier",
        ],
    ),
    ("gemma2", &["attn_logit_softcapping"]),
    ("mistral3", &["attention.temperature_scale", "rope.scaling.yarn_log_multiplier"]),
];

/// As `NUMBERS`, for keys that are true or false.
const TRUTHS: &[(&str, bool, &str)] = &[
    ("expert_weights_norm", true, "experts' weights that do not add up to 1"),
    ("norm_top_k_prob", true, "experts' weights that do not add up to 1"),
    ("swin_norm", false, "its norms after each branch"),
    ("use_parallel_residual", false, "attention and feed-forward side by side"),
];

/// Tensors that take the place of others, whose absence would otherwise be reported as damage.
const TENSORS: &[(&str, &str)] =
    &[("blk.0.ffn_gate.0.weight", "a tensor for each expert, as the first Mixtral files do; download a newer one")];

/// Refuses a file that is no model, or whose weights are not what they seem in any family.
pub fn refuse_file(metadata: &Metadata) -> Result<()> {
    let kind = metadata.get::<&str>("general.type").ok().flatten();
    if let Some((_, what)) = NOT_MODELS.iter().find(|(name, _)| Some(*name) == kind) {
        return Err(Error::Unsupported(format!("file: it is {what}")));
    }
    if metadata.settings().any(|(key, _)| key.starts_with(ROTATION)) {
        return Err(Error::Unsupported(format!(
            "file: its weights are stored after a Hadamard rotation ({ROTATION}*)"
        )));
    }
    Ok(())
}

pub fn refuse(file: &Contents<'_>, family: &str) -> Result<()> {
    let is_unread = |key| !OWN_KEYS.iter().any(|(own, keys)| *own == family && keys.contains(&key));
    let refusal = |key, value: &dyn std::fmt::Display, what| {
        Err(file.variant(format_args!("{what} ({} is {value})", file.key_name(key))))
    };
    for &(key, neutral, what) in NUMBERS.iter().filter(|(key, ..)| is_unread(*key)) {
        if let Some(value) = file.key::<f32>(key)?.filter(|value| !neutral.contains(value)) {
            return refusal(key, &value, what);
        }
    }
    for &(key, neutral, what) in TRUTHS.iter().filter(|(key, ..)| is_unread(*key)) {
        if file.key(key)? == Some(!neutral) {
            return refusal(key, &!neutral, what);
        }
    }
    let own: &[_] = match file.family {
        "bert" => &["gelu"],
        family if family.starts_with("gemma") => &["gelu", "gelu_new", "gelu_pytorch_tanh", "geglu"],
        _ => &["silu", "swish", "swiglu"],
    };
    if let Some(name) = file.key::<&str>("hidden_activation")?.filter(|name| !own.contains(name)) {
        return refusal("hidden_activation", &format_args!("{name:?}"), "another activation");
    }
    let found = TENSORS.iter().find(|(name, _)| file.tensors.contains_key(*name));
    found.map_or(Ok(()), |(_, what)| Err(file.variant(what)))
}

/// Refuses a decoder whose tokens are to see ahead, and an encoder whose tokens are not.
pub fn refuse_direction(file: &Contents<'_>, is_encoder: bool) -> Result<()> {
    const KEY: &str = "attention.causal";
    if file.key(KEY)? != Some(is_encoder) {
        return Ok(());
    }
    let not = if is_encoder { "" } else { "not " };
    Err(file.variant(format_args!("attention that is {not}causal ({} is {is_encoder})", file.key_name(KEY))))
}
