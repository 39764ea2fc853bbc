//! When models are loaded and unloaded.

use onecopy::Format;
use onecopy::diagnostics::Shape;
use onecopy_testkit::client::{endless, eventually, merged, rest_of};
use onecopy_testkit::home::Home;
use onecopy_testkit::scripted::{repeating, saying};
use onecopy_testkit::tiny::{TINY, TinyModel, gpu};
use serde_json::{Value, json};

use crate::running::{Server, as_usual, logs};

fn load(server: &Server, model: &str, fields: Value) -> Value {
    server.post("/api/generate", merged(json!({ "model": model }), fields)).json()["done_reason"].take()
}

#[test]
fn a_model_stays_for_as_long_as_it_is_asked_to() {
    let server = Server::tiny(as_usual);
    assert!(server.loaded().is_empty());
    assert_eq!(load(&server, "tiny", json!({ "keep_alive": -1 })), "load");
    let listed = server.get("/api/ps").json()["models"][0].take();
    assert_eq!((&listed["model"], &listed["size_vram"]), (&json!("tiny:latest"), &json!(0)));
    assert_eq!(listed["devices"], json!([{ "name": "CPU", "kind": null, "layers": 2 }]));
    assert!(listed["size"].as_u64().unwrap() > TINY.len() as u64 && listed["expires_at"].as_str().unwrap() > "2100");
    assert_eq!(listed["digest"], server.get("/api/tags").json()["models"][0]["digest"]);

    assert_eq!(load(&server, "tiny:latest", json!({ "keep_alive": "0" })), "unload");
    assert!(server.loaded().is_empty());
    for keep_alive in [json!(0), json!("200ms")] {
        assert_eq!(server.ask("/api/generate", json!({ "prompt": "a", "keep_alive": keep_alive }))["eval_count"], 12);
        eventually("it is unloaded", || server.loaded().is_empty());
    }
    assert_eq!(server.metric("model_loads"), 3.0);
    server.post("/api/generate", json!({ "model": "other", "keep_alive": 0 })).fails(404, "not found");
}

#[test]
fn the_least_recently_used_makes_room() {
    let [a, b, c] = ["a", "b", "c"].map(|word| saying(&[word]));
    let server = Server::with(&[("a", &a), ("b", &b), ("c", &c)], |setup| setup.settings.max_loaded_models = 2);
    ["a", "b", "a", "c"].into_iter().for_each(|model| drop(load(&server, model, json!({}))));
    assert_eq!(server.loaded(), ["a:latest", "c:latest"]);
}

