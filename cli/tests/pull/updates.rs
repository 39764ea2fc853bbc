//! Which new versions may take an old one's place.

use std::fs;

use onecopy_testkit::hub::{Files, Hub, REPO, model, model_with};
use onecopy_testkit::registry::{TINY_MANIFEST, push};

use super::process::{Processes, fails, succeeds};

fn templated(source: &str) -> Vec<u8> {
    model_with("llama", "tokenizer.chat_template", source)
}

/// The same weights in the repository and in the registry, where `more` layers go with them.
fn files(weights: &[u8], more: &[(&str, &[u8])]) -> Files {
    let mut files = Files::from([("tiny-Q4_K_M.gguf".into(), weights.to_vec())]);
    push(&mut files, TINY_MANIFEST, &[&[("model", weights)], more].concat());
    files
}

#[test]
fn what_cannot_chat_replaces_no_model_that_can_but_may_be_pulled_afresh() {
    let sound = templated("{{ messages[0].content }}");
    for (worse, names) in [
        (files(&templated("{% for m in messages %}"), &[]), &[REPO, "tiny"][..]),
        (files(&model("gemma4-assistant", "head"), &[]), &[REPO, "tiny"]),
        (files(&sound, &[("template", b"{{ if }}")]), &["tiny"]),
    ] {
        for name in names {
            let hub = Hub::new(files(&sound, &[]));
            let path = succeeds(&mut hub.pull(name));
            hub.publish(&"1".repeat(40), worse.clone());
            fails(&mut hub.pull(name), "remove the model first");
            assert!(fs::read(path).unwrap() == sound);
            assert!(hub.onecopy(&["rm", name]).output().unwrap().status.success());
            succeeds(&mut hub.pull(name));
        }
    }
}
