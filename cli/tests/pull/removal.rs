//! `onecopy rm`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::hub::{COMMIT, Hub, MODEL, REPO, fails, gguf, kill, sha256, succeeds};
use crate::registry::{self, TINY, listed};
use crate::shards::shards;

const NOTHING: [PathBuf; 0] = [];

#[track_caller]
fn remove(hub: &Hub, name: &str) -> String {
    succeeds(&mut hub.onecopy(&["rm", name]))
}

/// Every file but locks, which are empty.
pub fn left(hub: &Hub) -> Vec<PathBuf> {
    let mut files = hub.stored("");
    files.retain(|path| path.symlink_metadata().unwrap().len() > 0);
    files.sort();
    files
}

/// Puts `tiny` in Ollama's store.
pub fn give_to_ollama(hub: &Hub) {
    for (name, bytes) in registry::files() {
        match name.strip_prefix("sha256:") {
            Some(hex) => hub.write(&format!("blobs/sha256-{hex}"), bytes),
            None if name == TINY => hub.write("manifests/registry.ollama.ai/library/tiny/latest", bytes),
            None => continue,
        };
    }
}

#[test]
fn a_blob_goes_with_the_last_model_that_uses_it() {
    let hub = Hub::new(registry::files());
    let [path, _] = ["tiny", "tiny:Twin"].map(|name| succeeds(&mut hub.pull(name)));
    assert_eq!(remove(&hub, "TINY"), format!("removed TINY, which freed {} B", registry::PARAMETERS.len()));
    assert_eq!(listed(&hub), json!([["tiny:Twin", "cache"]]));
    assert!(fs::read(path).unwrap() == *MODEL);
    fails(&mut hub.onecopy(&["rm", "tiny"]), "model \"tiny\" not found");
    succeeds(&mut hub.pull("ollama.com/me/mine:1b"));
    succeeds(&mut hub.onecopy(&["rm", "tiny:twin", "me/mine:1b"]));
    assert_eq!(left(&hub), NOTHING);
}

#[test]
fn a_pull_under_way_is_left_alone_and_an_abandoned_one_can_go() {
    for (name, busy) in [("tiny", "is being pulled"), (REPO, "is being downloaded")] {
        let mut files = registry::files();
        files.insert("tiny-Q4_K_M.gguf".into(), MODEL.clone());
        registry::push(&mut files, "library/other/manifests/latest", &[("model", &gguf("other", 8))]);
        let hub = Hub::new(files);
        succeeds(&mut hub.pull("other"));
        let pulling = hub.stalled_pull(name);
        fails(&mut hub.onecopy(&["rm", name]), busy);
        remove(&hub, "other");
        kill(pulling);
        assert!(remove(&hub, name).ends_with("freed 29.30 KiB"));
        assert_eq!(left(&hub), NOTHING);
    }
}

/// Our part is gone if its hash was wrong, or if the user has cleared such files away.
#[test]
fn a_download_that_another_tool_finished_is_not_ours() {
    for keeps_our_part in [true, false] {
        let hub = Hub::new([("tiny-Q4_K_M.gguf", MODEL.clone())]);
        kill(hub.stalled_pull(REPO));
        hub.stored(".incomplete").iter().filter(|_| !keeps_our_part).for_each(|part| fs::remove_file(part).unwrap());
        // The system's clock for files ticks every few milliseconds.
        std::thread::sleep(std::time::Duration::from_millis(30));
        let theirs = hub.write(&format!("hub/models--acme--tiny/blobs/{}", sha256(&MODEL)), &*MODEL);
        let named = succeeds(&mut hub.pull(REPO));
        if keeps_our_part {
            assert!(remove(&hub, REPO).ends_with("freed 29.30 KiB"));
        }
        fails(&mut hub.onecopy(&["rm", REPO]), "by another program");
        assert!(theirs.exists() && fs::read(named).unwrap() == *MODEL && hub.stored(".incomplete").is_empty());
    }
}

