//! `/api/create`, `/api/copy` and `/api/blobs`.

use onecopy_testkit::client::{Answer, user};
use onecopy_testkit::home::{Home, LIBRARY};
use onecopy_testkit::hub::sha256;
use onecopy_testkit::scripted::saying;
use onecopy_testkit::tiny::{TINY, TinyModel, shards};
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

fn upload(server: &Server, bytes: &[u8]) -> (u16, String) {
    let digest = format!("sha256:{}", sha256(bytes));
    (server.send("POST", &format!("/api/blobs/{digest}"), &[], bytes).status, digest)
}

fn create(server: &Server, mut fields: Value) -> Answer {
    fields["stream"] = false.into();
    server.post("/api/create", fields)
}

fn delete(server: &Server, name: &str) -> Answer {
    server.send("DELETE", "/api/delete", &[], json!({ "model": name }).to_string().as_bytes())
}

#[test]
fn copies_share_one_loaded_model_and_nothing_is_written_to_ollamas_store() {
    let server = Server::with(&[("tiny", &saying(&["One", " two"]))], as_usual);
    let answer = |model: &str| server.ask("/api/chat", json!({ "model": model, "messages": user("Q") }));
    let (plain, before) = (answer("tiny"), server.home.state());
    let lines = server.post(
        "/api/create",
        json!({ "model": "me/brief", "from": "tiny", "system": "z".repeat(100), "parameters": { "stop": [" two"] } }),
    );
    assert_eq!(lines.lines().last(), Some(&json!({ "status": "success" })));
    assert_eq!(server.post("/api/copy", json!({ "source": "me/brief", "destination": "terse" })).status, 200);
    assert_eq!(delete(&server, "me/brief").status, 200);

    let terse = answer("terse");
    assert_eq!([&plain["message"]["content"], &terse["message"]["content"]], ["One two", "One"]);
    assert!(terse["prompt_eval_count"].as_u64() > plain["prompt_eval_count"].as_u64().map(|count| count + 100));
    assert_eq!((server.loaded().len(), server.metric("model_loads")), (1, 1.0));
    let ollamas = |state: Vec<String>| Vec::from_iter(state.into_iter().filter(|line| line.contains("/.ollama")));
    assert_eq!(ollamas(server.home.state()), ollamas(before));

    std::fs::remove_dir_all(server.home.path(".ollama")).unwrap();
    assert_eq!(answer("terse")["message"]["content"], "One");
}

#[test]
fn a_created_model_hides_ollamas_of_the_same_name_until_it_is_deleted() {
    let server = Server::tiny(as_usual);
    create(&server, json!({ "model": "tiny", "from": "tiny", "system": "New", "license": ["MIT"] })).json();
    let shown = || server.post("/api/show", json!({ "model": "tiny" })).json();
    assert_eq!(
        [&shown()["system"], &shown()["license"], &shown()["modelfile"]],
        ["New", "MIT", "FROM tiny:latest\nSYSTEM New\n"]
    );
    assert_eq!(server.get("/api/tags").json()["models"].as_array().unwrap().len(), 1);
    assert_eq!(delete(&server, "tiny").status, 200);
    assert!(shown()["system"].is_null());
}

#[test]
fn uploaded_shards_make_a_model_and_a_known_file_is_not_stored_again() {
    let server = Server::tiny(as_usual);
    let before = server.home.state();
    let (status, known) = upload(&server, &TINY);
    assert_eq!((status, server.home.state()), (200, before));
    let has = |digest: &str| server.send("HEAD", &format!("/api/blobs/{digest}"), &[], b"").status;
    assert_eq!([has(&known), has(&format!("sha256:{}", "0".repeat(64))), has("..%2F..%2Fa")], [200, 404, 400]);

    let [(first_status, first), (_, second)] = shards(TinyModel::small()).map(|shard| upload(&server, &shard));
    assert_eq!((first_status, has(&first)), (201, 200));
    create(&server, json!({ "model": "half", "files": { "a.gguf": first } })).fails(400, "shard");
    create(&server, json!({ "model": "whole", "files": { "../b.gguf": first, "/a.gguf": second } })).json();
    let answer =
        |model: &str| server.ask("/api/generate", json!({ "model": model, "prompt": "Hi" }))["response"].take();
    assert_eq!(answer("whole"), answer("tiny"));
    assert_eq!(std::fs::read_dir(server.home.path("hf/onecopy/created/v1/uploads")).unwrap().count(), 0);

    server.send("POST", &format!("/api/blobs/sha256:{}", "0".repeat(64)), &[], b"GGUF").fails(400, "digest mismatch");
    assert_eq!(std::fs::read_dir(server.home.path("hf/onecopy/created/v1/uploads")).unwrap().count(), 0);
}

#[test]
fn a_client_names_no_path_and_replaces_no_model_of_the_operators() {
    let home = Home::with(&[("tiny", &TINY)]);
    let path = home.write("own.gguf", &*TINY);
    let mut planted = home.manifest(&[("model", b"")]);
    planted["layers"][0]["onecopy.path"] = json!(path);
    home.name(&format!("{LIBRARY}/planted/latest"), &planted);
    let server = Server::at(home, |setup| setup.offered = vec![("own", "own.gguf")]);
    let (_, text) = upload(&server, b"text");
    for (fields, status, words) in [
        (json!({ "model": "a", "from": path }), 400, "not a path"),
        (json!({ "model": "a", "files": { "a.gguf": path } }), 400, "invalid digest"),
        (json!({ "model": "a", "modelfile": format!("FROM {}", path.display()) }), 400, "modelfile is not supported"),
        (json!({ "model": "a", "from": "planted" }), 500, "planted"),
        (json!({ "model": "../a", "from": "tiny" }), 400, "invalid model name"),
        (json!({ "model": "OWN:latest", "from": "tiny" }), 403, "command line"),
        (json!({ "model": "a" }), 400, "either from"),
        (json!({ "model": "a", "files": { "a.gguf": text } }), 400, "a.gguf"),
        (json!({ "model": "a", "files": { "model.safetensors": text } }), 400, "only of GGUF"),
        (json!({ "model": "a", "files": { "a.gguf": format!("sha256:{}", "1".repeat(64)) } }), 400, "is not here"),
        (json!({ "model": "a", "from": "tiny", "quantize": "q4_K_M" }), 400, "quantize"),
        (json!({ "model": "a", "from": "tiny", "template": "{{ if }" }), 400, "TEMPLATE"),
    ] {
        create(&server, fields).fails(status, words);
    }
    server.post("/api/copy", json!({ "source": "absent", "destination": "a" })).fails(404, "absent");
    // A copy of the operator's model is the client's to delete.
    assert_eq!(server.post("/api/copy", json!({ "source": "own", "destination": "a" })).status, 200);
    assert_eq!([delete(&server, "a").status, delete(&server, "own").status], [200, 403]);
}
