//! Small models with their vision towers, as llama.cpp's converter writes them. `record_towers.py` records in
//! `towers.json` what `transformers` makes of them, and must run again after any change to their weights.
//!
//! As in published towers, heads and networks are no multiple of 32.

use onecopy_loader::gguf::{IntoValue, Metadata, Writer};
use onecopy_loader::quant::Format;
use rand::seq::IndexedMutRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use super::Shape;
use super::editable::{self, Tensor, Tensors};
use crate::fuzzing::assert_within_tensors;
use crate::gpu::lower::layout::bounds::any;
use crate::{Gguf, Header, Image, families, testing};

pub const KINDS: [&str; 7] = ["gemma3", "gemma4", "gemma4-e", "gemma4-unified", "qwen3vl", "qwen35", "smolvlm"];
/// Gemma 4's processor takes only a few such limits.
pub const IMAGE_TOKENS: usize = 140;

const WIDTH: u64 = 96;
const HEAD: u64 = 24;
const HIDDEN: u64 = 112;

/// An image with edges and gradients, which the recorder draws too.
pub fn image([width, height]: [usize; 2]) -> Image {
    let pixel = |(x, y): (usize, usize)| [x * 5 + y, x / 9 * 70 + y / 7 * 40, x * y / 8, 255].map(|value| value as u8);
    let pixels = (0..width * height).map(|index| (index % width, index / width)).flat_map(pixel);
    Image::from_rgba(width, height, pixels.collect()).unwrap()
}

/// Gemma has a global layer that is not its last, so that it shows what an image's tokens see there.
fn shape(kind: &str) -> Shape {
    let small = match kind {
        // `transformers` wants these two to have heads that divide their width.
        "gemma3" => Shape { layers: 4, heads: 2, ..Shape::small(kind) },
        "smolvlm" => Shape { heads: 2, ..Shape::small("llama") },
        "gemma4" | "gemma4-unified" => Shape { layers: 4, ..Shape::small("gemma4") },
        "qwen3vl" => Shape { layers: 3, ..Shape::small(kind) },
        _ => Shape::small(kind),
    };
    Shape { format: Format::F16, richer_format: Format::F16, ..small }
}

/// The language model's file. The last of its words have become the tokens that stand around images.
pub fn model(kind: &str) -> Vec<u8> {
    let markers = match shape(kind).family {
        "gemma3" => "<start_of_image> <end_of_image> <image_soft_token>",
        "gemma4" => "<|image> <image|> <|image|>",
        "llama" => {
            "<fake_token_around_image> <global-img> <row_1_col_1> <row_1_col_2> <row_2_col_1> <row_2_col_2> <image>"
        }
        _ => "<|vision_start|> <|vision_end|> <|image_pad|>",
    };
    let keys = |keys: &mut Metadata| {
        let mut tokens =
            Vec::from_iter(keys.require::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().into_iter().map(String::from));
        let mut types = Vec::from_iter(
            keys.require::<Vec<u32>>("tokenizer.ggml.token_type").unwrap().into_iter().map(u32::cast_signed),
        );
        for (index, marker) in (0..tokens.len()).rev().zip(markers.rsplit(' ')) {
            (tokens[index], types[index]) = (marker.into(), 3);
        }
        keys.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", types);
        keys.set("tokenizer.ggml.add_space_prefix", false).set("tokenizer.ggml.add_bos_token", true);
        // llama.cpp's converter gives Qwen's tower the model's epsilon.
        keys.set(format!("{}.attention.layer_norm_rms_epsilon", shape(kind).family), 1e-6_f32);
        keys.set("gemma4.rope.freq_base_swa", 2000_f32).set("qwen35.rope.dimension_sections", vec![4_i32, 4, 4, 0]);
    };
    testing::bytes(&shape(kind), keys, |_, _| ())
}

/// A projector's contents, open to change.
#[derive(Default)]
pub struct Projector {
    pub keys: Metadata,
    pub tensors: Tensors,
}

