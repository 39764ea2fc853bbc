//! Embeddings against those that `record_embeddings.py` took from llama.cpp, run in `f32` on the same weights.

use onecopy::Format::F32;
use onecopy::{Model, Options, Pooling};
use onecopy_testkit::tiny::TinyModel;
use serde_json::Value;

use crate::support::{Saved, onecopy};

#[test]
fn embeddings_equal_llama_cpps() {
    // As in Qwen3's embedding models.
    let mut tiny = TinyModel::new("qwen3", F32, F32);
    tiny.metadata.set("qwen3.pooling_type", 3_u32).set("tokenizer.ggml.add_eos_token", true);
    let path = tiny.write("embedding");
    let recorded: Value = serde_json::from_str(include_str!("embeddings.json")).unwrap();
    let mut options = Options::default();
    options.batch = 16;
    let model = Model::open(&path, &options).unwrap();
    assert_eq!(model.pooling(), Some(Pooling::Last));

    let tokens = model.tokenizer().unwrap().encode_for_embedding(recorded["text"].as_str().unwrap());
    for (name, pooling) in [("mean", Pooling::Mean), ("cls", Pooling::First), ("last", Pooling::Last)] {
        let expected: Vec<f32> = serde_json::from_value(recorded[name].clone()).unwrap();
        let got = model.embed(&tokens, pooling).unwrap();
        let distance: f32 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (distance / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
        assert!(got.len() == expected.len() && error < 2e-3, "{name}: {error}");
    }

    for (command, arguments) in [("run", &["Hi"][..]), ("bench", &[])] {
        let refusal = onecopy(command, &path, arguments).assert().failure();
        let said = String::from_utf8_lossy(&refusal.get_output().stderr);
        assert!(said.contains("makes embeddings and not text") && said.lines().count() == 1, "{said}");
    }
}
