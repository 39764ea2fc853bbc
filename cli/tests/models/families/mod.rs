//! Each family's arithmetic, against the logits that `record_logits.py` took from llama.cpp and from transformers.

mod cases;
mod ollama;

use std::path::Path;

use serde_json::Value;

use crate::support::{Saved, onecopy, succeeds};

/// llama.cpp rounds gpt-oss's YaRN, ranks DeepSeek-V2's groups of experts as V3's, and ignores the key that sets each of
/// the others apart.
const BEYOND_LLAMA_CPP: &[&str] = &["gpt-oss", "deepseek2-v2", "phi3-window", "qwen3-betas", "qwen35-grouped"];

fn recorded() -> Value {
    serde_json::from_str(include_str!("logits.json")).unwrap()
}

/// After the recorded prompt, on the CPU.
fn logits(model: &Path) -> Vec<f64> {
    let saved = model.with_extension("bin");
    let flags =
        [recorded()["prompt"].as_str().unwrap(), "--raw", "-n", "0", "--ctx", "256", "--batch", "16"].map(String::from);
    succeeds(onecopy("run", model, &[]).args(flags).arg("--save-logits").arg(&saved));
    std::fs::read(saved).unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect()
}

/// Relative, over as many logits as are `expected`.
fn error(got: &[f64], expected: &[f64]) -> f64 {
    let distance: f64 = got[..expected.len()].iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (distance / expected.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

#[test]
fn logits_equal_those_of_llama_cpp_and_transformers() {
    let models: Vec<_> = cases::ALL.iter().map(|case| (case, cases::tiny(case))).collect();
    let paths: Vec<_> = models.iter().map(|(case, tiny)| tiny.write(&format!("family-{case}"))).collect();
    let (recorded, mut wrong) = (recorded(), Vec::new());
    for ((case, tiny), path) in models.into_iter().zip(paths) {
        // The CPU rounds activations to bytes where the weights are quantized. Otherwise only the cache is rounded.
        let tolerance = if tiny.tensors.iter().any(|tensor| tensor.2.block_weights() > 1) { 4e-2 } else { 3e-3 };
        let got = logits(&path);
        for reference in ["llama.cpp", "transformers"] {
            let name = format!("{case} in {reference}");
            let error = error(&got, &serde_json::from_value::<Vec<_>>(recorded[&name].clone()).unwrap());
            println!("{name}: {error:.1e}");
            let should_agree = reference == "transformers" || !BEYOND_LLAMA_CPP.contains(case);
            wrong.extend(((error < tolerance) != should_agree).then_some(name));
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}