impl Projector {
    pub fn of(kind: &str) -> Self {
        let (mut own, output) = (Self::default(), u64::from(shape(kind).width));
        own.keys.set("general.architecture", "clip").set("clip.has_vision_encoder", true);
        own.set("embedding_length", WIDTH as u32).set("feed_forward_length", HIDDEN as u32);
        own.set("block_count", 2_u32).set("attention.head_count", (WIDTH / HEAD) as u32);
        own.set("projection_dim", output as u32).set("attention.layer_norm_epsilon", 1e-6_f32);
        own.set("image_mean", vec![0.5_f32, 0.4, 0.6]).set("image_std", vec![0.5_f32, 0.3, 0.4]);
        match kind {
            "gemma3" => {
                own.siglip("gemma3", 96);
                own.set("image_mean", vec![0.5_f32; 3]).set("image_std", vec![0.5_f32; 3]);
                own.random("mm.soft_emb_norm.weight", &[WIDTH], 1.0);
                own.random("mm.input_projection.weight", &[output, WIDTH], 0.1);
            }
            "smolvlm" => {
                own.siglip("idefics3", 48);
                own.set("preproc_image_size", 96_u32).set("projector.scale_factor", 2_u32);
                own.matrix("mm.model.fc", &[4 * WIDTH, output]);
            }
            "qwen3vl" | "qwen35" => own.qwen(output, kind == "qwen3vl"),
            _ => own.gemma4(output, kind),
        }
        own
    }

    /// One file that has the `kind`'s model and this tower, as Ollama was `recorded` to write it.
    pub fn into_ollamas(mut self, kind: &str, recorded: &Value) -> Vec<u8> {
        if kind.starts_with("qwen") {
            let (second, first) = (self.take("v.patch_embd.weight.1").values, self.take("v.patch_embd.weight").values);
            let frames = first.chunks(16).zip(second.chunks(16)).flat_map(|(first, second)| [first, second].concat());
            self.put("v.patch_embd.weight", &[4, 4, 2, 3 * WIDTH], frames.collect());
            for (layer, end) in [(0, "weight"), (0, "bias"), (1, "weight"), (1, "bias")] {
                let Tensor { dims, values } = self.take(&format!("v.blk.{layer}.attn_qkv.{end}"));
                for (part, values) in ["q", "k", "v"].iter().zip(values.chunks(values.len() / 3)) {
                    self.put(&format!("v.blk.{layer}.attn_{part}.{end}"), &[WIDTH; 2][..dims.len()], values.into());
                }
            }
        }
        self.rename(|name| recorded["renamed"][name].as_str().unwrap_or(name).into());
        for (name, len) in recorded["added"].as_object().unwrap() {
            self.random(name, &[len.as_u64().unwrap()], 1.0);
        }
        let file = Gguf::from_bytes(model(kind)).unwrap();
        self.tensors.extend(editable::read(&file));
        self.keys = file.header().metadata().clone();
        for (key, value) in recorded["keys"].as_object().unwrap() {
            let (key, all) = (format!("{}.{key}", shape(kind).family), value.as_array().into_iter().flatten());
            let (count, float) =
                (|value: &Value| value.as_u64().unwrap() as u32, |value: &Value| value.as_f64().unwrap() as f32);
            match value {
                Value::Number(_) if value.is_f64() => self.keys.set(key, float(value)),
                Value::Number(_) => self.keys.set(key, count(value)),
                _ if value[0].is_f64() => self.keys.set(key, Vec::from_iter(all.map(float))),
                _ => self.keys.set(key, Vec::from_iter(all.map(|value| count(value).cast_signed()))),
            };
        }
        self.bytes()
    }

    pub fn take(&mut self, name: &str) -> Tensor {
        self.tensors.remove(name).unwrap()
    }

    pub fn put(&mut self, name: &str, dims: &[u64], values: Vec<f32>) {
        self.tensors.insert(name.into(), Tensor { dims: dims.to_vec(), values });
    }

    pub fn rename(&mut self, new: impl Fn(&str) -> String) {
        self.tensors = std::mem::take(&mut self.tensors).into_iter().map(|(name, own)| (new(&name), own)).collect();
    }

    pub fn bytes(&self) -> Vec<u8> {
        editable::write(&self.keys, &self.tensors)
    }

