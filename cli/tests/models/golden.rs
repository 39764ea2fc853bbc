//! Logits against those that `record_logits.py` took from llama.cpp, run in `f32` on the same weights.

use onecopy::Format::{F16, F32, Q4_K, Q5_0, Q6_K, Q8_0};
use onecopy_testkit::tiny::{TinyModel, VOCABULARY, gpu};
use serde_json::Value;

use crate::support::{Saved, onecopy, scratch, succeeds};

fn models() -> Vec<(&'static str, TinyModel)> {
    let factors: Vec<_> = (0..32).map(|pair| 1.0 + pair as f32 / 2.0).collect();
    let mut stretched = TinyModel::new("qwen2", F32, F16);
    stretched.metadata.set("qwen2.rope.scaling.type", "linear").set("qwen2.rope.scaling.factor", 4_f32);
    vec![
        ("golden-llama-f16", TinyModel::small().with_vector("rope_freqs.weight", &factors)),
        ("golden-llama-q4_k-q6_k", TinyModel::new("llama", Q4_K, Q6_K)),
        ("golden-qwen2-f32-stretched", stretched),
        ("golden-qwen2-q5_0-q8_0", TinyModel::new("qwen2", Q5_0, Q8_0)),
    ]
}

#[test]
fn logits_equal_llama_cpps() {
    let models: Vec<_> = models().into_iter().map(|(name, tiny)| (name, tiny.write(name))).collect();
    let recorded: Value = serde_json::from_str(include_str!("logits.json")).unwrap();
    let (prompt, saved, gpu) = (recorded["prompt"].as_str().unwrap(), scratch("golden.bin"), gpu());
    for (name, path) in models {
        let expected: Vec<f64> = serde_json::from_value(recorded["logits"][name].clone()).unwrap();
        // The CPU rounds activations to bytes where the weights are quantized. Otherwise only the cache is rounded.
        let on_cpu = if name.contains("-f") { 2e-3 } else { 4e-2 };
        for (device, batch, tolerance) in [("cpu", "512", on_cpu), (&gpu, "1", 2e-3), (&gpu, "512", 2e-3)] {
            let mut command =
                onecopy("run", &path, &[prompt, "--raw", "-n", "0", "--ctx", "256", "--matmul", "narrow"]);
            succeeds(command.args(["--device", device, "--batch", batch, "--save-logits"]).arg(&saved));
            let bytes = std::fs::read(&saved).unwrap();
            let got: Vec<_> = bytes.as_chunks().0.iter().map(|&bytes| f64::from(f32::from_le_bytes(bytes))).collect();
            let distance: f64 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (distance / expected.iter().map(|x| x * x).sum::<f64>()).sqrt();
            assert!(got.len() == VOCABULARY && error < tolerance, "{name} on {device} in batches of {batch}: {error}");
        }
    }
}
