//! The server's end.

use onecopy_testkit::client::{endless, merged, rest_of};
use onecopy_testkit::scripted::repeating;
use serde_json::json;

use super::process::Server;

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
