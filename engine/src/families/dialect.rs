//! The families read files as llama.cpp writes them today. This respells what Ollama and older converters wrote, and
//! leaves out the tensors that text does not need.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use onecopy_loader::gguf::{Header, Tensor};

use crate::program::Contents;
use crate::{Error, Result};

/// How the names begin of the tensors for vision, audio, their projectors and drafting, which Ollama keeps in one file.
const NOT_FOR_TEXT: &[&str] = &["v.", "a.", "mm.", "mtp.", "model.vision_tower."];

/// Ollama's name for a number, and llama.cpp's.
const KEYS: &[(&str, &str)] = &[
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
];

/// Values of `pooling_type`.
const MEAN: u32 = 1;
const RANK: u32 = 4;

/// llama.cpp's name for the file's family.
pub fn family<'a>(file: &Contents<'a>) -> &'a str {
    match file.family {
        "glm4moelite" => "deepseek2",
        "gptoss" => "gpt-oss",
        "qwen25vl" => "qwen2vl",
        "gemma3" if ["dense.0.weight", "dense_2.weight"].iter().any(|&name| file.tensors.contains_key(name)) => {
            "gemma-embedding"
        }
        family => family,
    }
}

pub fn translate(header: &Header) -> Result<Contents<'_>> {
    let mut file = Contents::new(header)?;
    file.tensors.retain(|name, _| !NOT_FOR_TEXT.iter().any(|start| name.starts_with(start)));
    leave_out_draft_layers(&mut file)?;
    match family(&file) {
        "bert" | "nomic-bert" => bert(&mut file)?,
        "deepseek2" => deepseek2(&mut file)?,
        "gemma-embedding" => gemma_embedding(&mut file)?,
        "gemma2" => {
            // The first files have neither cap.
            assume(&mut file, "attn_logit_softcapping", 50.0)?;
            assume(&mut file, "final_logit_softcapping", 30.0)?;
        }
        "gemma3" => gemma3(&mut file)?,
        "gemma4" => gemma4(&mut file)?,
        "gpt-oss" => gpt_oss(&mut file)?,
        "llama" => llama(&mut file)?,
        "phi3" => phi3(&mut file),
        "qwen35" | "qwen35moe" | "qwen3next" => rename(&mut file, &[("ssm_dt", "ssm_dt.bias")]),
        _ => {}
    }
    if file.key("pooling_type")? == Some(RANK) {
        file.tensors.remove("output.weight");
    }
    for (theirs, ours) in KEYS {
        if let Some(value) = file.key(theirs)? {
            assume(&mut file, ours, value)?;
        }
    }
    Ok(file)
}

/// Drops the layers that draft tokens for speculative decoding, which llama.cpp counts as the last blocks.
fn leave_out_draft_layers(file: &mut Contents<'_>) -> Result<()> {
    let (Some(blocks), Some(drafts @ 1..)) = (file.key::<u32>("block_count")?, file.key("nextn_predict_layers")?)
    else {
        return Ok(());
    };
    if drafts >= blocks {
        return Err(Error::InvalidModel(format!("{drafts} of its {blocks} layers are for drafting")));
    }
    file.set("block_count", blocks - drafts);
    file.tensors.retain(|name, _| !in_layer(name).is_some_and(|(layer, _)| (blocks - drafts..blocks).contains(&layer)));
    Ok(())
}

/// Qwen3.5's draft block alone, as the last of the blocks, if the file has one.
pub fn draft_block(header: &Header) -> Result<Option<Contents<'_>>> {
    let mut file = Contents::new(header)?;
    let (true, Some(blocks)) = (["qwen35", "qwen35moe"].contains(&file.family), file.key::<u32>("block_count")?) else {
        return Ok(None);
    };
    // Of several blocks, the first drafts one token ahead.
    let layer = blocks.saturating_sub(file.key("nextn_predict_layers")?.unwrap_or(0));
    let all = std::mem::take(&mut file.tensors);
    file.tensors
        .extend(all.clone().into_iter().filter(|(name, _)| in_layer(name).is_some_and(|(own, _)| own == layer)));
    if file.tensors.is_empty() {
        ollamas_draft_block(&mut file, &all, layer);
    }
    // A key with a value for each layer may have none for the block.
    let kv_heads = file.key::<Vec<u32>>("attention.head_count_kv").ok().flatten().and_then(|all| all.into_iter().max());
    kv_heads.into_iter().for_each(|most| file.set("attention.head_count_kv", most));
    file.set("block_count", layer.saturating_add(1));
    Ok((!file.tensors.is_empty()).then_some(file))
}

