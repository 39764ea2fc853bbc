//! Small models in `f32` with their drafters, as llama.cpp's converter and Ollama write them. `record_drafters.py`
//! records their logits in `drafters.json`, and must run again after any change to their weights.

use onecopy_loader::gguf::{Gguf, IntoValue, Metadata};
use onecopy_loader::quant::Format;

use super::Shape;
use super::editable::{self, Tensor, Tensors};
use crate::testing;

/// Where Qwen3.5's draft block is stored. Each layout has the same weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// As the block after the trunk's last, in the model's file.
    Inside,
    /// As that block, in a file with no trunk.
    Beside,
    /// As `mtp.*` in the model's file, with norm weights less 1 and a tensor for each expert.
    Ollama,
}

/// The tensors that Qwen's block has beyond a layer's, by llama.cpp's name and by Ollama's.
const NEXTN: [(&str, &str); 4] = [
    ("eh_proj", "fc"),
    ("enorm", "pre_fc_norm_embedding"),
    ("hnorm", "pre_fc_norm_hidden"),
    ("shared_head_norm", "norm"),
];

/// A `qwen35` or `qwen35moe` model, and its drafter's file if the layout has one.
pub fn qwen(kind: &str, layout: Layout) -> (Vec<u8>, Option<Vec<u8>>) {
    let mut shape = in_f32(kind);
    // With more than ten experts, the order of their names is not that of their numbers.
    shape.experts = if shape.experts > 0 { 12 } else { 0 };
    let mut model = File::of(&shape);
    model.set("rope.dimension_sections", vec![4_i32, 4, 4, 0]);
    if shape.experts > 0 {
        model.set("expert_shared_feed_forward_length", shape.hidden);
    }
    let (block, prefix) = (qwen_block(&shape), format!("blk.{}.", shape.layers));
    if layout == Layout::Ollama {
        let kv_heads = (0..shape.layers).map(|layer| if shape.is_global(layer) { shape.kv_heads } else { 0 });
        model.set("attention.head_count_kv", kv_heads.collect::<Vec<_>>());
        model.tensors.extend(block.into_iter().flat_map(|(name, tensor)| as_ollama(&name[prefix.len()..], tensor)));
        return (model.bytes(), None);
    }
    let mut recurrent: Vec<_> = (0..shape.layers).map(|layer| !shape.is_global(layer)).collect();
    model.set("attention.recurrent_layers", recurrent.clone());
    let trunk = (layout == Layout::Beside).then(|| model.bytes());
    recurrent.push(false);
    model.set("block_count", shape.layers + 1);
    model.set("nextn_predict_layers", 1_u32);
    model.set("attention.recurrent_layers", recurrent);
    model.tensors.retain(|name, _| layout == Layout::Inside || !name.starts_with("blk."));
    model.tensors.extend(block);
    match trunk {
        Some(trunk) => (trunk, Some(model.bytes())),
        None => (model.bytes(), None),
    }
}

/// The block's tensors, by llama.cpp's names.
fn qwen_block(trunk: &Shape) -> Tensors {
    let (prefix, width) = (format!("blk.{}.", trunk.layers), u64::from(trunk.width));
    let mut block = File::of(&Shape { layers: trunk.layers + 1, period: 1, ..*trunk }).tensors;
    block.retain(|name, _| name.starts_with(&prefix));
    for (seed, (name, _)) in (0..).zip(NEXTN) {
        let dims = if name == "eh_proj" { vec![2 * width, width] } else { vec![width] };
        block.insert(format!("{prefix}nextn.{name}.weight"), random(seed, dims));
    }
    // Rounded weights come back exactly when 1 is subtracted and added again.
    for (_, norm) in block.iter_mut().filter(|(name, _)| name.ends_with("norm.weight")) {
        norm.values.iter_mut().for_each(|weight| *weight = (*weight * 256.0).round() / 256.0);
    }
    block
}

/// What Ollama stores for the tensor that has this `name` within the block.
fn as_ollama(name: &str, mut tensor: Tensor) -> Vec<(String, Tensor)> {
    if name.ends_with("norm.weight") {
        tensor.values.iter_mut().for_each(|weight| *weight -= 1.0);
    }
    if let Some(part) = name.strip_prefix("ffn_").and_then(|rest| rest.strip_suffix("_exps.weight")) {
        let dims = &tensor.dims[..2];
        let one = |(expert, values): (usize, &[f32])| {
            let name = format!("mtp.layers.0.mlp.experts.{expert}.{part}_proj.weight");
            (name, Tensor { dims: dims.to_vec(), values: values.to_vec() })
        };
        return tensor.values.chunks((dims[0] * dims[1]) as usize).enumerate().map(one).collect();
    }
    match NEXTN.iter().find(|(own, _)| name == format!("nextn.{own}.weight")) {
        Some((_, theirs)) => vec![(format!("mtp.{theirs}.weight"), tensor)],
        None => vec![(format!("mtp.layers.0.{name}"), tensor)],
    }
}