    fn siglip(&mut self, name: &str, pixels: u32) {
        self.keys.set("clip.projector_type", name).set("clip.use_gelu", true);
        self.set("image_size", pixels).set("patch_size", 6_u32);
        self.transformer(6, u64::from(pixels / 6).pow(2), &[("attn_q", WIDTH), ("attn_k", WIDTH), ("attn_v", WIDTH)]);
    }

    fn qwen(&mut self, output: u64, has_levels: bool) {
        self.keys.set("clip.projector_type", "qwen3vl_merger").set("clip.use_gelu", true);
        self.set("image_size", 28_u32).set("patch_size", 4_u32).set("spatial_merge_size", 2_u32);
        self.set("is_deepstack_layers", vec![has_levels; 2]);
        self.transformer(4, 49, &[("attn_qkv", 3 * WIDTH)]);
        self.random("v.patch_embd.weight.1", &[4, 4, 3, WIDTH], 0.1);
        self.linear("mm.0", &[4 * WIDTH; 2]).linear("mm.2", &[4 * WIDTH, output]);
        for start in [0, 1].map(|layer| format!("v.deepstack.{layer}")).iter().filter(|_| has_levels) {
            self.linear(&format!("{start}.norm"), &[4 * WIDTH]).linear(&format!("{start}.fc1"), &[4 * WIDTH; 2]);
            self.linear(&format!("{start}.fc2"), &[4 * WIDTH, output]);
        }
    }

    fn transformer(&mut self, patch: u64, positions: u64, projections: &[(&str, u64)]) {
        self.linear("v.patch_embd", &[patch, patch, 3, WIDTH]).linear("v.post_ln", &[WIDTH]);
        self.random("v.position_embd.weight", &[WIDTH, positions], 1.0);
        for layer in 0..2 {
            let name = |own: &str| format!("v.blk.{layer}.{own}");
            projections.iter().for_each(|&(own, rows)| _ = self.linear(&name(own), &[WIDTH, rows]));
            self.linear(&name("attn_out"), &[WIDTH; 2]).linear(&name("ln1"), &[WIDTH]).linear(&name("ln2"), &[WIDTH]);
            self.linear(&name("ffn_up"), &[WIDTH, HIDDEN]).linear(&name("ffn_down"), &[HIDDEN, WIDTH]);
        }
    }

    fn gemma4(&mut self, output: u64, kind: &str) {
        self.set("image_size", 224_u32).set("image_mean", vec![0_f32; 3]).set("image_std", vec![1_f32; 3]);
        self.random("v.position_embd.weight", &[WIDTH, 3 * IMAGE_TOKENS as u64, 2], 0.5);
        self.matrix("mm.input_projection", &[WIDTH, output]).keys.set("clip.use_gelu", true);
        if kind == "gemma4-unified" {
            self.keys.set("clip.vision.projector_type", "gemma4uv");
            self.set("block_count", 0_u32).set("feed_forward_length", 0_u32).set("attention.head_count", 0_u32);
            self.set("patch_size", 8_u32).linear("v.patch_norm.1", &[1728]).linear("v.patch_embd", &[1728, WIDTH]);
            self.linear("v.patch_norm.2", &[WIDTH]).linear("v.patch_norm.3", &[WIDTH]);
            return;
        }
        self.keys.set("clip.vision.projector_type", "gemma4v");
        self.set("patch_size", 4_u32).matrix("v.patch_embd", &[4, 4, 3, WIDTH]);
        for layer in 0..2 {
            let name = |own: &str| format!("v.blk.{layer}.{own}");
            for own in ["ln1", "attn_post_norm", "ln2", "ffn_post_norm"] {
                self.matrix(&name(own), &[WIDTH]);
            }
            // Gemma 4 does not scale its scores.
            self.random(&name("attn_q_norm.weight"), &[HEAD], 0.3).matrix(&name("attn_k_norm"), &[HEAD]);
            let square = ["attn_q", "attn_k", "attn_v", "attn_out"].map(|own| (own, [WIDTH; 2]));
            let network = [("ffn_gate", [WIDTH, HIDDEN]), ("ffn_up", [WIDTH, HIDDEN]), ("ffn_down", [HIDDEN, WIDTH])];
            for (own, dims) in square.into_iter().chain(network) {
                self.matrix(&name(own), &dims);
                let limits = [("input_min", -0.6), ("input_max", 1.2), ("output_min", -0.9), ("output_max", 0.5)];
                for (side, limit) in limits.into_iter().filter(|_| kind == "gemma4-e") {
                    self.put(&name(&format!("{own}.{side}")), &[1], vec![limit]);
                }
            }
        }
        if kind == "gemma4" {
            self.random("v.std_bias", &[WIDTH], 5.0).random("v.std_scale", &[WIDTH], 1.0);
        }
    }

