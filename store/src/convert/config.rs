//! `config.json`: the model's sizes.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use onecopy_loader::gguf::Metadata;
use serde::Deserialize;
use serde_json::Value;

use super::family::Family;
use super::files::{parse_json, read_json, unsupported};
use super::tower::Tower;
use crate::hub::Repo;

/// For every size and count but the context length. The largest real ones are vocabularies of about 260,000.
const MAX_SIZE: u32 = 1 << 21;

/// In Gemma, every sixth layer attends past the window.
const GEMMA_PATTERN: u32 = 6;

/// Nomic's own names for some keys, and the usual ones. Beyond the trained positions its RoPE may be rescaled.
const NOMIC_KEYS: [(&str, &str); 7] = [
    ("n_embd", "hidden_size"),
    ("n_inner", "intermediate_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("layer_norm_epsilon", "layer_norm_eps"),
    ("rotary_emb_base", "rope_theta"),
    ("max_trained_positions", "max_position_embeddings"),
];

/// Named as in the file. What may be absent has the default that `transformers` gives it.
#[derive(Debug, Deserialize)]
pub struct Config {
    pub model_type: Family,
    architectures: Option<Vec<String>>,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    pub max_position_embeddings: u32,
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
    // BERT's.
    layer_norm_eps: Option<f32>,
    type_vocab_size: Option<u32>,
    #[serde(default)]
    pad_token_id: Value,
    pub id2label: Option<BTreeMap<String, String>>,
    // Gemma's.
    sliding_window: Option<u32>,
    sliding_window_pattern: Option<u32>,
    layer_types: Option<Vec<String>>,
    query_pre_attn_scalar: Option<f64>,
    rope_local_base_freq: Option<f64>,
    /// Where there is one, all the above comes from `text_config`.
    #[serde(skip)]
    pub tower: Option<Tower>,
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
    // Gemma has settings for each kind of layer.
    full_attention: Option<Box<Rope>>,
    sliding_attention: Option<Box<Rope>>,
}

impl Config {
    pub fn read(repo: &Repo) -> Result<Self> {
        let mut json: Value = read_json(repo, "config.json")?;
        let tower = Tower::take(repo, &mut json)?;
        let family = Family::of(&json)?;
        if family == Family::NomicBert {
            if json["max_position_embeddings"].is_null() {
                json["max_position_embeddings"] = 2048.into();
            }
            for (own, usual) in NOMIC_KEYS {
                if !json[own].is_null() {
                    json[usual] = json[own].take();
                }
            }
        }
        let config = Self { tower, ..parse_json(json.to_string().as_bytes(), "config.json")? };
        config.check().context("config.json is damaged")?;
        match family {
            Family::Gemma3Text => config.refuse_other_gemmas()?,
            Family::NomicBert => _ = config.rope_divisors()?,
            _ => {}
        }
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
            ("type_vocab_size", self.token_types()),
        ] {
            ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}, not from 1 to {MAX_SIZE}");
        }
        let (heads, head_size) = (self.num_attention_heads, self.head_size());
        let is_usable = head_size > 0 && head_size.is_multiple_of(2) && head_size <= MAX_SIZE / heads;
        ensure!(is_usable, "{heads} heads of size {head_size} are impossible");
        ensure!(heads.is_multiple_of(self.kv_heads()), "{heads} heads cannot share {} key heads", self.kv_heads());
        ensure!(self.rope_base() > 0.0, "rope_theta is {}", self.rope_base());
        if self.model_type.is_bert() {
            let is_whole = heads * head_size == self.hidden_size && self.kv_heads() == heads;
            ensure!(is_whole, "{heads} heads of size {head_size} do not make a width of {}", self.hidden_size);
            ensure!(self.first_position() < self.max_position_embeddings, "it has no positions");
        }
        Ok(())
    }

    fn refuse_other_gemmas(&self) -> Result<()> {
        let scalar = self.query_pre_attn_scalar.unwrap_or(256.0);
        if scalar != f64::from(self.head_size()) {
            return Err(unsupported(format_args!(
                "a model with query_pre_attn_scalar = {scalar}, unlike its head_dim,"
            )));
        }
        let usual =
            |layer: u32| if layer.is_multiple_of(GEMMA_PATTERN) { "full_attention" } else { "sliding_attention" };
        let is_usual = match &self.layer_types {
            Some(types) => types.iter().eq((1..=self.num_hidden_layers).map(usual)),
            None => self.sliding_window_pattern.is_none_or(|pattern| pattern == GEMMA_PATTERN),
        };
        if !is_usual || self.sliding_window.is_none() {
            return Err(unsupported("a Gemma without a sliding_window in five layers of every six"));
        }
        Ok(())
    }

    /// The class in `transformers` that the checkpoint was saved from.
    pub fn class(&self) -> &str {
        self.architectures.iter().flatten().next().map_or("", String::as_str)
    }

    pub fn token_types(&self) -> u32 {
        self.type_vocab_size.unwrap_or(2)
    }

    /// The row of the position table that a text starts at. RoBERTa counts on from its padding token's id.
    pub fn first_position(&self) -> u32 {
        let padding = self.pad_token_id.as_u64().unwrap_or(1).min(MAX_SIZE.into()) as u32;
        if self.model_type == Family::XlmRoberta { padding + 1 } else { 0 }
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
        let ropes = [&self.rope_scaling, &self.rope_parameters].into_iter().flatten();
        let given = ropes.map(|rope| rope.full_attention.as_deref().unwrap_or(rope)).find_map(|rope| rope.rope_theta);
        given.or(self.rope_theta).unwrap_or(match self.model_type {
            Family::Gemma3Text => 1_000_000.0,
            Family::NomicBert => 1_000.0,
            _ => 10_000.0,
        })
    }

    /// What each RoPE frequency is divided by, if they are scaled.
    pub fn rope_divisors(&self) -> Result<Option<Vec<f32>>> {
        let Some(rope) = self.rope() else { return Ok(None) };
        match (rope.rope_type.as_ref().or(rope.r#type.as_ref()).map_or("default", String::as_str), self.model_type) {
            // Dynamic scaling starts where the file's context ends.
            ("default", _) | ("dynamic", Family::NomicBert) => return Ok(None),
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
        let family = self.model_type;
        let key = |name: &str| format!("{}.{name}", family.architecture());
        metadata.set("general.architecture", family.architecture());
        let mut sizes = vec![
            ("block_count", self.num_hidden_layers),
            ("context_length", self.max_position_embeddings - self.first_position()),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads),
        ];
        if !matches!(family, Family::Bert | Family::XlmRoberta) {
            metadata.set(key("rope.freq_base"), self.rope_base() as f32);
        }
        if family.is_bert() || family == Family::Gemma3Text {
            metadata.set(key("attention.causal"), false);
        }
        if family.is_bert() {
            metadata.set(key("attention.layer_norm_epsilon"), self.layer_norm_eps.unwrap_or(1e-12));
        } else {
            metadata.set(key("attention.layer_norm_rms_epsilon"), self.rms_norm_eps.unwrap_or(1e-6));
            sizes.extend([
                ("attention.head_count_kv", self.kv_heads()),
                ("attention.key_length", self.head_size()),
                ("attention.value_length", self.head_size()),
            ]);
        }
        if family == Family::Gemma3Text {
            let given = self.rope().and_then(|rope| rope.sliding_attention.as_ref()?.rope_theta);
            metadata.set(key("rope.freq_base_swa"), given.or(self.rope_local_base_freq).unwrap_or(10_000.0) as f32);
            sizes.extend(self.sliding_window.map(|window| ("attention.sliding_window", window)));
        } else if !family.is_bert() {
            sizes.extend([("vocab_size", self.vocab_size), ("rope.dimension_count", self.head_size())]);
        }
        for (name, size) in sizes {
            metadata.set(key(name), size);
        }
    }
}
