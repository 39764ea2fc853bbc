//! Deleting what was downloaded or converted.

use std::fs;
use std::path::Path;

use onecopy_testkit::checkpoint::Checkpoint;
use onecopy_testkit::hub::{Hub, MODEL, REPO, gguf, sha256, shards};

use crate::user::{fails, user};

#[test]
fn one_quant_goes_with_all_its_shards() {
    let hub = Hub::new([shards("Q4_K_M/tiny"), vec![("tiny-Q8_0.gguf".into(), gguf("other", 8))]].concat());
    let kept = user(&hub).pull("acme/tiny:Q8_0").unwrap();
    let before = hub.left();
    user(&hub).pull(REPO).unwrap();
    let bytes: usize = shards("").iter().map(|(_, bytes)| bytes.len()).sum();
    assert_eq!(user(&hub).remove("hf.co/ACME/tiny:latest").unwrap(), bytes as u64);
    assert_eq!(hub.left(), before);
    assert_eq!(fs::read(kept).unwrap(), gguf("other", 8));
    user(&hub).remove("acme/tiny:q8_0").unwrap();
    assert!(!hub.cache().exists());
}

#[test]
fn the_checkpoint_goes_with_its_last_conversion() {
    let hub = Checkpoint::llama().hub();
    let [first, second] = [REPO, "acme/tiny:F16"].map(|name| user(&hub).pull(name).unwrap());
    user(&hub).remove(REPO).unwrap();
    assert!(!Path::new(&first).exists() && Path::new(&second).exists() && hub.stored(".safetensors").len() == 1);
    fails(user(&hub).remove(REPO), "not found");
    user(&hub).remove("acme/tiny:f16").unwrap();
    assert!(hub.left().is_empty());
}

#[test]
fn a_conversion_under_way_keeps_its_checkpoint() {
    let hub = Checkpoint::llama().hub();
    user(&hub).pull(REPO).unwrap();
    let converting = fs::File::create(hub.home.path().join("onecopy/v1/models--acme--tiny/tiny-F16.lock")).unwrap();
    converting.lock().unwrap();
    fails(user(&hub).remove("acme/tiny:F16"), "is being converted");
    user(&hub).remove(REPO).unwrap();
    assert_eq!(hub.stored(".safetensors").len(), 1);
}

#[cfg(unix)]
#[test]
fn bytes_that_another_tool_has_linked_to_are_kept() {
    let hub = Hub::with_model();
    user(&hub).pull(REPO).unwrap();
    let theirs = hub.cache().join("snapshots").join("f".repeat(40)).join("renamed.gguf");
    fs::create_dir(theirs.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(format!("../../blobs/{}", sha256(&MODEL)), &theirs).unwrap();
    assert_eq!(user(&hub).remove(REPO).unwrap(), 0);
    assert!(fs::read(theirs).unwrap() == *MODEL);
}
