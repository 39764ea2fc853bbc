//! A shape's tensors, scaled so that a value of size 1 stays near that size through any number of layers.

use onecopy_loader::quant::Format;

use super::Shape;
use crate::program::TAPS;

pub struct Tensor {
    pub name: String,
    pub dims: Vec<u64>,
    pub format: Format,
    values: Values,
}

enum Values {
    /// Random values around zero, with this root mean square.
    Random(f32),
    /// The bytes of given `f32`s, for a tensor that must have a sign or a pattern.
    Given(Vec<u8>),
}

impl Tensor {
    /// Fills `into` with its bytes from `start` on.
    pub fn fill(&self, start: u64, into: &mut [u8]) {
        match &self.values {
            Values::Given(bytes) => into.copy_from_slice(&bytes[start as usize..][..into.len()]),
            Values::Random(spread) => {
                // FNV-1a, since the standard library's hash may change.
                let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
                let seed = self.name.bytes().fold(0xcbf2_9ce4_8422_2325, mix);
                self.format.fill_random(seed, start / self.format.block_bytes() as u64, *spread, into);
            }
        }
    }
}

pub fn list(shape: &Shape) -> Vec<Tensor> {
    let mut list = List { shape, tensors: Vec::new(), prefix: String::new(), richer: shape.format };
    list.before_layers();
    for layer in 0..shape.layers {
        let edge = shape.layers / 8;
        let richer = layer < edge || layer >= 7 * shape.layers / 8 || (layer - edge) % 3 == 2;
        list.richer = if richer && shape.has_richer_layers { shape.richer_format } else { shape.format };
        list.prefix = format!("blk.{layer}.");
        list.layer(layer);
    }
    list.prefix.clear();
    list.after_layers();
    list.tensors
}

struct List<'a> {
    shape: &'a Shape,
    tensors: Vec<Tensor>,
    /// The prefix of this layer's tensors' names.
    prefix: String,
    /// The format of this layer's value and down matrices.
    richer: Format,
}