#[test]
fn a_busy_model_is_unloaded_only_when_its_requests_are_done() {
    let server = Server::with(&[("endless", &repeating("x")), ("b", &saying(&["Hi"]))], |setup| {
        setup.settings.max_loaded_models = 1
    });
    let busy = server.begin("/api/generate", endless());
    server.reaches("model_running", 1);
    assert_eq!(load(&server, "endless", json!({ "keep_alive": 0 })), "unload");
    let waiting = server.begin("/api/generate", json!({ "model": "b", "prompt": "a", "stream": false }));
    logs("endless:latest makes room for b:latest");
    assert_eq!((server.loaded(), server.metric("model_running")), (vec!["endless:latest".into()], 1.0));
    drop(busy);
    assert!(rest_of(waiting).contains(r#""response":"Hi""#));
    assert_eq!(server.loaded(), ["b:latest"]);
}

#[test]
fn a_changed_model_is_loaded_again_and_a_broken_one_unloads_nothing() {
    let mut unknown = TinyModel::small();
    unknown.metadata.set("general.architecture", "mamba");
    let server = Server::at(Home::with(&[("odd", &unknown.bytes())]), |setup| setup.settings.max_loaded_models = 1);
    for word in ["old", "newer"] {
        server.home.create("tiny/latest", &[("model", &saying(&[word]))]);
        assert_eq!(server.ask("/api/generate", json!({ "prompt": "a" }))["response"], word);
    }
    server.post("/api/generate", json!({ "model": "odd" })).fails(400, "mamba");
    assert_eq!(server.loaded(), ["tiny:latest"]);
}

#[test]
fn names_for_one_file_share_one_copy_and_keep_their_own_settings() {
    let home = Home::with(&[("tiny", &TINY)]);
    home.create("terse/latest", &[("model", &TINY), ("system", b"S"), ("params", br#"{"num_predict":2}"#)]);
    let server = Server::at(home, as_usual);
    let counts = |model| {
        let answer =
            server.ask("/api/generate", json!({ "model": model, "prompt": "a", "options": { "num_predict": null } }));
        [answer["prompt_eval_count"].as_u64().unwrap(), answer["eval_count"].as_u64().unwrap()]
    };
    let plain = server.ask("/api/generate", json!({ "prompt": "a" }))["prompt_eval_count"].as_u64().unwrap();
    assert_eq!(counts("terse"), [plain + "[system]S".len() as u64, 2]);
    assert_eq!((server.loaded(), server.metric("model_loads")), (vec!["terse:latest".into()], 1.0));
    assert_eq!(server.ask("/api/generate", json!({ "prompt": "a" }))["prompt_eval_count"], plain);
    load(&server, "terse", json!({ "keep_alive": 0 }));
    assert!(server.loaded().is_empty());
}

#[test]
fn a_stored_context_comes_before_ollamas_variable() {
    let home = Home::with(&[("plain", &saying(&["a"]))]);
    home.create("tiny/latest", &[("model", &TINY), ("params", br#"{"num_ctx":64}"#)]);
    let server = Server::at(home, |setup| drop(setup.variables.insert("OLLAMA_CONTEXT_LENGTH", "128".into())));
    ["tiny", "plain"].into_iter().for_each(|model| drop(load(&server, model, json!({}))));
    let listed = server.get("/api/ps").json();
    assert_eq!([0, 1].map(|index| &listed["models"][index]["context_length"]), [64, 128]);
}

#[test]
fn a_request_that_could_never_fit_unloads_nothing() {
    // A megabyte of cache for each of four million positions.
    let mut shape = Shape::LLAMA_1B;
    (shape.layers, shape.width, shape.hidden, shape.heads, shape.kv_heads) = (16, 32, 32, 32, 32);
    (shape.head_size, shape.format, shape.richer_format) = (512, Format::Q4_0, Format::Q4_0);
    let mut huge = TinyModel::of(&shape);
    huge.metadata.set("llama.context_length", 1_u32 << 22);
    let (home, huge) = (Home::with(&[("tiny", &TINY)]), huge.bytes());
    home.create("short/latest", &[("model", &huge), ("params", br#"{"num_ctx":32}"#)]);
    home.create("long/latest", &[("model", &huge), ("params", br#"{"num_ctx":4194304}"#)]);
    let server = Server::at(home, as_usual);
    ["tiny", "short"].into_iter().for_each(|model| drop(load(&server, model, json!({}))));
    server.post("/api/generate", json!({ "model": "long" })).fails(400, "not fit");
    assert_eq!(server.loaded(), ["tiny:latest", "short:latest"]);
}

#[test]
fn an_eviction_ends_when_its_client_leaves() {
    let server =
        Server::with(&[("endless", &repeating("x")), ("tiny", &TINY)], |setup| setup.settings.max_loaded_models = 1);
    let _busy = server.begin("/api/generate", endless());
    server.reaches("model_running", 1);
    let other = server.begin("/api/generate", json!({ "model": "tiny" }));
    logs("endless:latest makes room for tiny:latest");
    drop(other);
    server.reaches("requests_in_progress", 1);
    assert_eq!(server.ask("/api/generate", endless())["eval_count"], 12);
    assert_eq!((server.metric("model_loads"), server.metric("model_running")), (1.0, 1.0));
}

#[test]
fn a_reload_that_waits_holds_up_no_other_model() {
    let models = [("endless", &repeating("a")[..]), ("idle", &saying(&["a"])), ("tiny", &TINY)];
    let server = Server::with(&models, |setup| {
        (setup.settings.max_loaded_models, setup.options.gpus) = (2, onecopy::Options::on(&gpu()).unwrap().gpus);
    });
    load(&server, "idle", json!({}));
    let busy = server.begin("/api/generate", endless());
    server.reaches("model_running", 1);
    let reload = server.begin("/api/generate", json!({ "model": "endless", "options": { "num_gpu": 1 } }));
    server.reaches("requests_in_progress", 2);
    assert_eq!(server.ask("/api/generate", json!({ "prompt": "a" }))["eval_count"], 12);
    drop(busy);
    assert!(rest_of(reload).contains(r#""done_reason":"load""#));
}

/// Each change keeps the file's length and its time of modification.
#[cfg(unix)]
#[test]
fn a_change_to_any_shard_gives_an_error_or_a_reload() {
    let (home, parts) = (Home::with(&[]), onecopy_testkit::tiny::shards(TinyModel::small()));
    let paths = [0, 1].map(|at| home.write(&format!("m-0000{}-of-00002.gguf", at + 1), &parts[at]));
    let looping = home.write("endless.gguf", repeating("a"));
    let overwrite = |path: &std::path::Path| {
        let (bytes, modified) = (std::fs::read(path).unwrap(), path.metadata().unwrap().modified().unwrap());
        let mut file = std::fs::File::options().write(true).open(path).unwrap();
        std::io::Write::write_all(&mut file, &bytes).and_then(|()| file.set_modified(modified)).unwrap();
    };
    let server =
        Server::at(home, |setup| setup.offered = vec![("tiny", "m-00001-of-00002.gguf"), ("endless", "endless.gguf")]);
    for (loads, changed) in [(1.0, None), (1.0, None), (2.0, Some(&paths[1])), (3.0, Some(&paths[0]))] {
        changed.inspect(|path| overwrite(path));
        server.ask("/api/generate", json!({ "prompt": "a" }));
        assert_eq!((server.metric("model_loads"), server.loaded().len()), (loads, 1));
    }

    // The CPU reads each token's embedding from the file.
    let answering = server.begin("/api/generate", endless());
    server.reaches("model_running", 1);
    overwrite(&looping);
    assert!(rest_of(answering).contains("endless.gguf changed while it was in use"));
}

#[cfg(unix)]
#[test]
fn a_model_whose_file_is_gone_can_be_unloaded() {
    let home = Home::with(&[("stored", &saying(&["a"]))]);
    home.write("tiny.gguf", &*TINY);
    let server = Server::at(home, |setup| setup.offered = vec![("tiny", "tiny.gguf")]);
    assert_eq!(["tiny", "stored"].map(|name| load(&server, name, json!({ "keep_alive": -1 }))), ["load"; 2]);
    std::fs::remove_file(server.home.path("tiny.gguf")).unwrap();
    std::fs::remove_dir_all(server.home.path(".ollama")).unwrap();
    assert_eq!(["TINY:latest", "stored"].map(|name| load(&server, name, json!({ "keep_alive": 0 }))), ["unload"; 2]);
    assert!(server.loaded().is_empty());
}

#[test]
fn what_is_on_the_gpu_is_reported() {
    let server = Server::tiny(|setup| {
        setup.options = onecopy::Options::on(&gpu()).unwrap();
        (setup.options.context, setup.options.tune) = (Some(64), false);
    });
    let sizes = |layers: i32| {
        load(&server, "tiny", json!({ "options": { "num_gpu": layers } }));
        let listed = server.get("/api/ps").json();
        ["size_vram", "size"].map(|name| listed["models"][0][name].as_u64().unwrap() as usize)
    };
    let [whole, split, none] = [-1, 1, 0].map(sizes);
    assert!(whole[0] == whole[1] && whole[0] > TINY.len() * 9 / 10, "{whole:?}");
    assert!((1..whole[0]).contains(&split[0]) && split[0] < split[1] && none[0] == 0, "{split:?} {none:?}");
}
