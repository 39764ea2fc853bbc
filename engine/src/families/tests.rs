use std::panic::catch_unwind;

use onecopy_loader::gguf::{Gguf, Header, IntoValue, Metadata, Value, Writer};
use onecopy_loader::quant::Format;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{FAMILIES, build, head_beside, own_head};
use crate::fuzzing::{assert_within_tensors, check_plan};
use crate::program::{Op, Program};
use crate::synthetic::Shape;
use crate::synthetic::drafters::{Layout, gemma, qwen};
use crate::synthetic::{KINDS, POOLED_KINDS};
use crate::{Error, Result};

/// A header to damage. Every tensor is `f32`, so that any shape can be written.
#[derive(Clone)]
struct Editable {
    family: String,
    keys: Vec<(String, Value)>,
    tensors: Vec<(String, Vec<u64>)>,
}

impl Editable {
    fn new(kind: &str) -> Self {
        Self::of(&Shape::small(kind).build().unwrap())
    }

    fn of(file: &Gguf) -> Self {
        let family = file.header().metadata().require::<&str>("general.architecture").unwrap().into();
        let keys = file.header().metadata().entries().into_iter().map(|(key, value)| (key.into(), value.clone()));
        let tensors = file.header().tensors().iter().map(|tensor| (tensor.name.clone(), tensor.dims.clone()));
        Self { family, keys: keys.collect(), tensors: tensors.collect() }
    }

    fn with(self, key: &str, value: impl IntoValue) -> Self {
        let key = format!("{}.{key}", self.family);
        self.with_key(&key, value)
    }

    fn with_key(mut self, key: &str, value: impl IntoValue) -> Self {
        self.keys.push((key.into(), value.into_value()));
        self
    }

    fn renamed(mut self, from: &str, to: &str) -> Self {
        self.tensors.iter_mut().for_each(|(name, _)| *name = name.replace(from, to));
        self
    }

    /// With one size changed wherever it occurs, so that the keys and the shapes still agree.
    fn resized(mut self, from: u64, to: u32) -> Self {
        let sides = self.tensors.iter_mut().flat_map(|(_, dims)| dims);
        sides.filter(|side| **side == from).for_each(|side| *side = to.into());
        let keys = self.keys.iter_mut().filter(|(_, value)| value.as_integer() == Some(from.into()));
        keys.for_each(|(_, value)| *value = to.into_value());
        self
    }

    /// Changes one or two of its keys and tensors. `below` gives a random number under its argument.
    fn damaged(&self, below: &mut impl FnMut(usize) -> usize) -> Self {
        let (mut editable, values) = (self.clone(), odd_values());
        for _ in 0..=below(3) / 2 {
            let (key, tensor) = (below(editable.keys.len()), below(editable.tensors.len()));
            let (value, size) = (values[below(values.len())].clone(), SIZES[below(SIZES.len())]);
            let axis = below(editable.tensors[tensor].1.len());
            match below(10) {
                0 => drop(editable.keys.remove(key)),
                1 => drop(editable.tensors.remove(tensor)),
                2 => editable.tensors[tensor].1[axis] = size.into(),
                3 => {
                    editable.keys.push((format!("{}.{}", editable.family, OTHER_KEYS[below(OTHER_KEYS.len())]), value))
                }
                4 | 5 => editable = editable.clone().resized(editable.tensors[tensor].1[axis], size),
                6 => {
                    editable = editable.clone().resized(
                        editable.keys[key].1.as_integer().and_then(|size| u64::try_from(size).ok()).unwrap_or(1),
                        size,
                    )
                }
                _ => editable.keys[key].1 = value,
            }
        }
        editable
    }

    /// It is `None` if no file could have it.
    fn header(&self) -> Option<Header> {
        let (mut metadata, mut bytes) = (Metadata::default(), Vec::new());
        self.keys.iter().for_each(|(key, value)| metadata.insert(key, value.clone()));
        let tensors = self.tensors.iter().map(|(name, dims)| (name.clone(), dims.clone(), Format::F32));
        Writer::new(&mut bytes, &metadata, tensors).ok()?;
        Header::parse(&bytes).ok()
    }

    fn build(&self) -> Option<Result<Program>> {
        let header = self.header()?;
        Some(catch_unwind(|| build(&header)).unwrap_or_else(|_| panic!("{:?} {:?}", self.keys, self.tensors)))
    }

    fn refusal(&self) -> String {
        match self.build().unwrap() {
            Err(Error::Unsupported(what)) => what,
            other => panic!("{:?}", other.map(drop)),
        }
    }
}

const SIZES: &[u32] = &[0, 1, 2, 3, 7, 32, 33, 64, 544, 4096, 1 << 22, (1 << 22) + 1, 1 << 31, u32::MAX];

