//! What the flags and the arguments do, and what is refused at the start.

use std::net::TcpListener;

use onecopy_testkit::client::{eventually, rest_of};
use onecopy_testkit::home::Home;
use onecopy_testkit::scripted::saying;
use onecopy_testkit::seeing;
use onecopy_testkit::tiny::{TINY, gpu};
use serde_json::json;

use super::process::{Server, command};
use crate::support::{AtHome, ends_with_status, fails, stdout};

#[test]
fn an_answer_is_what_run_prints() {
    let server = Server::tiny(&[]);
    let printed = stdout(&mut server.home.onecopy(&["run", "tiny", "Hello", "--temp", "0", "-n", "12"]));
    let answer = server.ask("/api/generate", json!({ "prompt": "Hello" }));
    assert_eq!(answer["response"].as_str().unwrap().trim_end(), printed.trim_end());
}

#[test]
fn llama_servers_line_serves_and_ps_and_stop_reach_it() {
    let home = Home::with(&[("tiny", &TINY)]);
    home.write("m.gguf", saying(&["One", " two"]));
    let line = "-m m.gguf -a me/own -ngl 99 -np -1 -c 512 --jinja --metrics --temp 0 -n 1 --api-key k";
    let server = Server::at(home, &Vec::from_iter(line.split(' ')));
    let answer =
        server.send("POST", "/v1/completions", &[("Authorization", "Bearer k")], br#"{"prompt": "Hi"}"#).json();
    assert_eq!([&answer["model"], &answer["choices"][0]["text"]], ["me/own:latest", "One"]);

    let ask = |words: &[&str]| {
        let mut command = server.home.onecopy(words);
        command.env("OLLAMA_HOST", &server.address).env("ONECOPY_API_KEY", "k");
        command
    };
    let listed = stdout(&mut ask(&["ps"]));
    assert!(["me/own:latest", "100% CPU", "512", "5 minutes"].iter().all(|part| listed.contains(part)), "{listed}");
    fails(&mut ask(&["stop", "absent"]), &["absent", "not found"]);
    fails(&mut ask(&["ps", "--api-key", "x"]), &["API key is wrong"]);
    stdout(&mut ask(&["stop", "me/own"]));
    assert_eq!(stdout(&mut ask(&["ps"])).lines().count(), 1);
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    fails(&mut ask(&["ps", "--port", &closed]), &["no server answers", &closed]);
}

#[test]
fn the_flags_of_access_reach_the_server() {
    let server = Server::tiny(&["--api-key", "k", "--origins", "https://page.example", "--host-names", "llm.example"]);
    let status = |path, header| server.send("GET", path, &[header], b"").status;
    assert_eq!(["Bearer k", "Bearer x"].map(|key| status("/api/ps", ("Authorization", key))), [200, 401]);
    assert_eq!(["https://page.example", "https://llm.example"].map(|page| status("/", ("Origin", page))), [200, 403]);
    assert_eq!(["llm.example", "page.example"].map(|name| status("/", ("Host", name))), [200, 403]);
}

#[test]
fn the_flags_of_limits_and_placement_reach_the_server() {
    let flags = "--parallel 2 --max-queue 5 --max-loaded-models 1 --client-timeout 1 --ctx 96 --device";
    let flags = format!("{flags} {}", gpu());
    let server = Server::with(&[("tiny", &TINY), ("other", &saying(&["a"]))], &Vec::from_iter(flags.splitn(12, ' ')));
    assert_eq!(server.metric("requests_limit"), 7.0);
    ["other", "tiny"].iter().for_each(|model| drop(server.ask("/api/generate", json!({ "model": model }))));
    let loaded = server.get("/api/ps").json()["models"].take();
    assert!(server.loaded() == ["tiny:latest"] && loaded[0]["context_length"] == 96 && loaded[0]["size_vram"] != 0);
    let unfinished = server.connect("POST /api/chat HTTP/1.1\r\nContent-Length: 9\r\n\r\n{");
    assert!(rest_of(unfinished).contains("within 1 s"));

    let server = Server::tiny(&["--keep-alive", "0", "--parallel", "0"]);
    assert_eq!(server.metric("requests_limit"), 516.0);
    server.ask("/api/generate", json!({}));
    eventually("it is unloaded", || server.loaded().is_empty());
}

#[test]
fn ollamas_variables_may_have_spaces_and_quotes_around_them() {
    let home = Home::with(&[("tiny", &TINY)]);
    let mut command = command(&home, &[]);
    command.env("OLLAMA_MODELS", format!("\"{}\" ", home.path(".ollama/models").display())).envs([
        ("OLLAMA_HOST", "'127.0.0.1:0'"),
        ("OLLAMA_NUM_PARALLEL", "\"2\""),
        ("OLLAMA_MAX_QUEUE", " 5\r"),
        ("OLLAMA_MAX_LOADED_MODELS", "\"\""),
        ("OLLAMA_KEEP_ALIVE", "'-1' "),
        ("OLLAMA_CONTEXT_LENGTH", "\"96\""),
        ("OLLAMA_ORIGINS", "\"https://a.example,https://b.example\""),
    ]);
    let server = Server::of(home, command);
    assert_eq!(server.metric("requests_limit"), 7.0);
    server.ask("/api/generate", json!({}));
    assert_eq!(server.get("/api/ps").json()["models"][0]["context_length"], 96);
    for page in ["https://a.example", "https://b.example"] {
        assert_eq!(server.send("GET", "/", &[("Origin", page)], b"").status, 200);
    }
    let refusal = self::command(&server.home, &[]).env("OLLAMA_MAX_QUEUE", "\"many\"").output().unwrap();
    assert!(refusal.status.code() == Some(2) && String::from_utf8_lossy(&refusal.stderr).contains("'many'"));
}

#[test]
fn only_the_operator_can_name_a_file() {
    let home = Home::with(&[]);
    let (hidden, offered) = (home.write("folder/hidden", &*TINY), home.write("a b.gguf", &*TINY));
    home.write("hidden.gguf", &*TINY);
    home.write("Stem.gguf", &*TINY);
    let server = Server::at(home, &[&format!("tiny={}", offered.display()), "Stem.gguf"]);
    let tags = server.get("/api/tags").json();
    let names: Vec<_> = tags["models"].as_array().unwrap().iter().map(|model| &model["name"]).collect();
    assert_eq!(names, ["tiny:latest", "Stem:latest"]);
    assert_eq!(server.ask("/api/generate", json!({ "model": "stem", "prompt": "a" }))["eval_count"], 12);

    for name in ["hidden.gguf", "./hidden.gguf", "folder/hidden", "../../hidden.gguf", hidden.to_str().unwrap()] {
        for (method, path) in [("POST", "/api/show"), ("POST", "/api/generate"), ("DELETE", "/api/delete")] {
            let answer = server.send(method, path, &[], json!({ "model": name }).to_string().as_bytes());
            assert!([400, 404].contains(&answer.status), "{path} {name}: {}", answer.body);
        }
    }
    assert!(hidden.exists() && server.loaded() == ["Stem:latest"]);
}

#[test]
fn wrong_flags_and_files_stop_it_at_once() {
    let home = Home::with(&[]);
    home.write("tiny.gguf", &*TINY);
    home.write("broken.gguf", &TINY[..TINY.len() - 1000]);
    for (args, status, words) in [
        (&["--api-key", ""][..], 2, "API key"),
        (&["--batch", "0"], 2, "batch is 0"),
        (&["a b=tiny.gguf"], 2, "cannot be a model's name"),
        (&["tiny.gguf", "TINY=tiny.gguf"], 2, "two models"),
        (&["broken.gguf"], 1, "truncated"),
    ] {
        ends_with_status(status, &mut command(&home, args).into(), &[words]);
    }
}

#[test]
fn a_size_with_no_unit_is_refused() {
    let refusal = command(&Home::with(&[]), &["--prompt-cache", "500"]).output().unwrap();
    assert!(refusal.status.code() == Some(2) && String::from_utf8_lossy(&refusal.stderr).contains("with a unit"));
}

#[test]
fn a_taken_port_is_blamed_on_what_holds_it() {
    let server = Server::tiny(&[]);
    let said =
        fails(&mut command(&server.home, &["--host", &server.address]).into(), &["taken by onecopy 0.", "--port"]);
    assert!(said.contains(&format!("process {}", server.process.id())) || !cfg!(target_os = "linux"), "{said}");

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port().to_string();
    let holder =
        if cfg!(target_os = "linux") { format!("(process {})", std::process::id()) } else { "a program".into() };
    fails(&mut command(&server.home, &["--port", &port]).into(), &[&port, &holder]);
}

#[test]
fn settings_under_which_nothing_could_load_stop_it_at_once() {
    let server = Server::tiny(&[]);
    let mut with_no_gpu = command(&server.home, &["--device", "auto", "--no-spill"]);
    with_no_gpu.env("GGML_VK_VISIBLE_DEVICES", "-1");
    fails(&mut with_no_gpu.into(), &["needs a GPU"]);
    ends_with_status(2, &mut command(&server.home, &["--top-p", "2"]).into(), &["top-p is 2"]);
    ends_with_status(2, &mut command(&server.home, &["--alias", "a"]).into(), &["--alias needs one model"]);
    fails(&mut command(&server.home, &["tiny", "--chat-template", "{{ messages"]).into(), &["--chat-template"]);
    let mut with_variable = command(&server.home, &[]);
    with_variable.env("OLLAMA_CONTEXT_LENGTH", "long");
    fails(&mut with_variable.into(), &["OLLAMA_CONTEXT_LENGTH", "long"]);
}

#[test]
fn the_operators_file_is_not_deleted_under_another_name() {
    let server = Server::tiny(&["own=tiny"]);
    server.send("DELETE", "/api/delete", &[], br#"{"model":"tiny"}"#).fails(403, "command line");
}

#[test]
fn a_stored_model_that_the_operator_named_is_not_replaced() {
    let server = Server::tiny(&["tiny"]);
    server
        .post("/api/create", json!({ "model": "Tiny:latest", "from": "tiny", "system": "x" }))
        .fails(403, "command line");
}

#[test]
fn the_log_does_not_quote_a_request() {
    let server = Server::tiny(&["--verbose"]);
    server.post("/api/chat", json!({ "model": "tiny", "messages": ["secret"] })).fails(400, "secret");
    assert!(!server.says("/api/chat: 400").contains("secret"));
}

#[test]
fn a_projector_goes_to_a_stored_model_under_each_of_its_names() {
    let home = Home::with(&[("plain", &seeing::model().bytes())]);
    home.write("eyes.gguf", seeing::projector(256).bytes());
    let server = Server::at(home, &["plain", "--alias", "plain,other", "--mmproj", "eyes.gguf"]);
    let tags = server.get("/api/tags").json();
    assert_eq!(tags["models"].as_array().unwrap().len(), 2);
    for model in ["plain", "other", "registry.ollama.ai/library/plain"] {
        let shown = server.post("/api/show", json!({ "model": model })).json();
        assert_eq!(shown["capabilities"], json!(["completion", "vision"]), "{model}");
    }
}
