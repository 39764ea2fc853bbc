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
    /// A name such as `2_Dense/linear.weight` goes in that folder's file.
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

/// Added tokens with the first ids.
fn special(tokens: &[&str]) -> Value {
    (0..).zip(tokens).map(|(id, token)| json!({ "id": id, "content": token, "special": true })).collect()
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

    /// As [`Self::llama`], with a norm for each head's queries and keys.
    pub fn qwen3() -> Self {
        let norms = ["q", "k"].map(|name| (format!("model.layers.0.self_attn.{name}_norm.weight"), vec![8]));
        let mut checkpoint = Self::llama();
        checkpoint.shapes.extend(norms);
        checkpoint.config("architectures", json!(["Qwen3ForCausalLM"])).config("model_type", "qwen3")
    }

    /// SmolVLM: [`Self::llama`] under a tower of one layer, 64 wide, that cuts a tile of 16 pixels into 4 × 4 patches.
    pub fn smolvlm() -> Self {
        let mut checkpoint = Self::llama();
        let shapes = std::mem::take(&mut checkpoint.shapes).into_iter();
        checkpoint.shapes.extend(shapes.map(|(name, shape)| (name.replacen("model", "model.text_model", 1), shape)));
        for (name, shape) in [
            ("lm_head.weight", [VOCABULARY, WIDTH]),
            ("model.vision_model.embeddings.position_embedding.weight", [16, 64]),
            ("model.connector.modality_projection.proj.weight", [WIDTH, 256]),
        ] {
            checkpoint.shapes.insert(name.into(), shape.into());
        }
        for (name, shape) in [
            ("embeddings.patch_embedding", &[64, 3, 4, 4][..]),
            ("encoder.layers.0.layer_norm1", &[64]),
            ("encoder.layers.0.layer_norm2", &[64]),
            ("encoder.layers.0.self_attn.q_proj", &[64, 64]),
            ("encoder.layers.0.self_attn.k_proj", &[64, 64]),
            ("encoder.layers.0.self_attn.v_proj", &[64, 64]),
            ("encoder.layers.0.self_attn.out_proj", &[64, 64]),
            ("encoder.layers.0.mlp.fc1", &[96, 64]),
            ("encoder.layers.0.mlp.fc2", &[64, 96]),
            ("post_layernorm", &[64]),
        ] {
            checkpoint = checkpoint.with_biased(&format!("model.vision_model.{name}"), shape);
        }
        let config = json!({
            "architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3",
            "text_config": checkpoint.json["config.json"],
            "vision_config": {
                "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2,
                "image_size": 16, "patch_size": 4,
            },
        });
        let processor = json!({
            "size": { "longest_edge": 32 }, "max_image_size": { "longest_edge": 16 }, "image_std": [0.25, 0.5, 1],
            "rescale_factor": 0.003_921_568_627_450_98,
        });
        checkpoint.json.extend([("config.json", config), ("preprocessor_config.json", processor)]);
        checkpoint.set("chat_template.json", "chat_template", "{{ messages[0] }}")
    }

    /// EmbeddingGemma: names without `model.`, and two Dense modules after a mean.
    pub fn gemma() -> Self {
        let mut checkpoint = Self::qwen3().with_sentencepiece(2).with_modules(&["Pooling", "Dense", "Dense"]);
        let norms =
            ["pre", "post"].map(|side| (format!("model.layers.0.{side}_feedforward_layernorm.weight"), vec![WIDTH]));
        let shapes = std::mem::take(&mut checkpoint.shapes).into_iter().chain(norms);
        checkpoint.shapes.extend(shapes.map(|(name, shape)| (name["model.".len()..].to_owned(), shape)));
        for (config, [outputs, inputs]) in
            [("2_Dense/config.json", [HIDDEN, WIDTH]), ("3_Dense/config.json", [WIDTH, HIDDEN])]
        {
            checkpoint.shapes.insert(config.replace("config.json", "linear.weight"), vec![outputs, inputs]);
            let identity = "torch.nn.modules.linear.Identity";
            let dense = json!({ "in_features": inputs, "out_features": outputs, "activation_function": identity });
            checkpoint.json.insert(config, dense);
        }
        checkpoint.configured(json!({
            "architectures": ["Gemma3TextModel"], "model_type": "gemma3_text", "use_bidirectional_attention": true,
            "query_pre_attn_scalar": 8, "sliding_window": 16, "rope_local_base_freq": 100,
        }))
    }

    /// A BERT with 16 positions, mean pooling and a WordPiece tokenizer: `[UNK]`, `[CLS]`, `[SEP]`, `a` and `##b`.
    pub fn bert() -> Self {
        let config = json!({
            "architectures": ["BertModel"], "model_type": "bert", "hidden_act": "gelu", "vocab_size": VOCABULARY,
            "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 1, "num_attention_heads": 4,
            "max_position_embeddings": 16, "type_vocab_size": 2, "layer_norm_eps": 1e-7,
        });
        let vocab = json!({ "[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "##b": 4 });
        let tokenizer = json!({
            "added_tokens": special(&["[UNK]", "[CLS]", "[SEP]"]),
            "normalizer": { "type": "BertNormalizer", "lowercase": true },
            "pre_tokenizer": { "type": "BertPreTokenizer" },
            "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2] },
            "model": { "type": "WordPiece", "unk_token": "[UNK]", "vocab": vocab },
        });
        let json =
            [("config.json", config), ("tokenizer.json", tokenizer), ("tokenizer_config.json", json!({}))].into();
        let tables = [("word", VOCABULARY), ("position", 16), ("token_type", 2)];
        let shapes =
            tables.map(|(name, rows)| (format!("embeddings.{name}_embeddings.weight"), vec![rows, WIDTH])).into();
        let mut checkpoint = Self { json, other: Files::new(), shapes, dtype: "F32", sharded: false };
        for (name, shape) in [
            ("attention.self.query", &[WIDTH, WIDTH][..]),
            ("attention.self.key", &[WIDTH, WIDTH]),
            ("attention.self.value", &[WIDTH, WIDTH]),
            ("attention.output.dense", &[WIDTH, WIDTH]),
            ("attention.output.LayerNorm", &[WIDTH]),
            ("intermediate.dense", &[HIDDEN, WIDTH]),
            ("output.dense", &[WIDTH, HIDDEN]),
            ("output.LayerNorm", &[WIDTH]),
        ] {
            checkpoint = checkpoint.with_biased(&format!("encoder.layer.0.{name}"), shape);
        }
        checkpoint.with_biased("embeddings.LayerNorm", &[WIDTH]).with_modules(&["Pooling", "Normalize"])
    }

    /// XLM-RoBERTa with a Unigram tokenizer: `<s>`, `<pad>`, `</s>`, `<unk>`, `▁`, `a` and `▁a`.
    pub fn xlm_roberta() -> Self {
        let markers = ["<s>", "<pad>", "</s>", "<unk>"];
        let pieces = markers.map(|token| (token, 0.0)).into_iter().chain([("▁", -1.5), ("a", -1.0), ("▁a", -2.25)]);
        let tokenizer = json!({
            "added_tokens": special(&markers),
            "normalizer": { "type": "Replace", "pattern": { "Regex": " {2,}" }, "content": " " },
            "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always" },
            "post_processor": { "type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2] },
            "model": { "type": "Unigram", "unk_id": 3, "vocab": Vec::from_iter(pieces) },
        });
        let mut checkpoint = Self::bert();
        checkpoint.json.insert("tokenizer.json", tokenizer);
        checkpoint
            .configured(json!({ "architectures": ["XLMRobertaModel"], "model_type": "xlm-roberta", "pad_token_id": 1 }))
    }

    /// Nomic's BERT, with its own names for its sizes.
    pub fn nomic() -> Self {
        let mut checkpoint = Self::bert();
        checkpoint.shapes.retain(|name, _| name.contains("word_") || name.contains("token_type_"));
        for (name, shape) in [
            ("attn.Wqkv", [3 * WIDTH, WIDTH]),
            ("attn.out_proj", [WIDTH, WIDTH]),
            ("mlp.fc11", [HIDDEN, WIDTH]),
            ("mlp.fc12", [HIDDEN, WIDTH]),
            ("mlp.fc2", [WIDTH, HIDDEN]),
        ] {
            checkpoint.shapes.insert(format!("encoder.layers.0.{name}.weight"), shape.into());
        }
        let config = json!({
            "architectures": ["NomicBertModel"], "model_type": "nomic_bert", "activation_function": "swiglu",
            "vocab_size": VOCABULARY, "n_embd": WIDTH, "n_inner": HIDDEN, "n_layer": 1, "n_head": 4,
            "n_positions": 8192, "max_trained_positions": 1024, "layer_norm_epsilon": 1e-7, "rotary_emb_base": 500,
        });
        checkpoint.json.insert("config.json", config);
        let norms = ["emb_ln", "encoder.layers.0.norm1", "encoder.layers.0.norm2"];
        norms.into_iter().fold(checkpoint, |checkpoint, name| checkpoint.with_biased(name, &[WIDTH]))
    }

    /// Makes [`Self::bert`] or [`Self::xlm_roberta`] a reranker.
    pub fn classifying(mut self) -> Self {
        let (class, prefix, first, last) = match self.json["config.json"]["model_type"] == "bert" {
            true => ("BertForSequenceClassification", "bert", "bert.pooler.dense", "classifier"),
            false => ("XLMRobertaForSequenceClassification", "roberta", "classifier.dense", "classifier.out_proj"),
        };
        self.json.remove("modules.json");
        self.shapes = self.shapes.into_iter().map(|(name, shape)| (format!("{prefix}.{name}"), shape)).collect();
        let settings = json!({ "architectures": [class], "id2label": { "0": "LABEL_0" } });
        self.with_biased(first, &[WIDTH, WIDTH]).with_biased(last, &[1, WIDTH]).configured(settings)
    }

    /// Lists sentence-transformers' modules that follow the model. The first is to be its pooling, which is a mean.
    pub fn with_modules(mut self, classes: &[&str]) -> Self {
        let module =
            |path: String, class| json!({ "path": path, "type": format!("sentence_transformers.models.{class}") });
        let later = (1..).zip(classes).map(|(at, class)| module(format!("{at}_{class}"), *class));
        self.json.insert("modules.json", [module(String::new(), "Transformer")].into_iter().chain(later).collect());
        self.set("1_Pooling/config.json", "pooling_mode_mean_tokens", true)
    }

    /// Adds a module's weight and its bias.
    pub fn with_biased(mut self, name: &str, shape: &[usize]) -> Self {
        self.shapes.extend([(format!("{name}.weight"), shape.into()), (format!("{name}.bias"), shape[..1].into())]);
        self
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

    fn configured(self, settings: Value) -> Self {
        settings
            .as_object()
            .unwrap()
            .iter()
            .fold(self, |checkpoint, (key, value)| checkpoint.config(key, value.clone()))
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
            let (file, key) = match name.split_once('/') {
                Some((folder, key)) => (format!("{folder}/model.safetensors"), key),
                None => (file, &**name),
            };
            index["weight_map"][key] = file.clone().into();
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
            header[key] = json!({ "dtype": self.dtype, "shape": shape, "data_offsets": [start, data.len()] });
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
