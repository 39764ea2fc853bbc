//! Trained models, fetched as the README says.

use std::path::Path;

use onecopy::{Model, Options};
use onecopy_testkit::tiny::gpu;

use crate::support::{onecopy, stdout, write};

#[test]
#[ignore = "downloads 270 MB from huggingface.co"]
fn smollm2_says_what_it_says_in_llama_cpp() {
    let model = Path::new("HuggingFaceTB/SmolLM2-135M-Instruct:F16");
    for device in ["cpu", &gpu()] {
        let greedy = ["--temp", "0", "-n", "16", "--device", device];
        // From `llama-completion --temp 0 -n 16` on the same file, with and without its template.
        let answer = stdout(onecopy("run", model, &["Why is the sky blue?"]).args(greedy));
        assert_eq!(answer, "The sky is blue because of a process called Rayleigh scattering. This is the\n");
        let continued = stdout(onecopy("run", model, &["The capital of France is", "--raw"]).args(greedy));
        assert_eq!(continued, " Paris. Paris is the largest city in France and the capital of the French department\n");
    }
}

#[test]
#[ignore = "downloads 510 MB from huggingface.co"]
fn smolvlm_reads_a_sign() {
    let (model, sign) = (Path::new("HuggingFaceTB/SmolVLM-256M-Instruct"), write("bakery.png", super::images::SIGN));
    let flags = ["What does the sign say?", "--temp", "0", "-n", "16", "--image-max-tokens", "64", "--image"];
    let answer = stdout(onecopy("run", model, &flags).arg(sign));
    assert!(answer.to_lowercase().contains("bakery"), "{answer}");
}

const TEXTS: [&str; 3] = [
    "Berlin has 3,520,031 registered inhabitants.",
    "Berlin is well known for its museums.",
    "Le café naïve coûte 3 € à Zürich",
];

/// The checkpoint of this name, converted, on the CPU and on the GPU.
fn converted(name: &str) -> [Model; 2] {
    let path = stdout(&mut onecopy("pull", Path::new(&format!("{name}:F16")), &[]));
    ["cpu", &gpu()].map(|device| Model::open(path.trim_end(), &Options::on(device).unwrap()).unwrap())
}

#[test]
#[ignore = "downloads 90 MB from huggingface.co"]
fn minilm_embeds_as_in_sentence_transformers() {
    // From `SentenceTransformer(name).encode(TEXTS)[:, :6]`.
    let expected = [
        [0.0729, -0.0783, -0.0295, 0.0086, -0.105, 0.048],
        [0.0333, 0.0773, -0.0535, 0.0682, -0.0254, 0.1086],
        [0.0069, 0.0383, 0.0111, -0.0092, 0.0459, 0.0264],
    ];
    for model in converted("sentence-transformers/all-MiniLM-L6-v2") {
        let tokens = TEXTS.map(|text| model.tokenizer().unwrap().encode_for_embedding(text));
        for (got, expected) in model.embed_all(tokens, model.pooling().unwrap()).unwrap().iter().zip(expected) {
            let length = got.iter().map(|value| value * value).sum::<f32>().sqrt();
            assert!(got.iter().zip(expected).all(|(got, expected)| (got / length - expected).abs() < 5e-4), "{got:?}");
        }
    }
}

#[test]
#[ignore = "downloads 90 MB from huggingface.co"]
fn minilm_ranks_as_in_sentence_transformers() {
    // From `CrossEncoder(name).predict`.
    let expected = [8.4846, -4.3201, -11.1915];
    for model in converted("cross-encoder/ms-marco-MiniLM-L6-v2") {
        let got = model.rerank("How many people live in Berlin?", &TEXTS).unwrap();
        assert!(got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 0.02), "{got:?}");
    }
}
