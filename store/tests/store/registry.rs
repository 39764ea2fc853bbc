//! Pulling from Ollama's registry.

use std::fs;

use onecopy_testkit::hub::{Files, Hub, MODEL, Reply, assert_whole, sha256, shard};
use onecopy_testkit::registry::{PARAMETERS, TINY_MANIFEST, add_blob, files, folder, push, with_layers};
use serde_json::{Value, json};

use crate::user::{fails, user};

#[test]
fn shards_are_previewed_by_their_headers_and_pulled_whole() {
    let shards = [2, 0, 1].map(shard);
    let hub = with_layers(&shards.each_ref().map(|bytes| ("model", &bytes[..])));
    let expected = (3, shards.iter().map(Vec::len).sum());
    assert_eq!(user(&hub).size("tiny"), expected);
    assert_eq!(hub.ranges(), ["bytes=0-1048575"; 3]);
    user(&hub).pull("tiny").unwrap();
    assert_eq!(hub.ranges(), [""; 3]);
    assert_eq!(user(&hub).size("tiny"), expected);
    assert!(hub.requests().is_empty());
}

#[test]
fn of_a_list_of_manifests_the_gguf_one_is_pulled() {
    let mut files = Files::new();
    let mut child = |runner: &str, layer: (&str, &[u8])| {
        let manifest = push(&mut files, TINY_MANIFEST, &[layer]).to_string();
        json!({ "runner": runner, "digest": add_blob(&mut files, manifest.as_bytes()) })
    };
    let list = json!({ "manifests": [child("mlx", ("tensor", b"x")), child("llamacpp", ("model", &MODEL))] });
    let nested = json!({ "manifests": [{ "digest": add_blob(&mut files, list.to_string().as_bytes()) }] });
    files.insert(TINY_MANIFEST.into(), list.to_string().into());
    files.insert("library/tiny/manifests/nested".into(), nested.to_string().into());
    let hub = Hub::new(files);
    assert_whole(&user(&hub).pull("tiny").unwrap());
    fails(user(&hub).pull("tiny:nested"), "leads to another list");
}

#[test]
fn a_template_is_pulled_with_the_configuration_that_says_whether_it_counts() {
    let hub = with_layers(&[("model", &MODEL), ("template", b"Q: {{ .Prompt }}")]);
    let preset = || user(&hub).preview("tiny").unwrap().preset;
    user(&hub).pull("tiny").unwrap();
    assert_eq!(preset().template.as_deref(), Some("Q: {{ .Prompt }}"));
    // The first release stored none.
    fs::remove_file(folder(&hub).join(format!("blobs/sha256-{}", sha256(b"{}")))).unwrap();
    assert!(preset().template.is_none() && preset().unused[0].ends_with("pull it again"));
    user(&hub).update("tiny").unwrap();
    assert!(preset().template.is_some());
}

#[test]
fn what_cannot_be_used_is_refused_before_the_weights_come() {
    for (layer, cause) in [
        (("adapter", &b"x"[..]), "adapter"),
        (("tensor", b"x"), "safetensors"),
        (("params", b"{"), "cannot read its parameters"),
        (("system", b"\xff"), "not UTF-8"),
    ] {
        let hub = with_layers(&[("model", &MODEL), layer]);
        fails(user(&hub).pull("tiny"), cause);
        assert!(hub.ranges().is_empty() && hub.stored("").is_empty());
    }
    fails(user(&with_layers(&[])).pull("tiny"), "no weights");
    fails(user(&with_layers(&[("model", &b"x"[..]); 1025])).pull("tiny"), "more than 1024 layers");
}