    pub fn set(&mut self, key: &str, value: impl IntoValue) -> &mut Self {
        self.keys.set(format!("clip.vision.{key}"), value);
        self
    }

    /// As [`Self::matrix`], with a bias.
    fn linear(&mut self, name: &str, dims: &[u64]) -> &mut Self {
        self.matrix(name, dims).random(&format!("{name}.bias"), &dims[dims.len() - 1..], 0.3)
    }

    /// A matrix or a norm's weights, which keeps an input of size 1 near that size.
    fn matrix(&mut self, name: &str, dims: &[u64]) -> &mut Self {
        let inputs: u64 = dims[..dims.len() - 1].iter().product();
        self.random(&format!("{name}.weight"), dims, (inputs as f32).sqrt().recip())
    }

    fn random(&mut self, name: &str, dims: &[u64], spread: f32) -> &mut Self {
        self.tensors.insert(name.into(), Tensor::random(self.tensors.len() as u64, dims, spread));
        self
    }
}

/// The files are saved for the recorder if `ONECOPY_TEST_SAVE_TOWERS` names a folder.
#[test]
fn every_kind_is_a_tower_of_its_model() {
    for kind in KINDS {
        let files = [(kind.into(), model(kind)), (format!("mmproj-{kind}"), Projector::of(kind).bytes())];
        let [model, projector] = files.map(|(name, bytes)| {
            if let Some(folder) = std::env::var_os("ONECOPY_TEST_SAVE_TOWERS") {
                std::fs::write(std::path::Path::new(&folder).join(format!("{name}.gguf")), &bytes).unwrap();
            }
            Header::parse(&bytes).unwrap()
        });
        let program = families::build(&model).unwrap();
        let tower = families::towers::build(&projector, &model, &program, Some(IMAGE_TOKENS)).unwrap();
        assert_eq!(tower.design.levels.len(), if kind == "qwen3vl" { 3 } else { 1 });
    }
}

#[test]
fn no_projector_makes_a_panic_or_takes_a_kernel_out_of_range() {
    const NUMBERS: &[u32] = &[0, 1, 2, 3, 4, 6, 8, 12, 24, 31, 32, 48, 64, 96, 192, 1000, 1 << 16, 1 << 31, u32::MAX];
    let (random, mut built) = (&mut ChaCha8Rng::seed_from_u64(1), 0);
    for kind in KINDS {
        let (model, whole) = (Header::parse(&model(kind)).unwrap(), Projector::of(kind));
        let program = families::build(&model).unwrap();
        let counts =
            Vec::from_iter(whole.keys.entries().into_iter().filter(|(key, _)| whole.keys.get::<u32>(key).is_ok()));
        for seed in 0..300 {
            let (mut keys, mut bytes) = (whole.keys.clone(), Vec::new());
            let mut listed =
                Vec::from_iter(whole.tensors.iter().map(|(name, own)| (name, own.dims.clone(), Format::F32)));
            let at = random.random_range(0..listed.len());
            let (dims, number) = (&mut listed[at].1, any(random, NUMBERS));
            match random.random_range(0..6) {
                0 => drop(listed.remove(at)),
                1 => dims.reverse(),
                2 => *dims.choose_mut(random).unwrap() = number.clamp(1, 1 << 16).into(),
                _ => _ = keys.set(counts[at % counts.len()].0, number),
            }
            Writer::new(&mut bytes, &keys, listed).unwrap();
            let tokens = any(random, &[None, Some(1), Some(IMAGE_TOKENS), Some(IMAGE_TOKENS), Some(4096)]);
            if let Ok(tower) = families::towers::build(&Header::parse(&bytes).unwrap(), &model, &program, tokens) {
                assert_within_tensors(&tower.program, seed);
                built += 1;
            }
        }
    }
    assert!((300..1500).contains(&built), "{built}");
}