/// Ollama's older files have the checkpoint's names, its gains without their 1, and a tensor for each expert.
fn ollamas_draft_block<'a>(file: &mut Contents<'a>, all: &BTreeMap<String, &'a Tensor>, layer: u32) {
    const NAMES: [(&str, &str); 7] = [
        ("fc", "eh_proj"),
        ("pre_fc_norm_embedding", "enorm"),
        ("pre_fc_norm_hidden", "hnorm"),
        ("norm", "shared_head_norm"),
        ("shared_head.norm", "shared_head_norm"),
        ("embed_tokens", "embed_tokens"),
        ("shared_head.head", "shared_head_head"),
    ];
    file.gain_offset = 1.0;
    let mut add = |name: String, tensor| file.tensors.insert(format!("blk.{layer}.{name}"), tensor);
    for (theirs, ours) in NAMES {
        all.get(&format!("mtp.{theirs}.weight")).map(|tensor| add(format!("nextn.{ours}.weight"), *tensor));
    }
    for (name, tensor) in all {
        name.strip_prefix("mtp.layers.0.")
            .filter(|own| !own.starts_with("mlp.experts."))
            .map(|own| add(own.into(), tensor));
    }
    for part in ["gate", "up", "down"] {
        let expert = |index| all.get(&format!("mtp.layers.0.mlp.experts.{index}.{part}_proj.weight")).copied();
        if let Some(first) = expert(0) {
            add(format!("ffn_{part}_exps.weight"), first);
            file.further_experts
                .insert(format!("blk.{layer}.ffn_{part}_exps.weight"), (1..).map_while(expert).collect());
        }
    }
}

/// The file, if it is Gemma 4's assistant. Its centroids would only spare some of the output matrix.
pub fn assistant(header: &Header) -> Result<Option<Contents<'_>>> {
    let mut file = Contents::new(header)?;
    file.tensors.retain(|name, _| !name.starts_with("masked_embd_"));
    Ok(["gemma4-assistant", "gemma4_assistant"].contains(&file.family).then_some(file))
}

/// Older files do not say how they pool. sentence-transformers then takes the mean.
fn bert(file: &mut Contents<'_>) -> Result<()> {
    let usual = if file.tensors.contains_key("cls.output.weight") { RANK } else { MEAN };
    let pooling = file.key::<u32>("pooling_type")?.filter(|&pooling| pooling != 0).unwrap_or(usual);
    file.set("pooling_type", pooling);
    file.tensors.retain(|name, _| pooling == RANK || !name.starts_with("cls."));
    Ok(())
}

fn deepseek2(file: &mut Contents<'_>) -> Result<()> {
    // Ollama has a head's sizes in the plain keys, and the latent sizes in these.
    if file.family == "glm4moelite" {
        file.set("attention.key_length_mla", 0_u32);
        file.set("attention.value_length_mla", 0_u32);
    }
    // Ollama's files and older ones leave out the groups of experts, which V2 and V3 have and the small models do not.
    let used_groups = match (file.key::<u32>("block_count")?, file.key::<u32>("expert_count")?) {
        (Some(60), Some(160)) => 3_u32,
        (Some(61), Some(256)) => 4,
        _ => return Ok(()),
    };
    if file.key::<u32>("expert_group_count")?.is_none() {
        file.set("expert_group_count", 8_u32);
        file.set("expert_group_used_count", used_groups);
    }
    Ok(())
}

fn gemma_embedding(file: &mut Contents<'_>) -> Result<()> {
    let pooling = file.key::<u32>("pooling_type")?.filter(|&pooling| pooling != 0).unwrap_or(MEAN);
    file.set("pooling_type", pooling);
    file.tensors.remove("output.weight");
    if file.family == "gemma3" {
        // Ollama stores it as Gemma 3, and does not go by the file for these two.
        file.set("attention.causal", false);
        file.set("attention.sliding_window_pattern", 6_u32);
        for (theirs, ours) in [("dense.0", "dense_2"), ("dense.1", "dense_3"), ("norm", "output_norm")] {
            let found = file.tensors.remove(&format!("{theirs}.weight"));
            file.tensors.extend(found.map(|tensor| (format!("{ours}.weight"), tensor)));
        }
        gemma3(file)?;
    }
    Ok(())
}

fn gemma3(file: &mut Contents<'_>) -> Result<()> {
    const EPSILON: &str = "attention.layer_norm_rms_epsilon";
    // Ollama writes no epsilon for the models with vision, and has its own name for the others' local base.
    if file.key::<f32>(EPSILON)?.is_some() && file.key::<f32>("rope.local.freq_base")?.is_none() {
        return Ok(());
    }
    assume(file, EPSILON, 1e-6)?;
    assume(file, "rope.global.freq_base", 1e6)?;
    let (layers, context) = (file.key::<u32>("block_count")?, file.key::<u32>("context_length")?);
    // Google's models have a window. Others that are stored as Gemma 3 have none, and their keys are right.
    if !file.key("attention.sliding_window")?.is_some_and(|window| window > 0 && Some(window) < context) {
        return Ok(());
    }
    if layers == Some(26) {
        // Ollama's 1B has the cap of Gemma 2, and was trained with none.
        file.set("final_logit_softcapping", 0_f32);
    } else if matches!(layers, Some(34 | 48 | 62)) || context >= Some(131_072) {
        // The 4B, 12B and 27B stretch their global layers, and no key says so.
        assume(file, "rope.scaling.factor", 8.0)?;
    }
    Ok(())
}

