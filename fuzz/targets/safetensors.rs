//! A `transformers` checkpoint, to a GGUF file. The input is a JSON object of its files, by name.

#![no_main]

use std::fs;
use std::ops::ControlFlow;
use std::path::{Component, Path};
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use onecopy_fuzz::{accepted, assert_printable, environment, json, mutate, sow, words_in};
use onecopy_loader::Tokenizer;
use onecopy_loader::gguf::Gguf;
use onecopy_store::{Event, Observer};
use onecopy_testkit::checkpoint::Checkpoint;
use serde_json::{Map, Value, json};

const MOST_DATA: u64 = 1 << 18;

static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| words_in(&["store/src/convert"]));

fuzz_target!(init: sow("safetensors", seeds()), |bytes: &[u8]| {
    run(bytes);
});
fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate(buffer, size, most, seed, |bytes, dice| json::change(bytes, dice, &WORDS))
});

fn run(bytes: &[u8]) -> Option<()> {
    let document: Map<String, Value> = serde_json::from_slice(bytes).ok()?;
    let files = document.into_iter().map(|(name, value)| match value {
        Value::Object(header) if name.ends_with(".safetensors") => (name, safetensors(header)),
        _ => (name, json::to_file(&value)),
    });
    // The files are put in the hub's cache, where an offline pull finds them.
    let home = tempfile::tempdir().unwrap();
    let snapshot = home.path().join("hub/models--owner--model/snapshots/commit");
    fs::create_dir_all(&snapshot).unwrap();
    let is_inside = |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    for (name, bytes) in files.filter(|(name, _)| is_inside(name) && !name.to_lowercase().ends_with(".gguf")) {
        let path = snapshot.join(name);
        // Some names are no file's.
        fs::create_dir_all(path.parent()?).and_then(|()| fs::write(&path, bytes)).ok()?;
    }
    let (environment, model) = (environment(home.path()), ["owner/model:Q8_0", "owner/model:F16"][bytes.len() % 2]);
    let header = accepted(onecopy_store::preview(&environment, model.as_ref(), observer()))?.header;
    Tokenizer::supports(header.metadata()).expect("the converter writes only tokenizers that can be read");

    let converted = accepted(onecopy_store::resolve(&environment, model.as_ref(), observer()))?;
    let written = Gguf::open(converted.path()).expect("what was converted can be opened");
    assert_eq!(written.header().tensors(), header.tensors());
    Some(())
}

fn observer() -> Observer {
    Observer::new(|event| {
        if let Event::Notice(line) = event {
            assert_printable(line);
        }
        ControlFlow::Continue(())
    })
}

/// A file with this header. Tensors with no offsets are given some, so that a shape can change and stay valid.
fn safetensors(mut header: Map<String, Value>) -> Vec<u8> {
    let mut end = 0_u64;
    for tensor in header.values_mut().filter_map(Value::as_object_mut) {
        let sides = tensor.get("shape").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_u64);
        let weight = if tensor.get("dtype").is_some_and(|dtype| dtype == "F32") { 4 } else { 2 };
        let start = end;
        end = end.wrapping_add(sides.fold(weight, u64::wrapping_mul));
        tensor.entry("data_offsets").or_insert(json!([start, end]));
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0x3c; end.min(MOST_DATA) as usize]].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let stretch = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64});
    let added = json!({"7": {"content": "<pad>", "special": true}});
    let checkpoints = [
        Checkpoint::llama().config("rope_scaling", stretch),
        Checkpoint { dtype: "F32", sharded: true, ..Checkpoint::qwen2() },
        Checkpoint { dtype: "F16", ..Checkpoint::llama().with_sentencepiece(2) },
        Checkpoint::llama()
            .set("tokenizer_config.json", "added_tokens_decoder", added)
            .set("tokenizer.json", "post_processor", json!({"single": [{"SpecialToken": {}}, {}]}))
            .set("added_tokens.json", "<x>", 8)
            .set("special_tokens_map.json", "bos_token", "<s>")
            .set("generation_config.json", "eos_token_id", json!([4, 5])),
        Checkpoint::qwen3().with_modules(&["Pooling"]),
        Checkpoint::gemma(),
        Checkpoint::bert(),
        Checkpoint::bert().classifying(),
        Checkpoint::xlm_roberta().classifying(),
        Checkpoint::nomic(),
        Checkpoint::smolvlm(),
    ];
    let mut documents = Vec::from_iter(checkpoints.iter().map(|checkpoint| {
        let files = checkpoint.files().into_iter().map(|(name, bytes)| {
            let value = if name.ends_with(".safetensors") { Some(header_of(&bytes)) } else { None };
            (name, value.or(serde_json::from_slice(&bytes).ok()).unwrap_or(json::from_bytes(&bytes)))
        });
        Value::from_iter(files)
    }));
    // The container itself, as bytes.
    let mut raw = documents[0].clone();
    let one = json!({"a": {"dtype": "F16", "shape": [2]}, "b": {"dtype": "F32", "shape": []}});
    raw["model.safetensors"] = json::from_bytes(&safetensors(one.as_object().unwrap().clone()));
    documents.push(raw);
    documents.iter().map(|document| document.to_string().into()).collect()
}

fn header_of(file: &[u8]) -> Value {
    let length = u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    let mut header: Map<String, Value> = serde_json::from_slice(&file[8..][..length]).unwrap();
    header.values_mut().for_each(|tensor| drop(tensor.as_object_mut().unwrap().shift_remove("data_offsets")));
    header.into()
}
