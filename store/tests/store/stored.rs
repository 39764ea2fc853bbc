//! What the first release stored is still found, read whole and removed. Its names, texts and hashes were recorded by
//! running that release against the same mock.

use std::fs;
use std::sync::LazyLock;

use onecopy_testkit::checkpoint::Checkpoint;
use onecopy_testkit::hub::{COMMIT, Hub, REPO, gguf, sha256};
use onecopy_testkit::registry::PARAMETERS;

use crate::user::{fails, user};

static MODEL: LazyLock<Vec<u8>> = LazyLock::new(|| gguf("tiny", 25_000));
const MODEL_HASH: &str = "6f22c03a16b58c532d62481ff9dd42f17a01385b1c0d74d3bb6566d9da94c121";
const PARAMETERS_HASH: &str = "20b463e33d91439de0d03ec2556b2a47a0dd18cffb43e8411f7499ac9bd21c52";
const MANIFEST: &str = r#"{"schemaVersion":2,"mediaType":"application/vnd.docker.distribution.manifest.v2+json","config":{"mediaType":"application/vnd.docker.container.image.v1+json","digest":"sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a","size":2},"layers":[{"mediaType":"application/vnd.ollama.image.model","digest":"sha256:6f22c03a16b58c532d62481ff9dd42f17a01385b1c0d74d3bb6566d9da94c121","size":100160},{"mediaType":"application/vnd.ollama.image.params","digest":"sha256:20b463e33d91439de0d03ec2556b2a47a0dd18cffb43e8411f7499ac9bd21c52","size":15}]}"#;

#[track_caller]
fn assert_whole(path: &str) {
    assert_eq!(sha256(&fs::read(path).unwrap()), MODEL_HASH);
}

/// A hub that has nothing, so that only what is stored can be found.
fn empty_hub() -> Hub {
    Hub::new(None::<(String, _)>)
}

/// The receipt is older than the file, as it was written when the download began.
fn with_download() -> Hub {
    let (hub, repo) = (empty_hub(), "hub/models--acme--tiny");
    let receipt = hub.write(&format!("{repo}/.onecopy-v1/{COMMIT}/tiny-Q4_K_M.gguf.fetched"), MODEL_HASH);
    fs::File::options().write(true).open(receipt).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    hub.write(&format!("{repo}/refs/main"), COMMIT);
    let blob = hub.write(&format!("{repo}/blobs/{MODEL_HASH}"), &*MODEL);
    let named = hub.write(&format!("{repo}/snapshots/{COMMIT}/tiny-Q4_K_M.gguf"), "");
    fs::remove_file(&named).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(format!("../../blobs/{MODEL_HASH}"), &named).unwrap();
    if !cfg!(unix) {
        fs::hard_link(blob, named).unwrap();
    }
    hub
}

#[test]
fn a_download_with_a_receipt_of_version_1_is_ours() {
    let hub = with_download();
    assert_whole(&user(&hub).set("HF_HUB_OFFLINE", "1").pull(REPO).unwrap());
    assert!(user(&hub).remove(REPO).unwrap() == MODEL.len() as u64 && hub.left().is_empty());

    // With our part still beside it, the file was finished by another tool.
    let hub = with_download();
    hub.write(&format!("hub/models--acme--tiny/blobs/{MODEL_HASH}.onecopy.incomplete"), &MODEL[..10]);
    assert_eq!(user(&hub).remove(REPO).unwrap(), 10);
    fails(user(&hub).remove(REPO), "by another program");
    assert_whole(&user(&hub).set("HF_HUB_OFFLINE", "1").pull(REPO).unwrap());
}

#[test]
fn a_download_with_a_receipt_of_version_1_is_updated() {
    let hub = with_download();
    hub.publish(&"f".repeat(40), [("tiny-Q4_K_M.gguf", gguf("newer", 8))]);
    assert_eq!(fs::read(user(&hub).update(REPO).unwrap()).unwrap(), gguf("newer", 8));
    assert!(hub.stored(MODEL_HASH).is_empty());
}

#[test]
fn a_registry_store_of_version_1_has_its_models_and_their_settings() {
    let hub = empty_hub();
    hub.write("onecopy/registry/v1/manifests/registry.ollama.ai/library/tiny/latest", MANIFEST);
    hub.write(&format!("onecopy/registry/v1/blobs/sha256-{MODEL_HASH}"), &*MODEL);
    hub.write(&format!("onecopy/registry/v1/blobs/sha256-{PARAMETERS_HASH}"), PARAMETERS);
    assert_eq!(user(&hub).preview("tiny").unwrap().preset.context, Some(300));
    user(&hub).remove("tiny").unwrap();
    assert!(hub.left().is_empty());
}

/// The files are made anew, since they are weights, and their hashes show that they are the same.
#[test]
fn a_conversion_of_version_1_is_found() {
    for (checkpoint, quant, hash) in [
        (Checkpoint::llama(), "F16", "eb2aa188724d1cb2852fd5930ac13e0473482c63e73b0dfd3cb852624e1d906e"),
        (Checkpoint::llama(), "Q8_0", "2b8960e3a27b0f444b1f93b63599e7d42ad66c8d18cba1e14e96f16f364eb701"),
        (Checkpoint::qwen2(), "Q8_0", "f84486dcaa59dbbce824e1bce8847724a3fb9447220d67443d2b64845de37555"),
    ] {
        let (source, hub, name) = (checkpoint.hub(), empty_hub(), format!("{REPO}:{quant}"));
        let bytes = fs::read(user(&source).pull(&name).unwrap()).unwrap();
        assert_eq!(sha256(&bytes), hash);
        hub.write(&format!("onecopy/v1/models--acme--tiny/tiny-{quant}.gguf"), bytes);
        assert!(user(&hub).size(&name).0 == checkpoint.shapes.len());
        user(&hub).remove(&name).unwrap();
        assert!(hub.left().is_empty());
    }
}
