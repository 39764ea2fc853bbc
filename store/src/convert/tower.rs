//! The vision tower of SmolVLM and Idefics3, under the names that an `mmproj` file gives it.

use anyhow::{Context, Result, ensure};
use onecopy_loader::gguf::Metadata;
use serde::Deserialize;
use serde_json::{Value, json};

use super::family::refuse_unusual;
use super::files::{parse_json, read_optional_json, unsupported};
use super::tensors::{Change, Plan};
use crate::hub::Repo;

/// For every size. The largest real one is a feed-forward width of about 4,300.
const MAX_SIZE: u32 = 1 << 16;

/// Named as in `vision_config`, `config.json` and the image processor's settings.
#[derive(Debug, Deserialize)]
pub struct Tower {
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    image_size: u32,
    patch_size: u32,
    layer_norm_eps: f32,
    scale_factor: u32,
    image_mean: [f32; 3],
    image_std: [f32; 3],
    /// The longer side that an image is resized to, before it is cut into tiles of `image_size`.
    longest_edge: u32,
}

impl Tower {
    /// Takes the tower out of a `config.json` that has one, and leaves the language model's settings in its place.
    pub fn take(repo: &Repo, config: &mut Value) -> Result<Option<Self>> {
        if !matches!(config["model_type"].as_str(), Some("idefics3" | "smolvlm")) {
            return Ok(None);
        }
        let classes = ["Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"];
        let class = &config["architectures"][0];
        if !class.is_null() && !classes.iter().any(|known| class == known) {
            return Err(unsupported(format_args!("a model with architectures = {class}")));
        }
        let usual = json!({
            "quantization_config": null, "text_config/model_type": "llama",
            "vision_config/hidden_act": "gelu_pytorch_tanh", "vision_config/num_channels": 3,
        });
        refuse_unusual(config, &usual, "a model")?;
        let tower = Self::read(repo, config)?;

        // These defaults are those of `transformers`, which leaves them out of a nested configuration.
        let defaults = json!({
            "model_type": "llama", "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        });
        let mut text = overlaid(defaults, &config["text_config"]);
        text["architectures"] = Value::Null;
        text["tie_word_embeddings"] = (config["tie_word_embeddings"] == true).into();
        *config = text;
        Ok(Some(tower))
    }

    fn read(repo: &Repo, config: &Value) -> Result<Self> {
        let older: Value = read_optional_json(repo, "preprocessor_config.json")?.unwrap_or_default();
        let newer: Value = read_optional_json(repo, "processor_config.json")?.unwrap_or_default();
        let defaults = json!({
            "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
            "size": { "longest_edge": 1456 }, "max_image_size": { "longest_edge": 364 },
        });
        let processor = overlaid(overlaid(defaults, &older), &newer["image_processor"]);

        let defaults = json!({
            "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
            "image_size": 224, "patch_size": 32, "layer_norm_eps": 1e-6, "scale_factor": 2,
        });
        let elsewhere = json!({
            "scale_factor": config["scale_factor"], "longest_edge": processor["size"]["longest_edge"],
            "image_mean": processor["image_mean"], "image_std": processor["image_std"],
        });
        let settings = overlaid(overlaid(defaults, &config["vision_config"]), &elsewhere);
        let tower: Self = parse_json(settings.to_string().as_bytes(), "its vision_config or its image processor")?;
        tower.check().context("config.json is damaged")?;
        // Resampling filter 1 is Lanczos.
        let usual = json!({
            "do_resize": true, "do_image_splitting": true, "do_rescale": true, "do_normalize": true, "resample": 1,
            "rescale_factor": 1.0 / 255.0, "max_image_size/longest_edge": tower.image_size,
        });
        refuse_unusual(&processor, &usual, "an image processor")?;
        Ok(tower)
    }

    fn sizes(&self) -> [(&'static str, u32); 8] {
        [
            ("image_size", self.image_size),
            ("patch_size", self.patch_size),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("block_count", self.num_hidden_layers),
            ("attention.head_count", self.num_attention_heads),
            ("projector.scale_factor", self.scale_factor),
            ("preproc_image_size", self.longest_edge),
        ]
    }

    fn check(&self) -> Result<()> {
        for (name, size) in self.sizes() {
            ensure!((1..=MAX_SIZE).contains(&size), "its tower's {name} is {size}, not from 1 to {MAX_SIZE}");
        }
        let (width, heads) = (self.hidden_size, self.num_attention_heads);
        ensure!(width.is_multiple_of(heads), "{heads} heads do not make its tower's width of {width}");
        let (patches, scale) = (self.image_size / self.patch_size, self.scale_factor);
        ensure!(patches > 0 && patches.is_multiple_of(scale), "{patches} patches a side do not join by {scale}");
        Ok(())
    }

    /// `text_width` is the language model's, which the tower projects to.
    pub fn describe(&self, text_width: u32, metadata: &mut Metadata) {
        metadata
            .set("clip.has_vision_encoder", true)
            .set("clip.projector_type", "idefics3")
            .set("clip.use_gelu", true)
            .set("clip.vision.projection_dim", text_width)
            .set("clip.vision.attention.layer_norm_epsilon", self.layer_norm_eps)
            .set("clip.vision.image_mean", self.image_mean.to_vec())
            .set("clip.vision.image_std", self.image_std.to_vec());
        for (name, size) in self.sizes() {
            metadata.set(format!("clip.vision.{name}"), size);
        }
    }

    /// Takes the tower's tensors, and gives the language model's the names that they have in a Llama.
    pub fn plan(&self, text_width: u32, plan: &mut Plan) -> Result<()> {
        plan.rename(|name| name.replacen("model.text_model.", "model.", 1))?;
        let [width, hidden, patch, patches, scale] = [
            self.hidden_size,
            self.intermediate_size,
            self.patch_size,
            self.image_size / self.patch_size,
            self.scale_factor,
        ]
        .map(u64::from);
        let mut take = |from: &str, to: &str, shape: &[u64], has_bias| {
            plan.take(&format!("model.vision_model.{from}"), &format!("v.{to}"), shape, Change::Kept, has_bias)
        };
        take("embeddings.patch_embedding", "patch_embd", &[width, 3, patch, patch], true)?;
        take("embeddings.position_embedding", "position_embd", &[patches * patches, width], false)?;
        for layer in 0..self.num_hidden_layers {
            for (from, to, shape) in [
                ("layer_norm1", "ln1", &[width][..]),
                ("self_attn.q_proj", "attn_q", &[width, width]),
                ("self_attn.k_proj", "attn_k", &[width, width]),
                ("self_attn.v_proj", "attn_v", &[width, width]),
                ("self_attn.out_proj", "attn_out", &[width, width]),
                ("layer_norm2", "ln2", &[width]),
                ("mlp.fc1", "ffn_up", &[hidden, width]),
                ("mlp.fc2", "ffn_down", &[width, hidden]),
            ] {
                take(&format!("encoder.layers.{layer}.{from}"), &format!("blk.{layer}.{to}"), shape, true)?;
            }
        }
        take("post_layernorm", "post_ln", &[width], true)?;
        let shape = [text_width.into(), width * scale * scale];
        plan.take("model.connector.modality_projection.proj", "mm.model.fc", &shape, Change::Kept, false)
    }
}

/// `base` with each value of `over` that is not null.
fn overlaid(mut base: Value, over: &Value) -> Value {
    for (key, value) in over.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        base[key] = value.clone();
    }
    base
}
