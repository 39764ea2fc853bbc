//! A trained model, fetched as the README says.

use std::path::Path;

use onecopy_testkit::tiny::gpu;

use crate::support::{onecopy, stdout};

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
