//! `config.json`: the model's family and sizes.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use onecopy_loader::gguf::Metadata;
use serde::Deserialize;
use serde_json::Value;

use super::files::{parse_json, unsupported};
use crate::hub::Repo;

/// For every size and count but the context length. The largest real ones are vocabularies of about 260,000.
const MAX_SIZE: u32 = 1 << 21;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Llama,
    Qwen2,
}

/// Named as in the file. What may be absent has the default that `transformers` gives it.
#[derive(Debug, Deserialize)]
pub struct Config {
    pub model_type: Family,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: u32,
    rms_norm_eps: Option<f32>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    /// Replaces the two above from `transformers` 5 on.
    rope_parameters: Option<Rope>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    #[serde(default)]
    pub bos_token_id: Value,
    #[serde(default)]
    pub eos_token_id: Value,
}

#[derive(Debug, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl Config {
    pub fn read(repo: &Repo) -> Result<Self> {
        let bytes = repo.read("config.json")?;
        refuse_variants(&parse_json(&bytes, "config.json")?)?;
        let config: Self = parse_json(&bytes, "config.json")?;
        config.check().context("config.json is damaged")?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        for (key, size) in [
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", self.num_attention_heads),
            ("num_key_value_heads", self.kv_heads()),
        ] {
            ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}, not from 1 to {MAX_SIZE}");
        }
        let (heads, head_size) = (self.num_attention_heads, self.head_size());
        let is_usable = head_size > 0 && head_size.is_multiple_of(2) && head_size <= MAX_SIZE / heads;
        ensure!(is_usable, "{heads} heads of size {head_size} are impossible");
        ensure!(heads.is_multiple_of(self.kv_heads()), "{heads} heads cannot share {} key heads", self.kv_heads());
        ensure!(self.rope_base() > 0.0, "rope_theta is {}", self.rope_base());
        Ok(())
    }

    pub fn kv_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> u32 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn rope(&self) -> Option<&Rope> {
        self.rope_scaling.as_ref().or(self.rope_parameters.as_ref())
    }

    fn rope_base(&self) -> f64 {
        let given = [&self.rope_scaling, &self.rope_parameters].into_iter().flatten().find_map(|rope| rope.rope_theta);
        given.or(self.rope_theta).unwrap_or(10_000.0)
    }

    /// What each RoPE frequency is divided by, if they are scaled.
    pub fn rope_divisors(&self) -> Result<Option<Vec<f32>>> {
        let Some(rope) = self.rope() else { return Ok(None) };
        match (rope.rope_type.as_ref().or(rope.r#type.as_ref()).map_or("default", String::as_str), self.model_type) {
            ("default", _) => return Ok(None),
            ("llama3", Family::Llama) => {}
            (other, _) => return Err(unsupported(format_args!("RoPE scaling of type {other:?}"))),
        }
        let (factor, low, high, context) =
            match (rope.factor, rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings) {
                (Some(factor), Some(low), Some(high), Some(context)) if factor >= 1.0 && low <= high => {
                    (factor, low, high, context)
                }
                _ => bail!("config.json is damaged: its llama3 RoPE scaling is incomplete or out of range"),
            };
        // Pairs that turn often within the original context are kept, slow ones are slowed, and the rest blend the two.
        let divisor = |pair: u32| {
            let turns = context * self.rope_base().powf(-2.0 * f64::from(pair) / f64::from(self.head_size())) / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
            (1.0 / (kept + (1.0 - kept) / factor)) as f32
        };
        Ok(Some((0..self.head_size() / 2).map(divisor).collect()))
    }

    pub fn describe(&self, metadata: &mut Metadata) {
        let family = match self.model_type {
            Family::Llama => "llama",
            Family::Qwen2 => "qwen2",
        };
        metadata
            .set("general.architecture", family)
            .set(format!("{family}.attention.layer_norm_rms_epsilon"), self.rms_norm_eps.unwrap_or(1e-6))
            .set(format!("{family}.rope.freq_base"), self.rope_base() as f32);
        for (key, size) in [
            ("vocab_size", self.vocab_size),
            ("block_count", self.num_hidden_layers),
            ("context_length", self.max_position_embeddings),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.kv_heads()),
            ("attention.key_length", self.head_size()),
            ("attention.value_length", self.head_size()),
            ("rope.dimension_count", self.head_size()),
        ] {
            metadata.set(format!("{family}.{key}"), size);
        }
    }
}

/// Refuses other families, and settings that change the arithmetic without changing any tensor's shape.
fn refuse_variants(config: &Value) -> Result<()> {
    let class = match config["model_type"].as_str() {
        Some("llama") => "LlamaForCausalLM",
        Some("qwen2") => "Qwen2ForCausalLM",
        _ => return Err(unsupported(format_args!("model type {}, unlike llama and qwen2,", config["model_type"]))),
    };
    for (pointer, usual) in [
        ("/architectures/0", Value::from(class)),
        ("/quantization_config", Value::Null),
        ("/hidden_act", "silu".into()),
        ("/use_sliding_window", false.into()),
        ("/partial_rotary_factor", 1.0.into()),
        ("/rope_parameters/partial_rotary_factor", 1.0.into()),
    ] {
        let is_usual = |value: &Value| *value == usual || usual.as_f64().is_some_and(|n| value.as_f64() == Some(n));
        if let Some(value) = config.pointer(pointer).filter(|value| !value.is_null() && !is_usual(value)) {
            let key = pointer[1..].trim_end_matches("/0");
            return Err(unsupported(format_args!("a model with {key} = {value}")));
        }
    }
    Ok(())
}
