//! A tiny SmolVLM, and pictures for it.

use onecopy::Format;
use onecopy_loader::gguf::Metadata;

use crate::tiny::TinyModel;

/// PNG files of 8 × 8 pixels in base64, which Pillow wrote.
pub const RED: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAEUlEQVR42mP8z4AdMDEMKQkAzUEBD7t4NqoAAAAASUVORK5CYII=";
pub const BLUE: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAFUlEQVR42mNkYPjPgA0wMeAAg1MCAMtDAQ9w2TiCAAAAAElFTkSuQmCC";
/// An image becomes the 4 × 4 tokens of its one tile, and the 3 markers that Idefics3's processor puts around those.
pub const IMAGE_TOKENS: usize = 19;

/// [`TinyModel::small`] with the markers in the place of two bytes that UTF-8 never has.
pub fn model() -> TinyModel {
    let mut tiny = TinyModel::small();
    let tokens: Vec<&str> = tiny.metadata.require("tokenizer.ggml.tokens").unwrap();
    let tokens = [&tokens[..257], &["<fake_token_around_image>", "<global-img>"], &tokens[259..]].concat();
    let tokens = Vec::from_iter(tokens.into_iter().map(str::to_owned));
    tiny.metadata
        .set("tokenizer.ggml.tokens", tokens)
        .set("tokenizer.ggml.token_type", [&[2, 3, 3][..], &[6; 254], &[3, 3, 1]].concat());
    tiny
}

/// An `mmproj` file of one layer with seeded random weights, for a model of this `width`.
pub fn projector(width: u64) -> TinyModel {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "clip").set("clip.projector_type", "idefics3").set("clip.use_gelu", true);
    metadata.set("clip.vision.image_mean", vec![0.5_f32; 3]).set("clip.vision.image_std", vec![0.5_f32; 3]);
    metadata.set("clip.vision.attention.layer_norm_epsilon", 1e-6_f32);
    for (key, size) in [
        ("image_size", 64_u32),
        ("patch_size", 8),
        ("projector.scale_factor", 2),
        ("embedding_length", 32),
        ("feed_forward_length", 32),
        ("block_count", 1),
        ("attention.head_count", 1),
    ] {
        metadata.set(format!("clip.vision.{key}"), size);
    }
    let matrices = ["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"];
    let biased = matrices.map(|name| (format!("v.blk.0.{name}"), vec![32, 32])).into_iter();
    let others = [("patch_embd", &[8, 8, 3, 32][..]), ("blk.0.ln1", &[32]), ("blk.0.ln2", &[32]), ("post_ln", &[32])];
    let biased = biased.chain(others.map(|(name, dims)| (format!("v.{name}"), dims.to_vec())));
    let shapes = biased.flat_map(|(name, dims)| [(format!("{name}.weight"), dims), (format!("{name}.bias"), vec![32])]);
    let plain = [("v.position_embd.weight".into(), vec![32, 64]), ("mm.model.fc.weight".into(), vec![128, width])];
    let tensor = |(seed, (name, dims)): (u64, (String, Vec<u64>))| {
        let mut bytes = vec![0; 4 * dims.iter().product::<u64>() as usize];
        Format::F32.fill_random(seed, 0, 0.3, &mut bytes);
        (name, dims, Format::F32, bytes)
    };
    TinyModel { metadata, tensors: (0..).zip(shapes.chain(plain)).map(tensor).collect() }
}