/// The keys that families read, and that no shape sets.
const OTHER_KEYS: &[&str] = &[
    "attention.head_dim",
    "attention.shared_kv_layers",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "nextn_predict_layers",
    "rope.local.freq_base",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
];

fn odd_values() -> Vec<Value> {
    let sizes = SIZES.iter().flat_map(|&size| [size.into_value(), vec![size; 4].into_value()]);
    let numbers = [-1.0, 0.0, 1e-30, 1e30, f32::INFINITY, f32::NAN].map(IntoValue::into_value);
    let arrays = [vec![true], vec![true; 4], vec![false; 4], vec![]].map(IntoValue::into_value);
    let others = [(-1).into_value(), "yarn".into_value(), true.into_value(), vec![2, 0, 1, 3].into_value()];
    sizes.chain(numbers).chain(arrays).chain(others).collect()
}

/// The tests that walk `KINDS` would pass over one that had none.
#[test]
fn every_family_has_a_small_model() {
    for (family, _) in FAMILIES {
        assert!(KINDS.iter().chain(POOLED_KINDS).any(|kind| Shape::small(kind).family == *family), "{family}");
    }
}

#[test]
fn a_tensor_of_another_shape_is_an_error() {
    for kind in KINDS.iter().chain(POOLED_KINDS) {
        let editable = Editable::new(kind);
        for (index, (name, dims)) in editable.tensors.iter().enumerate() {
            // Only the rows of these answer to nothing else in the model.
            let is_free = ["token_embd", "position_embd", "token_types", "dense_3"]
                .iter()
                .any(|own| *name == format!("{own}.weight"));
            let axes = (0..=dims.len()).filter(|&axis| !is_free || axis != 1);
            for axis in axes {
                let mut damaged = editable.clone();
                let dims = &mut damaged.tensors[index].1;
                dims.resize(dims.len().max(axis + 1), 1);
                dims[axis] += 32;
                assert!(damaged.build().unwrap().is_err(), "{kind}: side {axis} of {name}");
            }
        }
    }
}

#[test]
fn a_damaged_header_is_refused_or_describes_a_model_within_its_tensors() {
    let (mut random, mut outcomes) = (ChaCha8Rng::seed_from_u64(1), [0; 2]);
    for whole in KINDS.iter().chain(POOLED_KINDS).map(|kind| Editable::new(kind)) {
        for round in 0..1500 {
            let Some(built) = whole.damaged(&mut |limit| random.random_range(0..limit)).build() else { continue };
            outcomes[usize::from(built.is_ok())] += 1;
            built.iter().for_each(|program| assert_within_tensors(program, round));
        }
    }
    assert!(outcomes.iter().all(|&count| count > 1000), "{outcomes:?}");
}

#[test]
fn so_does_a_damaged_drafter() {
    let (mut random, mut outcomes) = (ChaCha8Rng::seed_from_u64(1), [0; 2]);
    let (target, assistant) = gemma("gemma4");
    for (model, drafter) in
        [qwen("qwen35", Layout::Beside), qwen("qwen35moe", Layout::Ollama), (target, Some(assistant))]
    {
        let (model, drafter) =
            (Gguf::from_bytes(model).unwrap(), drafter.map(|bytes| Gguf::from_bytes(bytes).unwrap()));
        let (whole, mut program) = (Editable::of(drafter.as_ref().unwrap_or(&model)), build(model.header()).unwrap());
        for round in 0..1000 {
            let Some(header) = whole.damaged(&mut |limit| random.random_range(0..limit)).header() else { continue };
            let head = match drafter {
                Some(_) => head_beside(model.header(), &program, &header),
                None => own_head(&header, &program),
            };
            program.head = head.unwrap_or_default();
            outcomes[usize::from(program.head.is_some())] += 1;
            assert_within_tensors(&program, round);
            // A machine may well be too small.
            let _ = check_plan(&program, &mut random);
        }
    }
    assert!(outcomes.iter().all(|&count| count > 300), "{outcomes:?}");
}

#[test]
fn keys_whose_product_is_not_finite_are_refused() {
    let editable = Editable::new("gpt-oss").with("rope.scaling.attn_factor", f32::MAX);
    assert!(matches!(editable.build(), Some(Err(Error::InvalidModel(why))) if why.contains("magnitude")));
}