#[test]
fn a_manifest_is_not_trusted() {
    let mut files = Files::new();
    let honest = push(&mut files, TINY_MANIFEST, &[("model", &MODEL), ("license", b"x")]);
    let with = |layer: usize, key: &str, value: Value| {
        let mut manifest = honest.clone();
        manifest["layers"][layer][key] = value;
        manifest.to_string()
    };
    let hub = Hub::new(files);
    for (manifest, cause) in [
        (with(0, "digest", json!("sha256:../../../../out")), "for a digest"),
        (with(1, "digest", json!(format!("sha256:{}", "\x1b".repeat(64)))), "for a digest"),
        (with(0, "digest", json!(format!("sha256:{}", "A".repeat(64)))), "upper case"),
        (with(0, "size", Value::Null), "no size"),
        (with(0, "size", json!(-1)), "not a manifest"),
        (with(1, "size", json!(1_u64 << 40)), "license layer is larger than 16 MiB"),
        (r#"{"manifests":[]}"#.into(), "names none"),
        (r#"{"manifests":["#.repeat(100_000), "not a manifest"),
        ("<html>".into(), "not a manifest"),
        (format!("{honest}{}", " ".repeat(16 << 20)), "over 16 MiB"),
    ] {
        hub.tamper(move |_, reply| reply.body = manifest.clone().into());
        fails(user(&hub).pull("tiny"), cause);
        assert!(hub.requests().len() == 1 && hub.stored("").is_empty(), "{cause}");
    }
}

#[test]
fn wrong_bytes_never_become_a_model() {
    let hub = Hub::new(files());
    hub.tamper_once(|reply| reply.body[50_000] ^= 1);
    fails(user(&hub).pull("tiny"), "does not have the hash that the registry lists");
    hub.tamper_once(|reply| reply.body.push(0));
    fails(user(&hub).pull("tiny"), "does not have the size");
    hub.tamper(|request, reply| {
        if request.target.ends_with(&sha256(PARAMETERS)) {
            reply.body = br#"{"num_ctx":999}"#.into();
        }
    });
    fails(user(&hub).pull("tiny"), "does not have the hash");
    assert!(user(&hub).has_no_models() && fs::read_dir(folder(&hub).join("blobs")).unwrap().count() == 0);
}

#[test]
fn a_model_that_lost_a_file_is_mended_by_a_pull() {
    let hub = Hub::new(files());
    fs::remove_file(user(&hub).pull("tiny").unwrap()).unwrap();
    assert_whole(&user(&hub).pull("tiny").unwrap());
    fs::write(folder(&hub).join("manifests/registry.ollama.ai/library/tiny/latest"), "").unwrap();
    assert_whole(&user(&hub).pull("tiny").unwrap());
    fs::write(user(&hub).pull("tiny").unwrap(), vec![0; MODEL.len()]).unwrap();
    assert_whole(&user(&hub).update("tiny").unwrap());
    assert_eq!(hub.ranges().len(), 3);
}

#[test]
fn no_credentials_are_sent() {
    let hub = Hub::new(files());
    user(&hub).set("HF_TOKEN", "secret").pull("tiny").unwrap();
    let requests = hub.requests();
    assert!(requests.iter().any(|request| request.storage));
    assert!(requests.iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn refusals_say_what_to_do() {
    let hub = Hub::new(files());
    fails(
        user(&hub).pull("tiny:7b"),
        "no such file, and no model \"tiny:7b\" on this machine: tiny:7b was not found at",
    );
    for (status, expected) in [
        (401, "is private or does not exist at 127.0.0.1; if it is yours, `ollama pull tiny:latest`"),
        (412, "only to Ollama itself"),
        (418, "check ONECOPY_REGISTRY"),
    ] {
        hub.tamper(move |_, reply| *reply = Reply::new(status, &[], ""));
        fails(user(&hub).pull("tiny"), expected);
    }
}

#[test]
fn the_registry_is_asked_only_when_it_is_meant_and_allowed() {
    let hub = Hub::new(files());
    fails(user(&hub).set("HF_HUB_OFFLINE", "1").pull("tiny"), "since HF_HUB_OFFLINE is set");
    fails(user(&hub).set("ONECOPY_REGISTRY", "off").pull("tiny"), "since ONECOPY_REGISTRY is off");
    fails(user(&hub).set("ONECOPY_REGISTRY", "mirror").pull("tiny"), "ONECOPY_REGISTRY is not an address");
    // A name's host is never contacted, even where it is the registry's own.
    fails(user(&hub).pull(&format!("{}/library/tiny", hub.url.strip_prefix("http://").unwrap())), "no such file");
    assert!(hub.requests().is_empty());

    fails(user(&hub).pull("me/mine:1b"), "for a model in Ollama's registry, write ollama.com/me/mine:1b");
    assert!(hub.requests().iter().all(|request| !request.target.starts_with("/v2")));
}
