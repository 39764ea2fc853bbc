//! The towers read files as llama.cpp writes an `mmproj` today. This respells those, what older converters wrote, and
//! what Ollama keeps in a model's own file.

use onecopy_loader::gguf::{Header, Metadata};

use crate::Result;
use crate::program::Contents;

/// How llama.cpp's keys begin. Ollama's begin with the family's name and `.vision`.
const FAMILY: &str = "clip.vision";

/// Parts of Ollama's names for tensors, and llama.cpp's.
const NAMES: &[(&str, &str)] = &[
    ("patch_embedding.", "patch_embd."),
    ("patch_embed.", "patch_embd."),
    ("position_embedding.", "position_embd."),
    ("pos_embed.", "position_embd."),
    ("post_layernorm.", "post_ln."),
    ("merger.norm.", "post_ln."),
    ("merger.linear_fc1.", "mm.0."),
    ("merger.linear_fc2.", "mm.2."),
    ("mm.mm_", "mm."),
    (".layer_norm1.", ".ln1."),
    (".layer_norm2.", ".ln2."),
    (".norm1.", ".ln1."),
    (".norm2.", ".ln2."),
    (".attn_output.", ".attn_out."),
    (".mlp.fc1.", ".ffn_up."),
    (".mlp.fc2.", ".ffn_down."),
    (".mlp.linear_fc1.", ".ffn_up."),
    (".mlp.linear_fc2.", ".ffn_down."),
    (".linear_fc", ".fc"),
];

/// The kind of tower, and its keys and tensors. Those lose the `v.` that their names begin with.
pub fn translate(header: &Header) -> Result<(&str, Contents<'_>)> {
    let (metadata, whole) = (header.metadata(), Contents::new(header)?);
    let mut file =
        Contents { family: FAMILY, tensors: <_>::default(), keys: Metadata::default(), ..Contents::new(header)? };
    for start in [whole.key_name("vision."), file.key_name("")] {
        for (key, value) in metadata.settings().filter_map(|(key, value)| Some((key.strip_prefix(&start)?, value))) {
            file.keys.insert(file.key_name(key), value.clone());
        }
    }
    // Ollama numbers Qwen's further projectors in order, and llama.cpp by their layers.
    let layers = file.key::<Vec<u32>>("deepstack_visual_indexes")?.unwrap_or_default();
    let respell = |name: &str| {
        let name = NAMES.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replace(theirs, ours));
        let numbered = name.strip_prefix("deepstack_merger.").and_then(|rest| rest.split_once('.'));
        let numbered = numbered.and_then(|(index, own)| Some((layers.get(index.parse::<usize>().ok()?)?, own)));
        numbered.map(|(layer, own)| format!("deepstack.{layer}.{own}")).unwrap_or(name)
    };
    // Audio has a projector too, and Ollama repeats Gemma 4's limits in one tensor.
    let is_for_images = |name: &str| !name.starts_with("mm.a.") && name != "v.clamp_data";
    for (name, &tensor) in whole.tensors.iter().filter(|(name, _)| is_for_images(name)) {
        let own = name.strip_prefix("v.").or(name.starts_with("mm.").then_some(name));
        file.tensors.extend(own.map(|own| (respell(own), tensor)));
    }
    unswap_feed_forward(&mut file)?;

    let named = metadata.get("clip.projector_type")?.or(metadata.get("clip.vision.projector_type")?);
    let kind = named.unwrap_or(match whole.family {
        "gemma4" if file.tensors.contains_key("patch_norm.1.weight") => "gemma4uv",
        "gemma4" => "gemma4v",
        "qwen3vl" | "qwen3vlmoe" | "qwen35" | "qwen35moe" => "qwen3vl_merger",
        family => family,
    });
    Ok((kind, file))
}

/// Older converters gave the up and the down matrix each other's names, which shows in the length of their rows.
fn unswap_feed_forward(file: &mut Contents<'_>) -> Result<()> {
    let width = file.key::<u32>("embedding_length")?.map(u64::from);
    let reads_stream = |name: &str| file.tensors.get(name).map(|tensor| Some(tensor.dims[0]) == width);
    if ["blk.0.ffn_up.weight", "blk.0.ffn_down.weight"].map(reads_stream) == [Some(false), Some(true)] {
        let swapped = |name: String| match name.contains(".ffn_up.") {
            true => name.replace(".ffn_up.", ".ffn_down."),
            false => name.replace(".ffn_down.", ".ffn_up."),
        };
        file.tensors = std::mem::take(&mut file.tensors).into_iter().map(|(name, own)| (swapped(name), own)).collect();
    }
    Ok(())
}
