//! Models in Ollama's registry, as files for the mock [`Hub`].

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::hub::{Files, Hub, MODEL, sha256};

pub const PARAMETERS: &[u8] = br#"{"num_ctx":300}"#;
pub const TINY_MANIFEST: &str = "library/tiny/manifests/latest";

pub fn add_blob(files: &mut Files, bytes: &[u8]) -> String {
    let digest = format!("sha256:{}", sha256(bytes));
    files.insert(digest.clone(), bytes.to_vec());
    digest
}

/// Adds a model as `ollama push` would, from each layer's kind and bytes, and gives its manifest.
pub fn push(files: &mut Files, place: &str, layers: &[(&str, &[u8])]) -> Value {
    let mut layer = |kind: String, bytes: &[u8]| json!({ "mediaType": kind, "digest": add_blob(files, bytes), "size": bytes.len() });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": layer("application/vnd.docker.container.image.v1+json".into(), b"{}"),
        "layers": Vec::from_iter(layers.iter().map(|(kind, bytes)| layer(format!("application/vnd.ollama.image.{kind}"), bytes))),
    });
    files.insert(place.into(), manifest.to_string().into());
    manifest
}

pub fn with_layers(layers: &[(&str, &[u8])]) -> Hub {
    let mut files = Files::new();
    push(&mut files, TINY_MANIFEST, layers);
    Hub::new(files)
}

/// `tiny`, and `tiny:Twin` and `me/mine:1b`, which share its weights.
pub fn files() -> Files {
    let mut files = Files::new();
    push(&mut files, TINY_MANIFEST, &[("model", &MODEL), ("params", PARAMETERS)]);
    push(&mut files, "library/tiny/manifests/Twin", &[("model", &MODEL), ("license", b"Share it.")]);
    push(&mut files, "me/mine/manifests/1b", &[("model", &MODEL)]);
    files
}

pub fn folder(hub: &Hub) -> PathBuf {
    hub.home.path().join("onecopy/registry/v1")
}

/// Puts `tiny` in Ollama's store.
pub fn give_to_ollama(hub: &Hub) {
    for (name, bytes) in files() {
        match name.strip_prefix("sha256:") {
            Some(hex) => hub.write(&format!("blobs/sha256-{hex}"), bytes),
            None if name == TINY_MANIFEST => hub.write("manifests/registry.ollama.ai/library/tiny/latest", bytes),
            None => continue,
        };
    }
}