#[test]
fn a_variant_that_would_run_wrongly_is_refused_by_name() {
    let [llama, mixture, hybrid] = ["llama", "qwen3moe", "qwen35"].map(|kind| move || Editable::new(kind));
    for (editable, words) in [
        (llama().with("attention.causal", false), "not causal (llama.attention.causal is false)"),
        (llama().with("attn_logit_softcapping", 50_f32), "cap on attention scores"),
        (llama().with("pooling_type", 5_u32), "pooling of type 5"),
        (Editable::new("bert").with("attention.causal", true), "is causal (bert.attention.causal is true)"),
        (Editable::new("bert-reranker").renamed("cls.weight", "v.weight"), "without its pooler"),
        (llama().with("attention.head_count", vec![3_u32, 1]), "llama.attention.head_count that differs"),
        (llama().with("hidden_activation", "relu"), "llama.hidden_activation is \"relu\""),
        (llama().with("use_parallel_residual", true), "side by side"),
        (mixture().with("swiglu_clamp_exp", vec![7_f32; 2]), "swiglu_clamp_exp is 7"),
        (llama().with_key("prism.hadamard.version", 1_u32), "Hadamard"),
        (llama().with_key("general.type", "adapter"), "LoRA adapter"),
        (llama().with("attention.value_length", 32_u32), "two sizes"),
        (llama().with("rope.scale", 4_f32), "llama.rope.scale is 4"),
        (llama().with("rope.scaling.type", "dynamic"), "\"dynamic\""),
        (llama().renamed("ffn_gate.", "ffn_gate.0."), "a tensor for each expert"),
        (mixture().with("norm_top_k_prob", false), "do not add up to 1"),
        (mixture().with("expert_gating_func", 2_u32), "not a softmax"),
        (Editable::new("deepseek2").with("expert_gating_func", 4_u32), "a router of kind 4"),
        (Editable::new("deepseek2").with("attention.temperature_scale", 0.1_f32), "grow with their position"),
        (Editable::new("mistral3").with("rope.scaling.mscale", 0.7_f32), "multiplier of its own"),
        (hybrid().with("ssm.conv_kernel", 3_u32), "taps"),
        (hybrid().renamed("ssm_", "kda_"), "neither attention nor DeltaNet in layer 0"),
    ] {
        assert!(editable.refusal().contains(words), "{} lacks {words}", editable.refusal());
    }
    let neutral = mixture().with("pooling_type", 0_u32).with("expert_weights_norm", true);
    neutral.with("hidden_activation", "silu").build().unwrap().unwrap();
}

#[test]
fn keys_that_say_the_same_give_the_same_program() {
    // The tensors' places in the file depend on the length of its header.
    let outline = |editable: Editable| {
        let program = editable.build().unwrap().unwrap();
        let attention = program.stages.iter().filter_map(|stage| stage.attention());
        Vec::from_iter(attention.map(|(own, _)| (own.heads, own.kv_heads, own.window)))
    };
    for (kind, key, value) in [
        ("llama", "attention.sliding_window", 16_u32.into_value()),
        ("qwen3moe", "attention.sliding_window", 16_u32.into_value()),
        ("qwen35moe", "attention.head_count", vec![3_u32; 2].into_value()),
        ("gpt-oss", "expert_used_count", vec![3_i32; 2].into_value()),
        ("gemma3", "attention.sliding_window", vec![13_u32; 2].into_value()),
        ("gemma4", "attention.sliding_window_pattern", vec![1_u32, 0].into_value()),
    ] {
        let mut editable = Editable::new(kind);
        editable.keys.push((format!("{}.{key}", editable.family), value));
        assert_eq!(outline(editable), outline(Editable::new(kind)), "{kind} {key}");
    }
}

#[test]
fn a_router_that_the_file_does_not_name_is_a_sigmoid_if_it_has_a_bias() {
    let is_sigmoid = ["deepseek2", "deepseek2-lite"].map(|kind| {
        let program = Editable::new(kind).with("expert_gating_func", 0_u32).build().unwrap().unwrap();
        let mut ops = program.stages.iter().flat_map(|stage| &stage.ops);
        ops.any(|op| matches!(op, Op::Experts { experts, .. } if experts.router.is_sigmoid))
    });
    assert_eq!(is_sigmoid, [true, false]);
}

#[test]
fn yarn_is_rounded_unless_the_file_or_the_family_says_not() {
    let rounds = |editable: Editable| {
        let program = editable.build().unwrap().unwrap();
        let (attention, _) = program.stages.iter().find_map(|stage| stage.attention()).unwrap();
        attention.rope.yarn.as_ref().unwrap().rounds
    };
    let yarn = || Editable::new("llama").with("rope.scaling.type", "yarn").with("rope.scaling.factor", 4_f32);
    let files = [yarn(), yarn().with("rope.scaling.yarn_truncate", false), Editable::new("gpt-oss")];
    assert_eq!(files.map(rounds), [true, false, false]);
}
