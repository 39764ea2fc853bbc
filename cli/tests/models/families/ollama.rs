//! Ollama's spellings give the logits of llama.cpp's.

use onecopy::Format;
use onecopy_loader::gguf::Metadata;
use onecopy_testkit::tiny::TinyModel;
use serde_json::{Map, Value};

use super::{cases, error, logits};
use crate::support::{Saved, json, onecopy, write};

/// How the real `ollama create` spelled each case, as `record_ollama.py` found.
fn recorded() -> Map<String, Value> {
    serde_json::from_str(include_str!("ollama.json")).unwrap()
}

/// `tiny` with the keys, the names and the further tensors of Ollama's blob of `case`.
fn respelled(tiny: TinyModel, case: &str) -> TinyModel {
    let (blob, mut metadata) = (&recorded()[case], Metadata::default());
    for (key, value) in tiny.metadata.entries().into_iter().filter(|(key, _)| key.starts_with("tokenizer.")) {
        metadata.insert(key, value.clone());
    }
    metadata.set("general.architecture", blob["family"].as_str().unwrap());
    let mut tiny = TinyModel { metadata, ..tiny };
    for (key, value) in blob["keys"].as_object().unwrap() {
        tiny = match value {
            Value::Bool(truth) => tiny.with(key, *truth),
            Value::String(text) => tiny.with(key, text.as_str()),
            Value::Number(number) if number.is_f64() => tiny.with(key, number.as_f64().unwrap() as f32),
            Value::Number(_) => tiny.with(key, parsed::<u32>(value)),
            _ if value[0].is_boolean() => tiny.with(key, parsed::<Vec<bool>>(value)),
            _ => tiny.with(key, parsed::<Vec<i32>>(value)),
        };
    }
    for (name, ..) in &mut tiny.tensors {
        *name = blob["renamed"][&*name].as_str().unwrap_or(name).to_owned();
    }
    let added = blob["added"].as_object().unwrap();
    added.iter().fold(tiny, |tiny, (name, dims)| with_zeros(tiny, name, &parsed::<Vec<u64>>(dims)))
}

fn parsed<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

fn with_zeros(mut tiny: TinyModel, name: &str, dims: &[u64]) -> TinyModel {
    let bytes = vec![0; 4 * dims.iter().product::<u64>() as usize];
    tiny.tensors.push((name.into(), dims.into(), Format::F32, bytes));
    tiny
}

/// The file, with another type's number for each tensor whose name has `part`.
fn retyped(tiny: &TinyModel, part: &str, kind: u32) -> Vec<u8> {
    let mut bytes = tiny.bytes();
    for (name, dims, ..) in tiny.tensors.iter().filter(|tensor| tensor.0.contains(part)) {
        let start = bytes.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
        bytes[start + name.len() + 4 + 8 * dims.len()..][..4].copy_from_slice(&kind.to_le_bytes());
    }
    bytes
}

/// `name` is this test's own, and `blob` another spelling of `case`.
#[track_caller]
fn assert_same(name: &str, case: &str, blob: &[u8]) {
    let expected = logits(&cases::tiny(case).write(&format!("{name}-{case}-plain")));
    let error = error(&logits(&write(&format!("{name}-{case}.gguf"), blob)), &expected);
    assert!(error < 1e-6, "{case}: {error}");
}

#[test]
fn its_conversions_give_the_same_logits() {
    let recorded = recorded();
    assert!(recorded.len() >= 12);
    recorded.keys().for_each(|case| assert_same("converted", case, &respelled(cases::tiny(case), case).bytes()));
}

#[test]
fn its_first_gemma_3_files_give_the_same_logits() {
    let tiny = respelled(cases::tiny("gemma3-1b"), "gemma3-1b");
    let mut metadata = Metadata::default();
    for (key, value) in tiny.metadata.entries() {
        metadata.insert(key.replace("rope.freq_base", "rope.global.freq_base"), value.clone());
    }
    assert_same("first", "gemma3-1b", &TinyModel { metadata, ..tiny }.with("final_logit_softcapping", 30_f32).bytes());

    // They have a short context, and one more token than rows.
    let mut tiny = respelled(cases::tiny("gemma3-27b"), "gemma3-27b").with("context_length", 8192_u32);
    let before = tiny.metadata.clone();
    let tokens = [before.require("tokenizer.ggml.tokens").unwrap(), vec!["<image_soft_token>"]].concat();
    let kinds = [before.require("tokenizer.ggml.token_type").unwrap(), vec![4_u32]].concat();
    tiny.metadata.set("tokenizer.ggml.scores", vec![0_f32; tokens.len()]);
    tiny.metadata.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", kinds);
    assert_same("first", "gemma3-27b", &tiny.bytes());
}

