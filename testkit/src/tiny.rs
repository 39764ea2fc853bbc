//! Models of two layers, with seeded random weights and a vocabulary of bytes.

use std::io::Write;
use std::sync::LazyLock;

use onecopy::Format;
use onecopy::diagnostics::Shape;
use onecopy_loader::gguf::{IntoValue, Metadata, Writer};

pub const VOCABULARY: usize = 260;

/// The file of [`TinyModel::small`].
pub static TINY: LazyLock<Vec<u8>> = LazyLock::new(|| TinyModel::small().bytes());

/// A model's file before it is written.
pub struct TinyModel {
    pub metadata: Metadata,
    /// Each is a name, its dimensions, its format and its bytes.
    pub tensors: Vec<(String, Vec<u64>, Format, Vec<u8>)>,
}

impl TinyModel {
    /// Two layers of seeded random weights.
    pub fn new(family: &'static str, format: Format, richer_format: Format) -> Self {
        let mut shape = Shape::LLAMA_1B;
        (shape.family, shape.format, shape.richer_format, shape.tied) =
            (family, format, richer_format, family == "llama");
        if family.ends_with("moe") {
            (shape.experts, shape.used_experts, shape.expert_hidden) = (4, 2, 256);
        }
        (shape.layers, shape.width, shape.hidden, shape.heads, shape.kv_heads) = (2, 256, 512, 4, 2);
        Self::of(&shape)
    }

    /// Seeded random weights, with a SentencePiece vocabulary of bytes in place of the shape's.
    pub fn of(shape: &Shape) -> Self {
        let mut shape = shape.clone();
        shape.vocabulary = VOCABULARY as u32;
        let model = shape.build().unwrap();
        let tensor = |tensor: &onecopy_loader::gguf::Tensor| {
            let mut bytes = vec![0; tensor.bytes as usize];
            model.read(tensor, 0, &mut bytes).unwrap();
            (tensor.name.clone(), tensor.dims.clone(), tensor.kind.format().unwrap(), bytes)
        };
        let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
        let tokens: Vec<_> =
            ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(bytes).chain(["▁".into()]).collect();
        let mut metadata = model.header().metadata().clone();
        metadata
            .set("tokenizer.ggml.model", "llama")
            .set("tokenizer.ggml.tokens", tokens)
            .set("tokenizer.ggml.scores", vec![0_f32; VOCABULARY])
            .set("tokenizer.ggml.token_type", [&[2, 3, 3][..], &[6; 256], &[1]].concat())
            .set("tokenizer.ggml.bos_token_id", 1_u32)
            .set("tokenizer.ggml.eos_token_id", 2_u32)
            .set("tokenizer.ggml.add_bos_token", true)
            .set("tokenizer.chat_template", "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>");
        Self { metadata, tensors: model.header().tensors().iter().map(tensor).collect() }
    }

    pub fn small() -> Self {
        Self::new("llama", Format::F16, Format::F16)
    }

    pub fn with_vector(mut self, name: &str, values: &[f32]) -> Self {
        self.tensors.retain(|tensor| tensor.0 != name);
        self.tensors.push((name.into(), vec![values.len() as u64], Format::F32, Format::F32.encode(values).unwrap()));
        self
    }

    pub fn family(&self) -> String {
        self.metadata.require::<&str>("general.architecture").unwrap().to_owned()
    }

    /// Sets one of the family's keys.
    pub fn with(mut self, key: &str, value: impl IntoValue) -> Self {
        self.metadata.set(format!("{}.{key}", self.family()), value);
        self
    }

    pub fn without(mut self, unwanted: impl Fn(&str) -> bool) -> Self {
        self.tensors.retain(|tensor| !unwanted(&tensor.0));
        self
    }

    /// Multiplies the `f32` tensors whose names have `part`.
    pub fn scaled(mut self, part: &str, factor: f32) -> Self {
        for (_, _, format, bytes) in self.tensors.iter_mut().filter(|tensor| tensor.0.contains(part)) {
            assert_eq!(*format, Format::F32);
            bytes.as_chunks_mut().0.iter_mut().for_each(|x| *x = (f32::from_le_bytes(*x) * factor).to_le_bytes());
        }
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let listed = self.tensors.iter().map(|(name, dims, format, _)| (name.clone(), dims.clone(), *format));
        let mut writer = Writer::new(Vec::new(), &self.metadata, listed).unwrap();
        self.tensors.iter().for_each(|tensor| writer.write_all(&tensor.3).unwrap());
        writer.finish().unwrap()
    }
}

/// The model in two shards.
pub fn shards(tiny: TinyModel) -> [Vec<u8>; 2] {
    let (total, mut first) = (tiny.tensors.len() as i32, tiny);
    let second = TinyModel { metadata: <_>::default(), tensors: first.tensors.split_off(7) };
    [(0_u32, first), (1, second)].map(|(index, mut shard)| {
        shard.metadata.set("split.no", index).set("split.count", 2_u32).set("split.tensors.count", total);
        shard.bytes()
    })
}

/// The device that `ONECOPY_DEVICE` names, or the best Vulkan device, of which there must be one.
pub fn gpu() -> String {
    std::env::var("ONECOPY_DEVICE").unwrap_or("0".into())
}