#[test]
fn one_quant_goes_with_all_its_shards() {
    let hub = Hub::new([shards("Q4_K_M/tiny"), vec![("tiny-Q8_0.gguf".into(), gguf("other", 8))]].concat());
    let kept = succeeds(&mut hub.pull("acme/tiny:Q8_0"));
    let before = left(&hub);
    succeeds(&mut hub.pull(REPO));
    assert!(remove(&hub, "hf.co/ACME/tiny:latest").ends_with("freed 6.00 MiB"));
    assert_eq!(left(&hub), before);
    assert_eq!(fs::read(kept).unwrap(), gguf("other", 8));
    remove(&hub, "acme/tiny:q8_0");
    assert!(!hub.cache().exists());
}

#[test]
fn the_checkpoint_goes_with_its_last_conversion() {
    let hub = Checkpoint::llama().hub();
    let [first, second] = [REPO, "acme/tiny:F16"].map(|name| succeeds(&mut hub.pull(name)));
    remove(&hub, REPO);
    assert!(!Path::new(&first).exists() && Path::new(&second).exists() && hub.stored(".safetensors").len() == 1);
    fails(&mut hub.onecopy(&["rm", REPO]), "not found");
    remove(&hub, "acme/tiny:f16");
    assert_eq!(left(&hub), NOTHING);
}

#[test]
fn a_conversion_under_way_keeps_its_checkpoint() {
    let hub = Checkpoint::llama().hub();
    succeeds(&mut hub.pull(REPO));
    let converting = fs::File::create(hub.home.path().join("onecopy/v1/models--acme--tiny/tiny-F16.lock")).unwrap();
    converting.lock().unwrap();
    fails(&mut hub.onecopy(&["rm", "acme/tiny:F16"]), "is being converted");
    remove(&hub, REPO);
    assert_eq!(hub.stored(".safetensors").len(), 1);
}

#[test]
fn other_programs_models_are_refused() {
    let hub = Hub::new([("tiny-Q8_0.gguf", MODEL.clone())]);
    give_to_ollama(&hub);
    hub.write(".lmstudio/models/them/tiny/tiny-Q4_K_M.gguf", &*MODEL);
    hub.write(&format!("hub/models--acme--tiny/snapshots/{COMMIT}/tiny-Q4_K_M.gguf"), &*MODEL);
    // We only give a name to bytes that another tool fetched.
    hub.write(&format!("hub/models--acme--tiny/blobs/{}", sha256(&MODEL)), &*MODEL);
    succeeds(&mut hub.pull("acme/tiny:Q8_0"));
    let (file, before) = (hub.write("models/tiny.gguf", &*MODEL), left(&hub));
    for (name, expected) in [
        ("tiny", "is in Ollama's store; use `ollama rm`"),
        ("them/tiny", "is in LM Studio's folder"),
        (REPO, "by another program"),
        ("acme/tiny:Q8_0", "by another program"),
        ("models/tiny.gguf", "is a file"),
        ("acme/tiny:../../../../models/tiny.gguf", "not found"),
        ("./models/tiny.gguf", "not a path"),
        (file.to_str().unwrap(), "not a path"),
    ] {
        fails(&mut hub.onecopy(&["rm", name]), expected);
    }
    assert_eq!(left(&hub), before);
}

#[test]
fn our_copy_goes_even_where_ollamas_has_taken_its_name() {
    let hub = Hub::new(registry::files());
    let ours = succeeds(&mut hub.pull("tiny"));
    give_to_ollama(&hub);
    assert_eq!(listed(&hub), json!([[ours, "cache"], ["tiny:latest", "ollama"]]));
    let output = hub.onecopy(&["rm", "tiny"]).output().unwrap();
    assert!(output.status.success() && String::from_utf8(output.stderr).unwrap().contains("another copy remains"));
    assert_eq!(listed(&hub), json!([["tiny:latest", "ollama"]]));
}

#[cfg(unix)]
#[test]
fn bytes_that_another_tool_has_linked_to_are_kept() {
    let hub = Hub::new([("tiny-Q4_K_M.gguf", MODEL.clone())]);
    succeeds(&mut hub.pull(REPO));
    let theirs = hub.cache().join("snapshots").join("f".repeat(40)).join("renamed.gguf");
    fs::create_dir(theirs.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(format!("../../blobs/{}", sha256(&MODEL)), &theirs).unwrap();
    assert!(remove(&hub, REPO).ends_with("freed 0 B"));
    assert!(fs::read(theirs).unwrap() == *MODEL);
}