/// What each family has.
impl List<'_> {
    fn before_layers(&mut self) {
        let Shape { family, layers, width, vocabulary, tied, format, richer_format, layer_input, .. } = *self.shape;
        // A mixture's embedding is as large as all that its layers add, so that tokens choose different experts.
        let routes = self.shape.experts > 0 && !tied && family != "gemma4";
        let gain = if routes { (layers as f32 * width as f32).sqrt() } else { 1.0 };
        self.matrix("token_embd", &[width, vocabulary], if tied { richer_format } else { format }, gain);
        if self.is_bert() {
            self.matrix("token_types", &[width, 2], Format::F32, 1.0);
            self.norms(&["token_embd_norm"], width);
        }
        if family == "bert" {
            self.matrix("position_embd", &[width, self.shape.context], Format::F32, 1.0);
        }
        let rotated = self.shape.rope_dimensions;
        if family == "phi3" {
            self.given("rope_factors_long.weight", rotated / 2, |along| 1.0 + 63.0 * along * along);
            self.given("rope_factors_short.weight", rotated / 2, |along| 1.0 + 2.0 * along);
        }
        if family == "gemma4" {
            // A quarter of a global head's pairs rotate.
            self.given("rope_freqs.weight", rotated, |along| if along < 0.25 { 1.0 } else { 1e30 });
        }
        if layer_input > 0 {
            self.matrix("per_layer_token_embd", &[layers * layer_input, vocabulary], format, (layers as f32).sqrt());
            self.matrix("per_layer_model_proj", &[width, layers * layer_input], format, 1.0);
            self.norms(&["per_layer_proj_norm"], layer_input);
        }
    }

    fn after_layers(&mut self) {
        let Shape { family, width, hidden, vocabulary, format, richer_format, ranks, .. } = *self.shape;
        if !self.is_bert() {
            self.norms(&["output_norm"], width);
        }
        match family {
            "bert" if ranks => {
                self.matrix("cls", &[width, width], format, 1.0);
                self.matrix("cls.output", &[width, 1], format, 1.0);
            }
            _ if ranks => self.matrix("cls.output", &[width, 2], format, 1.0),
            "gemma-embedding" => {
                self.matrix("dense_2", &[width, hidden], format, 1.0);
                self.matrix("dense_3", &[hidden, width], format, 1.0);
            }
            _ if !self.shape.tied => self.matrix("output", &[width, vocabulary], richer_format, 1.0),
            _ => {}
        }
    }

    fn is_bert(&self) -> bool {
        self.shape.family.ends_with("bert")
    }

    fn layer(&mut self, layer: u32) {
        let Shape { family, width, hidden, heads, kv_heads, head_size, format, experts, .. } = *self.shape;
        match family {
            "phi3" | "nomic-bert" => {
                self.matrix("attn_qkv", &[width, (heads + 2 * kv_heads) * head_size], self.richer, 1.0);
                self.matrix("attn_output", &[heads * head_size, width], format, 1.0);
            }
            "deepseek2" => self.latent_attention(),
            _ if self.shape.is_hybrid() && !self.shape.is_global(layer) => self.delta_net(),
            _ => self.attention(layer),
        }
        match family {
            "phi3" | "bert" => {
                self.matrix("ffn_up", &[width, if family == "phi3" { 2 * hidden } else { hidden }], format, 1.0);
                self.matrix("ffn_down", &[hidden, width], self.richer, 1.0);
            }
            "gemma4" => self.gemma4_feed_forward(),
            "qwen35moe" | "qwen3next" => {
                self.experts();
                self.feed_forward("_shexp", hidden, &[]);
                self.matrix("ffn_gate_inp_shexp", &[width], Format::F32, 1.0);
            }
            "deepseek2" if layer + 1 < self.shape.period => self.feed_forward("", hidden, &[]),
            "deepseek2" => {
                self.experts();
                self.feed_forward("_shexp", 2 * self.shape.expert_hidden, &[]);
                if self.shape.expert_groups > 0 {
                    self.vector("exp_probs_b.bias", &[experts], 0.2);
                }
            }
            _ if experts > 0 => self.experts(),
            _ => self.feed_forward("", hidden, &[]),
        }
        let norms: &[&str] = match family {
            "bert" | "nomic-bert" => &["attn_output_norm", "layer_output_norm"],
            "gemma2" | "gemma3" | "gemma4" | "gemma-embedding" => {
                &["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
            }
            "qwen35" | "qwen35moe" | "qwen3next" | "gpt-oss" => &["attn_norm", "post_attention_norm"],
            _ => &["attn_norm", "ffn_norm"],
        };
        self.norms(norms, width);
    }

    fn attention(&mut self, layer: u32) {
        let shape = self.shape;
        let Shape { family, width, heads, format, .. } = *shape;
        let head_size =
            if family == "gemma4" && shape.is_global(layer) { 2 * shape.head_size } else { shape.head_size };
        let (queries, keys) = (heads * head_size, shape.kv_heads_of(layer) * head_size);
        let (gated, has_cache) = (shape.is_hybrid(), shape.layers - layer > shape.shared_layers);
        for (name, rows, format, present) in [
            ("attn_q", if gated { 2 * queries } else { queries }, format, true),
            ("attn_k", keys, format, has_cache),
            ("attn_v", keys, self.richer, has_cache && !shape.keys_are_values(layer)),
        ] {
            if present {
                self.matrix(name, &[width, rows], format, 1.0);
            }
            if family.starts_with("qwen2") {
                self.vector(&format!("{name}.bias"), &[rows], 0.3);
            }
        }
        self.matrix("attn_output", &[queries, width], format, 1.0);
        if family.starts_with("qwen3") || family.starts_with("gemma") && family != "gemma2" {
            // Gemma 4 does not scale its scores.
            let gain = if family == "gemma4" { (head_size as f32).sqrt().recip() } else { 1.0 };
            self.vector("attn_q_norm.weight", &[head_size], gain);
            self.norms(if has_cache { &["attn_k_norm"][..] } else { &[] }, head_size);
        }
        if family == "gpt-oss" {
            self.given("attn_sinks.weight", heads, |along| 1.0 + 3.0 * along);
        }
    }

    fn latent_attention(&mut self) {
        let Shape { width, heads, head_size, rope_dimensions, latent, value_size, query_rank, format, .. } =
            *self.shape;
        let queries = heads * (head_size + rope_dimensions);
        if query_rank > 0 {
            self.matrix("attn_q_a", &[width, query_rank], format, 1.0);
            self.norms(&["attn_q_a_norm"], query_rank);
            self.matrix("attn_q_b", &[query_rank, queries], format, 1.0);
        } else {
            self.matrix("attn_q", &[width, queries], format, 1.0);
        }
        self.matrix("attn_kv_a_mqa", &[width, latent + rope_dimensions], format, 1.0);
        self.norms(&["attn_kv_a_norm"], latent);
        if self.shape.fuses_latent_maps {
            self.matrix("attn_kv_b", &[latent, heads * (head_size + value_size)], format, 1.0);
        } else {
            // It is the transpose of the map from the latent key, whose gain is 1.
            self.matrix("attn_k_b", &[head_size, latent, heads], format, (head_size as f32 / latent as f32).sqrt());
            self.matrix("attn_v_b", &[latent, value_size, heads], self.richer, 1.0);
        }
        self.matrix("attn_output", &[heads * value_size, width], format, 1.0);
    }

    fn delta_net(&mut self) {
        let Shape { width, format, delta_key_heads, delta_value_heads: heads, delta_size, .. } = *self.shape;
        let (channels, values) = ((2 * delta_key_heads + heads) * delta_size, heads * delta_size);
        self.matrix("attn_qkv", &[width, channels], self.richer, 1.0);
        self.matrix("attn_gate", &[width, values], format, 1.0);
        self.matrix("ssm_conv1d", &[TAPS as u32, channels], Format::F32, 1.0);
        if self.shape.family == "qwen3next" {
            self.matrix("ssm_ba", &[width, 2 * heads], format, 1.0);
        } else {
            self.matrix("ssm_alpha", &[width, heads], format, 1.0);
            self.matrix("ssm_beta", &[width, heads], format, 1.0);
        }
        self.vector("ssm_dt.bias", &[heads], 0.5);
        // The heads' decays range from a memory of dozens of tokens to one of a few.
        self.given("ssm_a", heads, |along| -0.02 - 0.5 * along * along);
        self.norms(&["ssm_norm"], delta_size);
        self.matrix("ssm_out", &[values, width], format, 1.0);
    }

    /// Lists a feed-forward network's matrices. `stack` is the number of experts, or empty for a dense network.
    fn feed_forward(&mut self, suffix: &str, hidden: u32, stack: &[u32]) {
        let Shape { family, width, format, .. } = *self.shape;
        // This is enough to reach gpt-oss's clamp at 7.
        let drive: f32 = if family == "gpt-oss" { 4.0 } else { 1.0 };
        for (part, dims, format, gain) in [
            ("gate", [width, hidden], format, drive),
            ("up", [width, hidden], format, drive),
            ("down", [hidden, width], self.richer, (drive * drive).recip()),
        ] {
            self.matrix(&format!("ffn_{part}{suffix}"), &[&dims[..], stack].concat(), format, gain);
        }
    }

    fn experts(&mut self) {
        let Shape { width, experts, expert_hidden, .. } = *self.shape;
        self.matrix("ffn_gate_inp", &[width, experts], Format::F32, 1.0);
        self.feed_forward("_exps", expert_hidden, &[experts]);
    }

    fn gemma4_feed_forward(&mut self) {
        let Shape { width, hidden, format, experts, expert_hidden, layer_input, .. } = *self.shape;
        self.feed_forward("", hidden, &[]);
        if experts > 0 {
            self.matrix("ffn_gate_inp", &[width, experts], Format::F32, 1.0);
            self.vector("ffn_gate_inp.scale", &[width], (width as f32).sqrt());
            self.matrix("ffn_gate_up_exps", &[width, 2 * expert_hidden, experts], format, 1.0);
            self.matrix("ffn_down_exps", &[expert_hidden, width, experts], self.richer, 1.0);
            self.given("ffn_down_exps.scale", experts, |along| 0.6 + 0.8 * along);
            self.norms(&["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], width);
        }
        if layer_input > 0 {
            self.matrix("inp_gate", &[width, layer_input], format, 1.0);
            self.matrix("proj", &[layer_input, width], format, 1.0);
            self.norms(&["post_norm"], width);
        }
        self.given("layer_output_scale.weight", 1, |_| 0.8);
    }
}

/// The kinds of tensor.
impl List<'_> {
    /// Lists a matrix that turns an input of size 1 into an output of size `gain`. In gpt-oss and BERT, each that
    /// multiplies has a bias.
    fn matrix(&mut self, name: &str, dims: &[u32], format: Format, gain: f32) {
        self.push(&format!("{name}.weight"), dims, format, Values::Random(gain * (dims[0] as f32).sqrt().recip()));
        if ["gpt-oss", "bert"].contains(&self.shape.family) && (!self.prefix.is_empty() || name.starts_with("cls")) {
            self.vector(&format!("{name}.bias"), &dims[1..], 0.3);
        }
    }

    fn norms(&mut self, names: &[&str], len: u32) {
        for name in names {
            self.vector(&format!("{name}.weight"), &[len], 1.0);
            if self.is_bert() {
                self.vector(&format!("{name}.bias"), &[len], 0.3);
            }
        }
    }

    fn vector(&mut self, name: &str, dims: &[u32], spread: f32) {
        self.push(name, dims, Format::F32, Values::Random(spread));
    }

    /// `value` is told how far along the vector it is, from 0 to under 1.
    fn given(&mut self, name: &str, len: u32, value: impl Fn(f32) -> f32) {
        let bytes = (0..len).flat_map(|index| value(index as f32 / len as f32).to_le_bytes());
        self.push(name, &[len], Format::F32, Values::Given(bytes.collect()));
    }

    fn push(&mut self, name: &str, dims: &[u32], format: Format, values: Values) {
        let (name, dims) = (format!("{}{name}", self.prefix), dims.iter().map(|&side| side.into()).collect());
        self.tensors.push(Tensor { name, dims, format, values });
    }
}