/// A `gemma4` or `gemma4-e` model, and its assistant.
pub fn gemma(kind: &str) -> (Vec<u8>, Vec<u8>) {
    // The target has two caches of each kind, so that reading the wrong one shows.
    let small = in_f32(kind);
    let shape = Shape { layers: 4 + small.shared_layers, ..small };
    let mut target = File::of(&shape);
    target.set("rope.freq_base_swa", 2000_f32);

    let narrow =
        Shape { layers: 3, period: 3, shared_layers: 3, width: 96, hidden: 224, heads: 4, layer_input: 0, ..shape };
    let mut assistant = File::of(&narrow);
    let gemma4 = std::mem::take(&mut assistant.metadata);
    for (key, value) in gemma4.entries().into_iter().filter(|(key, _)| !key.ends_with("softcapping")) {
        assistant.metadata.insert(key.replace("gemma4.", "gemma4-assistant."), value.clone());
    }
    assistant.metadata.set("general.architecture", "gemma4-assistant");
    assistant.set("rope.freq_base_swa", 2000_f32);
    assistant.set("embedding_length_out", shape.width);
    assistant.set("nextn_predict_layers", narrow.layers);
    // A tensor's seed is its name, so the assistant's vectors would otherwise repeat the target's.
    for (_, tensor) in assistant.tensors.iter_mut().filter(|(name, _)| *name != "rope_freqs.weight") {
        tensor.values.reverse();
    }
    let (wide, width) = (u64::from(shape.width), u64::from(narrow.width));
    assistant.tensors.insert("nextn.pre_projection.weight".into(), random(0, vec![2 * wide, width]));
    assistant.tensors.insert("nextn.post_projection.weight".into(), random(1, vec![width, wide]));
    if shape.layer_input == 0 {
        return (target.bytes(), assistant.bytes());
    }
    assistant.set("attention.head_count_kv", shape.kv_heads);
    (target.bytes(), with_centroids(assistant, width, shape.vocabulary))
}

/// The assistant's file, with the two tensors that can narrow its vocabulary.
fn with_centroids(mut assistant: File, width: u64, vocabulary: u32) -> Vec<u8> {
    const ORDERING: &str = "masked_embd_ordering";
    const I32: u8 = 26;
    let values = (0..vocabulary).rev().map(f32::from_bits).collect();
    assistant.tensors.insert(ORDERING.into(), Tensor { dims: vec![vocabulary.into()], values });
    assistant.tensors.insert("masked_embd_centroids.weight".into(), random(2, vec![width, 9]));
    // The writer has no integer format. A vector's type follows its name, its rank and its length.
    let mut bytes = assistant.bytes();
    let name = bytes.windows(ORDERING.len()).position(|window| window == ORDERING.as_bytes()).unwrap();
    bytes[name + ORDERING.len() + size_of::<u32>() + size_of::<u64>()] = I32;
    bytes
}

fn in_f32(kind: &str) -> Shape {
    Shape { format: Format::F32, richer_format: Format::F32, ..Shape::small(kind) }
}

/// A matrix or a norm's weights, which keeps an input of size 1 near that size.
fn random(seed: u64, dims: Vec<u64>) -> Tensor {
    Tensor::random(seed, &dims, if dims.len() > 1 { (dims[0] as f32).sqrt().recip() } else { 1.0 })
}

/// A file's contents, open to change.
struct File {
    metadata: Metadata,
    tensors: Tensors,
}

impl File {
    fn of(shape: &Shape) -> Self {
        Self::read(&testing::with_text(shape))
    }

    fn read(file: &Gguf) -> Self {
        Self { metadata: file.header().metadata().clone(), tensors: editable::read(file) }
    }

    /// Sets one of the architecture's keys.
    fn set(&mut self, key: &str, value: impl IntoValue) {
        let key = format!("{}.{key}", self.metadata.require::<&str>("general.architecture").unwrap());
        self.metadata.set(key, value);
    }

    fn bytes(&self) -> Vec<u8> {
        editable::write(&self.metadata, &self.tensors)
    }
}

mod tests {
    use super::*;
    use crate::families;

    /// Opens a file, after saving it for the recorder if `ONECOPY_TEST_SAVE_DRAFTERS` names a folder.
    fn open(name: &str, bytes: Vec<u8>) -> Gguf {
        if let Some(folder) = std::env::var_os("ONECOPY_TEST_SAVE_DRAFTERS") {
            std::fs::write(std::path::Path::new(&folder).join(format!("{name}.gguf")), &bytes).unwrap();
        }
        Gguf::from_bytes(bytes).unwrap()
    }

    #[test]
    fn each_layout_of_qwen_is_a_model_with_the_same_weights() {
        for kind in ["qwen35", "qwen35moe"] {
            let (trunk, drafter) = qwen(kind, Layout::Beside);
            let models = [
                open(kind, qwen(kind, Layout::Inside).0),
                open(&format!("{kind}-trunk"), trunk),
                open(&format!("{kind}-ollama"), qwen(kind, Layout::Ollama).0),
            ];
            let [inside, mut beside, ollama] = models.map(|model| {
                families::build(model.header()).unwrap();
                File::read(&model).tensors
            });
            beside.extend(File::read(&open(&format!("mtp-{kind}"), drafter.unwrap())).tensors);
            assert!(inside == beside, "{kind}");
            let restored: Vec<_> = ollama["mtp.norm.weight"].values.iter().map(|weight| weight + 1.0).collect();
            assert_eq!(restored, inside["blk.2.nextn.shared_head_norm.weight"].values);
        }
    }

    #[test]
    fn only_the_e_kind_of_gemma_has_an_assistant_with_centroids() {
        for (kind, expected) in [("gemma4", None), ("gemma4-e", Some("I32"))] {
            let (target, assistant) = gemma(kind);
            families::build(open(kind, target).header()).unwrap();
            let assistant = Gguf::from_bytes(assistant).unwrap();
            let ordering = assistant.header().tensor("masked_embd_ordering");
            assert_eq!(ordering.map(|tensor| tensor.kind.to_string()).as_deref(), expected);
            // llama.cpp 0.7.0 cannot load the centroids, so the recorder gets a file without them.
            let mut plain = File::read(&assistant);
            plain.tensors.retain(|name, _| !name.starts_with("masked_embd_"));
            open(&format!("mtp-{kind}"), plain.bytes());
        }
    }
}
