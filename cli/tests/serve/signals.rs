//! The server's end.

use onecopy_testkit::client::{endless, merged, rest_of};
use onecopy_testkit::home::Home;
use onecopy_testkit::scripted::repeating;
use onecopy_testkit::tiny::TINY;
use serde_json::json;

use super::process::{Server, command};

fn terminate(server: &Server) {
    let kill = format!("kill -TERM {}", server.process.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

#[test]
fn sigterm_lets_running_and_waiting_requests_finish() {
    let mut server = Server::with(&[("endless", &repeating("x"))], &["--parallel", "1", "--drain-timeout", "100"]);
    let running = server.begin("/api/generate", endless());
    server.reaches("model_running", 1);
    let waiting = server.begin("/api/generate", merged(endless(), json!({ "options": { "num_predict": 50 } })));
    server.reaches("model_waiting", 1);
    terminate(&server);
    server.says("stopping");
    drop(running);
    assert!(rest_of(waiting).contains(r#""eval_count":50"#));
    server.says("unloaded endless");
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn the_prompt_cache_is_written_by_the_end_and_only_if_it_is_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("tiny.gguf");
    std::fs::write(&model, &*TINY).unwrap();
    let run = |size: &str| {
        let home = Home::with(&[]);
        let mut command = command(&home, &[model.to_str().unwrap(), "--device", "cpu", "--prompt-cache", size]);
        command.env("ONECOPY_CACHE", folder.path());
        let mut server = Server::of(home, command);
        let answer = server.ask("/api/generate", json!({ "prompt": "x".repeat(598), "raw": true }));
        terminate(&server);
        assert!(server.process.wait().unwrap().success());
        (answer["prompt_eval_cached_count"].as_u64().unwrap(), answer["response"].clone())
    };
    let (_, text) = run("0");
    assert!(!folder.path().join("prompts").exists());
    assert_eq!(["1 GiB", "10mb", "0"].map(run), [0, 599, 0].map(|cached| (cached, text.clone())));
}

#[test]
fn the_drain_ends_at_its_limit_or_at_a_second_signal() {
    for (limit, signals) in [("0", 1), ("1000", 2)] {
        let mut server = Server::with(&[("endless", &repeating("x"))], &["--drain-timeout", limit]);
        let _running = server.begin("/api/generate", endless());
        server.reaches("model_running", 1);
        terminate(&server);
        server.says("stopping");
        (1..signals).for_each(|_| terminate(&server));
        server.says("1 cut off");
        assert_eq!(server.process.wait().unwrap().code(), Some(1));
    }
}