fn gemma4(file: &mut Contents<'_>) -> Result<()> {
    rename(file, &[("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")]);
    // Some checkpoints keep the key and value weights of the layers that read another's cache.
    let count = |name| file.key::<u32>(name).map(Option::unwrap_or_default);
    let first_sharing = count("block_count")?.saturating_sub(count("attention.shared_kv_layers")?);
    let unused = |(layer, name): (u32, &str)| {
        layer >= first_sharing && ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].contains(&name)
    };
    file.tensors.retain(|name, _| !in_layer(name).is_some_and(unused));
    Ok(())
}

fn gpt_oss(file: &mut Contents<'_>) -> Result<()> {
    rename(
        file,
        &[
            ("attn_out.weight", "attn_output.weight"),
            ("attn_out.bias", "attn_output.bias"),
            ("attn_sinks", "attn_sinks.weight"),
            ("ffn_norm.weight", "post_attention_norm.weight"),
        ],
    );
    if file.family == "gptoss" {
        // In Ollama's first files, gate and up rows alternate as in OpenAI's. llama.cpp has no name for that.
        rename(file, &[("ffn_gate_up_exps.weight", "ffn_pairs_exps.weight")]);
        rename(file, &[("ffn_gate_up_exps.bias", "ffn_pairs_exps.bias")]);
    }
    if file.key::<&str>("rope.scaling.type")?.is_none() {
        file.set("rope.scaling.type", "yarn");
    }
    // Its configuration has `truncate: false`, which most files do not record.
    if file.key::<bool>("rope.scaling.yarn_truncate")?.is_none() {
        file.set("rope.scaling.yarn_truncate", false);
    }
    // The family's activation has this limit in any case.
    if file.key("swiglu_clamp_exp")? == Some(7_f32) {
        file.set("swiglu_clamp_exp", 0_f32);
    }
    // Ollama writes 0 where the checkpoint has this in transformers' spelling alone.
    const ORIGINAL: &str = "rope.scaling.original_context_length";
    if let (Some(0_u32), Some(context), Some(factor)) =
        (file.key(ORIGINAL)?, file.key::<f32>("context_length")?, file.key::<f32>("rope.scaling.factor")?)
    {
        file.set(ORIGINAL, (context / factor) as u32);
    }
    Ok(())
}

fn llama(file: &mut Contents<'_>) -> Result<()> {
    // Ollama says that width over heads rotates, even where a head has another size.
    if let Some(head_size) = file.key::<u32>("attention.head_dim")? {
        file.set("rope.dimension_count", head_size);
    }
    // Ollama gives Mixtral's up and down matrices each other's names, which shows in the length of their rows.
    let width = file.key::<u32>("embedding_length")?.map(u64::from);
    let reads_stream = |name: &str| file.tensors.get(name).map(|tensor| Some(tensor.dims[0]) == width);
    if ["blk.0.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight"].map(reads_stream) == [Some(false), Some(true)] {
        for (theirs, ours) in [("up", "spare"), ("down", "up"), ("spare", "down")] {
            rename(file, &[(&format!("ffn_{theirs}_exps.weight"), &format!("ffn_{ours}_exps.weight"))]);
        }
    }
    Ok(())
}

fn phi3(file: &mut Contents<'_>) {
    // Ollama writes empty factors for a model with none, and says that whole heads rotate whatever the factors say.
    file.tensors.retain(|name, tensor| !(name.starts_with("rope_factors_") && tensor.dims == [0]));
    let pairs = file.tensors.get("rope_factors_short.weight").map(|factors| factors.dims[0]);
    if let Some(dimensions) = pairs.and_then(|pairs| u32::try_from(pairs).ok()?.checked_mul(2)) {
        file.set("rope.dimension_count", dimensions);
    }
}

/// Sets a number that the file lacks.
fn assume(file: &mut Contents<'_>, key: &str, value: f32) -> Result<()> {
    let value = file.key(key)?.unwrap_or(value);
    file.set(key, value);
    Ok(())
}

/// Renames these tensors in every layer. A tensor that is there under both names keeps the first, and is then refused
/// as unknown.
fn rename(file: &mut Contents<'_>, names: &[(&str, &str)]) {
    for (name, tensor) in file.tensors.clone() {
        let Some((layer, own)) = in_layer(&name) else { continue };
        let Some((_, ours)) = names.iter().find(|(theirs, _)| *theirs == own) else { continue };
        if let Entry::Vacant(entry) = file.tensors.entry(format!("blk.{layer}.{ours}")) {
            entry.insert(tensor);
            file.tensors.remove(&name);
        }
    }
}

/// A tensor's layer, and its name there.
fn in_layer(name: &str) -> Option<(u32, &str)> {
    let (layer, own) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, own))
}