#[test]
fn its_first_gpt_oss_files_give_the_same_logits() {
    let mut tiny = respelled(cases::tiny("gpt-oss-2880"), "gpt-oss-2880");
    tiny = tiny.with("rope.scaling.original_context_length", 0_u32);
    for (layer, (end, axis)) in (0..2).flat_map(|layer| [(layer, ("weight", 1)), (layer, ("bias", 0))]) {
        let name = |stem: &str| format!("blk.{layer}.{stem}.{end}");
        let mut take = |stem| tiny.tensors.remove(tiny.tensors.iter().position(|each| each.0 == name(stem)).unwrap());
        let [query, key, value, gate, up] =
            ["attn_q", "attn_k", "attn_v", "ffn_gate_exps", "ffn_up_exps"].map(&mut take);

        let mut dims = query.1;
        dims[axis] += key.1[axis] + value.1[axis];
        tiny.tensors.push((name("attn_qkv"), dims, query.2, [query.3, key.3, value.3].concat()));

        let mut dims = gate.1;
        let row = gate.3.len() / dims[axis..].iter().product::<u64>() as usize;
        let rows = gate.3.chunks(row).zip(up.3.chunks(row)).flat_map(|(gate, up)| [gate, up].concat());
        dims[axis] *= 2;
        tiny.tensors.push((name("ffn_gate_up_exps"), dims, gate.2, rows.collect()));
    }
    // After a block's scale, byte i has weights 2i and 2i + 1, and not i and i + 16.
    for (.., bytes) in tiny.tensors.iter_mut().filter(|tensor| tensor.2 == Format::MXFP4) {
        for [_, codes @ ..] in bytes.as_chunks_mut::<17>().0 {
            let code = |weight: usize| codes[weight % 16] >> (weight / 16 * 4) & 15;
            *codes = std::array::from_fn(|at| code(2 * at) | code(2 * at + 1) << 4);
        }
    }
    assert_same("first", "gpt-oss-2880", &retyped(&tiny, "_exps.weight", 4));
}

#[test]
fn its_first_gemma_4_files_give_the_same_logits() {
    let mut tiny = respelled(cases::tiny("gemma4-moe"), "gemma4-moe");
    for (name, ..) in &mut tiny.tensors {
        *name = name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale");
    }
    assert_same("first", "gemma4-moe", &tiny.bytes());
}

#[test]
fn tensors_that_text_does_not_need_are_not_planned_for_whatever_their_type() {
    const TQ1_0: u32 = 34;
    let unneeded: [(_, &[_]); 2] = [
        ("qwen35", &["v.patch_embed.weight", "mm.0.weight", "mtp.fc.weight", "blk.3.nextn.eh_proj.weight"]),
        (
            "gemma4-e",
            &["a.conv1d.0.weight", "model.vision_tower.std_bias", "blk.4.attn_k.weight", "blk.5.attn_v.weight"],
        ),
    ];
    for (case, names) in unneeded {
        let mut tiny = names.iter().fold(cases::tiny(case), |tiny, name| with_zeros(tiny, name, &[256, 1024]));
        if case == "qwen35" {
            tiny = tiny.with("block_count", 4_u32).with("nextn_predict_layers", 1_u32);
        }
        names.iter().for_each(|name| assert_same("unneeded", case, &retyped(&tiny, name, TQ1_0)));
        let plan = |tiny: TinyModel| {
            json(&mut onecopy("plan", &tiny.write("unneeded"), &["--ctx", "256"]))["devices"][0]["bytes"]["weights"]
                .as_u64()
                .unwrap()
        };
        assert_eq!(plan(tiny), plan(cases::tiny(case)));
    }
}
