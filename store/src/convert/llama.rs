//! The tensors of Llama, and of the families whose layers are built like its.

use anyhow::{Context, Result};

use super::config::Config;
use super::family::Family;
use super::head::{ANSWERS, Dense, Head};
use super::tensors::{Change, Plan};
use super::vocabulary::Vocabulary;

pub fn plan(config: &Config, head: &Head, tokens: &Vocabulary, plan: &mut Plan) -> Result<()> {
    use Change::Kept;

    let family = config.model_type;
    // A model that was saved without its output matrix has no prefix either.
    plan.rename(|name| match ["embed_tokens.", "layers.", "norm."].iter().any(|start| name.starts_with(start)) {
        true => format!("model.{name}"),
        false => name.to_owned(),
    })?;
    // Old checkpoints store the RoPE frequencies, which follow from the configuration.
    plan.ignore(|name| name.ends_with(".rotary_emb.inv_freq"));
    if let Some(divisors) = config.rope_divisors()? {
        plan.computed("rope_freqs.weight", divisors);
    }
    let [vocabulary, width, hidden, head_size] =
        [config.vocab_size, config.hidden_size, config.intermediate_size, config.head_size()].map(u64::from);
    let [queries, keys] = [config.num_attention_heads, config.kv_heads()].map(|heads| u64::from(heads) * head_size);
    let (rotated, qkv_bias, output_bias, mlp_bias) = match family {
        Family::Llama => {
            (Change::Interleaved { head_size }, config.attention_bias, config.attention_bias, config.mlp_bias)
        }
        _ => (Kept, family == Family::Qwen2, false, false),
    };
    let gain = if family == Family::Gemma3Text { Change::PlusOne } else { Kept };
    let norms = match family {
        Family::Gemma3Text => vec![
            ("post_attention_layernorm", "post_attention_norm", width),
            ("pre_feedforward_layernorm", "ffn_norm", width),
            ("post_feedforward_layernorm", "post_ffw_norm", width),
        ],
        _ => vec![("post_attention_layernorm", "ffn_norm", width)],
    };
    let head_norms = [("self_attn.q_norm", "attn_q_norm", head_size), ("self_attn.k_norm", "attn_k_norm", head_size)];
    let head_norms = head_norms.into_iter().filter(|_| matches!(family, Family::Qwen3 | Family::Gemma3Text));

    let mut modules = vec![
        ("input_layernorm", "attn_norm", vec![width], gain, false),
        ("self_attn.q_proj", "attn_q", vec![queries, width], rotated, qkv_bias),
        ("self_attn.k_proj", "attn_k", vec![keys, width], rotated, qkv_bias),
        ("self_attn.v_proj", "attn_v", vec![keys, width], Kept, qkv_bias),
        ("self_attn.o_proj", "attn_output", vec![width, queries], Kept, output_bias),
    ];
    modules.extend(head_norms.chain(norms).map(|(from, to, size)| (from, to, vec![size], gain, false)));
    modules.extend([
        ("mlp.gate_proj", "ffn_gate", vec![hidden, width], Kept, mlp_bias),
        ("mlp.up_proj", "ffn_up", vec![hidden, width], Kept, mlp_bias),
        ("mlp.down_proj", "ffn_down", vec![width, hidden], Kept, mlp_bias),
    ]);
    plan.take("model.embed_tokens", "token_embd", &[vocabulary, width], Kept, false)?;
    for layer in 0..config.num_hidden_layers {
        for (from, to, shape, change, has_bias) in &modules {
            plan.take(
                &format!("model.layers.{layer}.{from}"),
                &format!("blk.{layer}.{to}"),
                shape,
                *change,
                *has_bias,
            )?;
        }
    }
    plan.take("model.norm", "output_norm", &[width], gain, false)?;

    let output = if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" };
    match head {
        Head::Text if !config.tie_word_embeddings => plan.take(output, "output", &[vocabulary, width], Kept, false)?,
        Head::Judge => {
            let row =
                |answer: &str| tokens.id_of(&answer.into()).with_context(|| format!("it has no token {answer:?}"));
            let [yes, no] = ANSWERS.map(row);
            plan.take(output, "cls.output", &[vocabulary, width], Change::Picked([yes?, no?]), false)?;
        }
        Head::Embedding { dense, .. } => {
            for Dense { name, folder, shape } in dense {
                plan.take(&format!("{folder}/linear"), name, &shape.map(u64::from), Kept, false)?;
            }
        }
        _ => {}
    }
    // Some checkpoints store the tied matrix twice, and an embedding has no use for it.
    plan.ignore(|name| name == "lm_head.weight");
    Ok(())
}
