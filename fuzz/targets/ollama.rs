//! A model in Ollama's store. The input is JSON: its name, its manifest and its blobs.

#![no_main]

use std::fs;
use std::path::{Component, Path};
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use onecopy_fuzz::{accepted, assert_printable, environment, json, mutate, sow, words_in};
use onecopy_store::{OllamaName, Stores};
use serde_json::{Value, json};

const BLOBS: usize = 6;
const KINDS: [&str; 11] =
    ["model", "params", "messages", "system", "template", "license", "projector", "draft", "adapter", "tensor", "x"];

static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let found = words_in(&["store/src/ollama", "loader/src/overrides.rs"]);
    found.into_iter().chain((0..=BLOBS).map(digest)).chain(KINDS.map(media_type)).collect()
});

fuzz_target!(init: sow("ollama", seeds()), |bytes: &[u8]| run(bytes));
fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate(buffer, size, most, seed, |bytes, dice| json::change(bytes, dice, &WORDS))
});

fn run(bytes: &[u8]) {
    let Ok(document) = serde_json::from_slice::<Value>(bytes) else { return };
    if let Some(name) = document["name"].as_str().and_then(OllamaName::parse) {
        check_name(&name);
    }
    let store = tempfile::tempdir().unwrap();
    let [tags, blobs] = ["manifests/ollama.com/library/model", "blobs"].map(|folder| store.path().join(folder));
    [&tags, &blobs].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(tags.join("latest"), json::to_file(&document["manifest"])).unwrap();
    for (number, blob) in document["blobs"].as_array().into_iter().flatten().enumerate().take(BLOBS) {
        fs::write(blobs.join(digest(number).replace(':', "-")), json::to_file(blob)).unwrap();
    }
    let Some(found) = accepted(Stores::scan(&environment(store.path())).find("model")) else { return };
    let model = found.expect("its manifest is there").model;
    let (files, preset) = (model.files(), model.preset());
    assert!(!files.is_empty() && files.iter().all(|file| file.parent() == Some(&blobs) && file.is_file()));
    preset.overrides.check().expect("stored settings never keep a model from running");
    assert!(preset.context != Some(0) && !preset.overrides.stops().contains(&String::new()), "{preset:?}");
    preset.unused.iter().chain(&preset.warnings).for_each(|line| assert_printable(line));
}

fn check_name(name: &OllamaName) {
    assert_printable(&name.to_string());
    assert_eq!(OllamaName::parse(&name.to_string()).map(|again| again.key()), Some(name.key()));
    for part in name.parts() {
        assert_eq!(Vec::from_iter(Path::new(part).components()), [Component::Normal(part.as_ref())]);
    }
}

fn digest(blob: usize) -> String {
    format!("sha256:{}", blob.to_string().repeat(64))
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.ollama.image.{kind}")
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let layer = |blob: usize| json!({"mediaType": media_type(KINDS[blob]), "digest": digest(blob), "size": 4});
    let layers = json!({"schemaVersion": 2, "layers": Vec::from_iter((0..5).map(layer))});
    let list = json!({"manifests": [{"runner": "mlx", "layers": []}, {"runner": "llamacpp", "digest": digest(5)}]});
    let parameters = json!({"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repeat_last_n": -1, "seed": 1,
        "num_ctx": 4096, "num_predict": -1, "stop": ["<|end|>"], "mirostat": 0});
    let messages = json!([{"role": "user", "content": "Hi", "images": ["AA"]}, {"role": "assistant"}]);
    let blobs = json!(["GGUF", parameters, messages, "Be brief.", "{{ .Prompt }}", layers]);
    let as_bytes = Value::from(layers.to_string());
    [("llama3.2", layers), ("https://ollama.com/me/model:8b", list), ("host:80/me/model:q4_K_M", as_bytes)]
        .map(|(name, manifest)| json!({"name": name, "manifest": manifest, "blobs": blobs}).to_string().into())
        .into_iter()
}
