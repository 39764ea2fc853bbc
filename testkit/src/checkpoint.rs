//! Tiny `transformers` checkpoints of one layer.

use std::collections::BTreeMap;

use half::{bf16, f16};
use serde_json::{Value, json};

use crate::hub::{Files, Hub};

pub const VOCABULARY: usize = 264;
pub const WIDTH: usize = 32;
/// Not whole Q8_0 blocks.
pub const HIDDEN: usize = 40;

pub struct Checkpoint {
    pub json: BTreeMap<&'static str, Value>,
    pub other: Files,
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub dtype: &'static str,
    pub sharded: bool,
}

/// Whole numbers, exact in every type. Each row of a matrix starts with 127, so that its Q8_0 scale is 1.
pub fn weights(name: &str, shape: &[usize]) -> Vec<f32> {
    let seed = name.bytes().fold(0, |seed, byte| (seed * 31 + usize::from(byte)) % 251);
    let weight = |at: usize| if shape.len() == 2 && at.is_multiple_of(shape[1]) { 254 } else { (seed + at * 7) % 251 };
    (0..shape.iter().product()).map(|at| weight(at) as f32 - 127.0).collect()
}

impl Checkpoint {
    /// Tied, with four heads of size 8 that share two key heads, and a GPT-2 tokenizer.
    pub fn llama() -> Self {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu",
            "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 1,
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
            "rms_norm_eps": 1e-5, "rope_theta": 500_000, "rope_scaling": null, "tie_word_embeddings": true,
            "bos_token_id": 3, "eos_token_id": 4,
        });
        let added = |id, content, special| json!({ "id": id, "content": content, "special": special });
        let tokenizer = json!({
            "added_tokens": [
                added(3, "<s>", true), added(4, "</s>", true), added(5, "<|turn|>", false), added(6, "<tool>", false),
            ],
            "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false },
            "model": { "type": "BPE", "vocab": { "ab": 2, "a": 0, "b": 1 }, "merges": ["a b"] },
        });
        let settings = json!({ "eos_token": { "content": "<|turn|>" }, "chat_template": "{{ messages }}" });
        let mut shapes = BTreeMap::from([
            ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, WIDTH]),
            ("model.norm.weight".to_owned(), vec![WIDTH]),
        ]);
        for (name, shape) in [
            ("input_layernorm", &[WIDTH][..]),
            ("post_attention_layernorm", &[WIDTH]),
            ("self_attn.q_proj", &[32, WIDTH]),
            ("self_attn.k_proj", &[16, WIDTH]),
            ("self_attn.v_proj", &[16, WIDTH]),
            ("self_attn.o_proj", &[WIDTH, 32]),
            ("mlp.gate_proj", &[HIDDEN, WIDTH]),
            ("mlp.up_proj", &[HIDDEN, WIDTH]),
            ("mlp.down_proj", &[WIDTH, HIDDEN]),
        ] {
            shapes.insert(format!("model.layers.0.{name}.weight"), shape.to_vec());
        }
        let json = [("config.json", config), ("tokenizer.json", tokenizer), ("tokenizer_config.json", settings)].into();
        Self { json, other: Files::new(), shapes, dtype: "BF16", sharded: false }
    }

    /// As [`Self::llama`], but the engine can run it: it has one head, square matrices and a vocabulary of bytes.
    pub fn runnable() -> Self {
        let mut checkpoint = Self::llama().with_sentencepiece(2);
        checkpoint.shapes.values_mut().for_each(|shape| shape.fill(WIDTH));
        checkpoint.shapes.insert("model.embed_tokens.weight".into(), vec![VOCABULARY, WIDTH]);
        checkpoint.json.insert("tokenizer_config.json", json!({}));
        checkpoint.config("intermediate_size", WIDTH).config("num_attention_heads", 1).config("num_key_value_heads", 1)
    }

    /// Untied, with biases.
    pub fn qwen2() -> Self {
        let mut checkpoint = Self::llama().with_biases(&[("q", 32), ("k", 16), ("v", 16)]);
        checkpoint.shapes.insert("lm_head.weight".into(), vec![VOCABULARY, WIDTH]);
        checkpoint
            .config("architectures", json!(["Qwen2ForCausalLM"]))
            .config("model_type", "qwen2")
            .config("tie_word_embeddings", false)
    }

    pub fn with_biases(mut self, biases: &[(&str, usize)]) -> Self {
        let named =
            biases.iter().map(|(name, size)| (format!("model.layers.0.self_attn.{name}_proj.bias"), vec![*size]));
        self.shapes.extend(named);
        self
    }

    /// Replaces the tokenizer with a SentencePiece one: `<unk>`, `<s>`, `</s>`, 256 bytes and `▁a`.
    pub fn with_sentencepiece(mut self, model_type: u8) -> Self {
        let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 0.0, 6));
        let first = [("<unk>", 2), ("<s>", 3), ("</s>", 3)].map(|(text, kind)| (text.to_owned(), 0.0_f32, kind));
        let mut model = Vec::new();
        for (text, score, kind) in first.into_iter().chain(bytes).chain([("▁a".to_owned(), -1.5, 1)]) {
            let piece =
                [&[0x0a, text.len() as u8], text.as_bytes(), &[0x15], &score.to_le_bytes(), &[0x18, kind]].concat();
            model.extend([0x0a, piece.len() as u8].into_iter().chain(piece));
        }
        // trainer_spec { model_type }, normalizer_spec { remove_extra_whitespaces: false }
        model.extend([0x12, 2, 0x18, model_type, 0x1a, 2, 0x20, 0]);
        self.other.insert("tokenizer.model".into(), model);
        self.json.remove("tokenizer.json");
        self
    }

    pub fn set(mut self, file: &'static str, key: &str, value: impl Into<Value>) -> Self {
        self.json.entry(file).or_default()[key] = value.into();
        self
    }

    pub fn config(self, key: &str, value: impl Into<Value>) -> Self {
        self.set("config.json", key, value)
    }

    pub fn hub(&self) -> Hub {
        Hub::new(self.files())
    }

    pub fn files(&self) -> Files {
        let mut files = self.other.clone();
        files.extend(self.json.iter().map(|(&name, value)| (name.to_owned(), value.to_string().into_bytes())));
        let (mut shards, mut index) = (BTreeMap::<_, (Value, Vec<u8>)>::new(), json!({}));
        for (at, (name, shape)) in self.shapes.iter().enumerate() {
            let file = if self.sharded { format!("model-{}.safetensors", at % 3) } else { "model.safetensors".into() };
            index["weight_map"][name] = file.clone().into();
            let (header, data) =
                shards.entry(file).or_insert((json!({ "__metadata__": { "format": "pt" } }), Vec::new()));
            let start = data.len();
            for weight in weights(name, shape) {
                match self.dtype {
                    "BF16" => data.extend(bf16::from_f32(weight).to_le_bytes()),
                    "F16" => data.extend(f16::from_f32(weight).to_le_bytes()),
                    _ => data.extend(weight.to_le_bytes()),
                }
            }
            header[name] = json!({ "dtype": self.dtype, "shape": shape, "data_offsets": [start, data.len()] });
        }
        for (file, (header, data)) in shards {
            let header = header.to_string();
            files.insert(file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat());
        }
        if self.sharded {
            files.insert("model.safetensors.index.json".into(), index.to_string().into());
        }
        files
    }
}
