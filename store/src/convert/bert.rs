//! The tensors of BERT, XLM-RoBERTa and Nomic's BERT.

use anyhow::Result;

use super::config::Config;
use super::family::Family;
use super::head::Head;
use super::tensors::{Change, Plan};

/// `token_types` is how many of the checkpoint's types are kept.
pub fn plan(config: &Config, head: &Head, token_types: u32, plan: &mut Plan) -> Result<()> {
    use Change::{Kept, Rows};

    plan.rename(|name| {
        let name = ["bert.", "roberta."].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
        name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    })?;
    let [vocabulary, width, hidden, types, positions] = [
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
        config.token_types(),
        config.max_position_embeddings,
    ]
    .map(u64::from);
    let is_nomic = config.model_type == Family::NomicBert;
    plan.take("embeddings.word_embeddings", "token_embd", &[vocabulary, width], Kept, false)?;
    plan.take("embeddings.token_type_embeddings", "token_types", &[types, width], Rows(0, token_types), false)?;
    if !is_nomic {
        let used = Rows(config.first_position(), config.max_position_embeddings);
        plan.take("embeddings.position_embeddings", "position_embd", &[positions, width], used, false)?;
    }
    plan.take(if is_nomic { "emb_ln" } else { "embeddings.LayerNorm" }, "token_embd_norm", &[width], Kept, true)?;

    let modules: &[(&str, &str, &[u64])] = if is_nomic {
        &[
            ("attn.Wqkv", "attn_qkv", &[3 * width, width]),
            ("attn.out_proj", "attn_output", &[width, width]),
            ("norm1", "attn_output_norm", &[width]),
            ("mlp.fc11", "ffn_up", &[hidden, width]),
            ("mlp.fc12", "ffn_gate", &[hidden, width]),
            ("mlp.fc2", "ffn_down", &[width, hidden]),
            ("norm2", "layer_output_norm", &[width]),
        ]
    } else {
        &[
            ("attention.self.query", "attn_q", &[width, width]),
            ("attention.self.key", "attn_k", &[width, width]),
            ("attention.self.value", "attn_v", &[width, width]),
            ("attention.output.dense", "attn_output", &[width, width]),
            ("attention.output.LayerNorm", "attn_output_norm", &[width]),
            ("intermediate.dense", "ffn_up", &[hidden, width]),
            ("output.dense", "ffn_down", &[width, hidden]),
            ("output.LayerNorm", "layer_output_norm", &[width]),
        ]
    };
    let layers = if is_nomic { "encoder.layers" } else { "encoder.layer" };
    for layer in 0..config.num_hidden_layers {
        for (from, to, shape) in modules {
            // Of Nomic's modules, only the norms have biases.
            let has_bias = !is_nomic || shape.len() == 1;
            plan.take(&format!("{layers}.{layer}.{from}"), &format!("blk.{layer}.{to}"), shape, Kept, has_bias)?;
        }
    }

    if let Head::Classifier { .. } = head {
        // In both families the score is a matrix, tanh and a last row.
        let (first, last) = match config.model_type {
            Family::Bert => ("pooler.dense", "classifier"),
            _ => ("classifier.dense", "classifier.out_proj"),
        };
        plan.take(first, "cls", &[width, width], Kept, true)?;
        plan.take(last, "cls.output", &[1, width], Kept, true)?;
    }
    // These heads are left over from pre-training.
    plan.ignore(|name| ["pooler.", "cls.", "lm_head."].iter().any(|head| name.starts_with(head)));
    Ok(())
}
