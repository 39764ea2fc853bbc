//! Encoders and rerankers against what `record_encoders.py` took from llama.cpp, run in `f32` on the same random weights.

use onecopy::Format::F32;
use onecopy::diagnostics::Shape;
use onecopy::{Model, Options};
use onecopy_loader::gguf::Metadata;
use onecopy_testkit::tiny::{TinyModel, gpu};
use serde_json::Value;

use crate::support::Saved;

const CASES: [&str; 6] = ["bert", "bert-first", "bert-reranker", "nomic-bert", "gemma-embedding", "qwen3-reranker"];

fn tiny(case: &'static str) -> TinyModel {
    let mut shape = Shape::LLAMA_1B;
    shape.family = case.trim_end_matches("-first").trim_end_matches("-reranker");
    (shape.format, shape.richer_format, shape.ranks) = (F32, F32, case.ends_with("reranker"));
    (shape.layers, shape.width, shape.hidden, shape.context) = (2, 128, 256, 128);
    (shape.heads, shape.kv_heads, shape.head_size, shape.rope_dimensions) = (4, 4, 32, 32);
    if case == "gemma-embedding" {
        (shape.layers, shape.kv_heads, shape.period, shape.window) = (7, 2, 6, 12);
    }
    let mut tiny = TinyModel::of(&shape);
    tiny.metadata.set("tokenizer.ggml.add_eos_token", true).set("tokenizer.ggml.token_type_count", 2_u32);
    tiny.metadata.set("tokenizer.ggml.add_sep_token", false);
    match case {
        // Only llama.cpp needs these.
        "gemma-embedding" => [("2_feat_in", 128_u32), ("2_feat_out", 256), ("3_feat_in", 256), ("3_feat_out", 128)]
            .into_iter()
            .fold(tiny, |tiny, (key, size)| tiny.with(&format!("dense_{key}"), size)),
        "bert-first" => tiny.with("pooling_type", 2_u32),
        // llama.cpp gives a document's tokens the query's type, so the two are made alike. `trained.rs` tells them apart.
        "bert-reranker" => {
            let types = &mut tiny.tensors.iter_mut().find(|tensor| tensor.0 == "token_types.weight").unwrap().3;
            let half = types.len() / 2;
            types.copy_within(..half, half);
            tiny
        }
        _ => tiny,
    }
}

/// Asserts that the model gives what llama.cpp did for `case`.
fn assert_as_recorded(case: &str, model: &Model) {
    let recorded: Value = serde_json::from_str(include_str!("encoders.json")).unwrap();
    let texts: Vec<String> = serde_json::from_value(recorded["texts"].clone()).unwrap();
    let expected: Vec<f32> = serde_json::from_value(recorded[case].clone()).unwrap();
    let got = if case.ends_with("reranker") {
        model.rerank(&texts[0], &texts).unwrap()
    } else {
        let tokens = texts.iter().map(|text| model.tokenizer().unwrap().encode_for_embedding(text));
        let vectors = model.embed_all(tokens, model.pooling().unwrap()).unwrap();
        vectors.iter().flat_map(|vector| &vector[..expected.len() / texts.len()]).copied().collect()
    };
    let distance: f32 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (distance / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
    assert!(got.len() == expected.len() && error < 3e-3, "{case}: {error}");
}

#[test]
fn encoders_and_rerankers_equal_llama_cpps() {
    let paths = CASES.map(|case| tiny(case).write(&format!("encoder-{case}")));
    for device in ["cpu", &gpu()] {
        let mut options = Options::on(device).unwrap();
        options.tune = false;
        for (case, path) in CASES.iter().zip(&paths) {
            assert_as_recorded(case, &Model::open(path, &options).unwrap());
        }
    }
}

/// Ollama stores it as a Gemma 3, with other names for what follows the layers.
#[test]
fn ollamas_embeddinggemma_is_the_same_model() {
    let TinyModel { metadata: ours, mut tensors } = tiny("gemma-embedding");
    let mut metadata = Metadata::default();
    for (key, value) in ours.entries().into_iter().filter(|(key, _)| !key.ends_with("pattern")) {
        metadata.insert(key.replace("gemma-embedding", "gemma3"), value.clone());
    }
    metadata.set("general.architecture", "gemma3");
    for (name, ..) in &mut tensors {
        *name = name.replace("dense_2", "dense.0").replace("dense_3", "dense.1").replace("output_norm", "norm");
    }
    let path = TinyModel { metadata, tensors }.write("ollama-embeddinggemma");
    assert_as_recorded("gemma-embedding", &Model::open(path, &Options::default()).unwrap());
}
