//! Bodies, queues and clients that go past a limit.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use onecopy_testkit::client::{endless, joined, merged, rest_of, user};
use onecopy_testkit::scripted::repeating;
use serde_json::json;

use crate::running::{Server, as_usual};

#[test]
fn a_body_past_a_limit_is_refused() {
    let server = Server::tiny(as_usual);
    let post = |body: &[u8]| server.send("POST", "/api/chat", &[], body);
    server.send("POST", "/api/embed", &[], &vec![b' '; (16 << 20) + 1]).fails(413, "16 MiB");
    post(format!(r#"{{"a":{}}}"#, "[".repeat(64)).as_bytes()).fails(400, "nested more than 64");
    post(format!(r#"{{"a":[{}0]}}"#, "0,".repeat(1 << 20)).as_bytes()).fails(413, "1048576 values");
    let call = json!({ "function": { "name": "f", "arguments": json!({ "a": vec![0; 40_000] }).to_string() } });
    let message = json!({ "role": "assistant", "tool_calls": [call] });
    server.post("/api/chat", json!({ "model": "tiny", "messages": [message, message] })).fails(413, "65536 values");
    post(b"").fails(400, "no body");
    post(b"[]").fails(400, "JSON object");
    post(b"{\"model\":\"\xff\"}").fails(400, "not JSON");
    assert_eq!(post(b"\xef\xbb\xbf{\"Model\":\"tiny\"}").json()["done_reason"], "load");
    let utf16 = Vec::from_iter("\u{feff}{\"model\":\"tiny\"}".encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(post(&utf16).json()["done_reason"], "load");
    let quoting = server.post("/api/chat", json!({ "model": "tiny", "messages": "x".repeat(100_000) }));
    assert!(quoting.status == 400 && quoting.body.len() < 2000);

    let chunk = format!("100000\r\n{}\r\n", " ".repeat(1 << 20));
    let unsized_body = format!("POST /api/embed HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{}", chunk.repeat(17));
    assert!(rest_of(server.connect(&unsized_body)).starts_with("HTTP/1.1 413"));
    let long_header = format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(200_000));
    assert!(rest_of(server.connect(&long_header)).starts_with("HTTP/1.1 431"));
}

#[test]
fn bodies_together_have_a_limit_too() {
    let server = Server::tiny(as_usual);
    let nearly_whole =
        format!("POST /api/chat HTTP/1.1\r\nContent-Length: 16777216\r\n\r\n{}", " ".repeat((16 << 20) - 1));
    let unfinished: Vec<_> = (0..16).map(|_| server.connect(&nearly_whole)).collect();
    server.reaches("body_bytes", 16 * ((16 << 20) - 1));
    server.post("/api/show", json!({ "model": "tiny" })).fails(503, "256 MiB");
    drop(unfinished);
    server.reaches("body_bytes", 0);
    assert_eq!(server.post("/api/show", json!({ "model": "tiny" })).status, 200);
}

#[test]
fn a_prompt_is_never_cut_and_an_answer_ends_with_the_context() {
    let server = Server::with(&[("tiny", &repeating("x"))], |setup| setup.options.context = Some(40));
    let long = json!({ "model": "tiny", "messages": user(&"a".repeat(100)), "truncate": true });
    server.post("/api/chat", long).fails(400, "prompt is too long: 120 tokens > 40 maximum");
    let full = server.ask("/api/generate", json!({ "prompt": "a", "raw": true, "options": { "num_predict": -1 } }));
    assert_eq!((&full["done_reason"], &full["response"]), (&json!("length"), &json!("x".repeat(38))));
}

#[test]
fn a_full_queue_says_so_at_once() {
    let server = Server::with(&[("endless", &repeating("x"))], |setup| {
        setup.settings.parallel = 1;
        setup.settings.max_queue = 1;
    });
    let busy = [(); 2].map(|()| server.begin("/api/generate", endless()));
    server.reaches("model_waiting", 1);
    server.reaches("model_running", 1);
    let refused = server.post("/v1/completions", json!({ "model": "endless", "prompt": "a" }));
    refused.fails_as_openai(503, "busy with 2 requests");
    assert_eq!((refused.header("retry-after"), server.get("/health").status), ("1", 200));
    assert_eq!(server.metric(r#"responses_total{route="/v1/completions",status="503"}"#), 1.0);
    let chat = json!({ "messages": user("a"), "input": "a", "input_prefix": "", "input_suffix": "", "stream": true });
    let chat = merged(chat, json!({ "query": "a", "documents": ["a"] }));
    for path in [
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/responses",
        "/infill",
        "/tokenize",
        "/detokenize",
        "/rerank",
        "/v1/rerank",
    ] {
        assert_eq!(server.post(path, chat.clone()).status, 503, "{path}");
    }
    drop(busy);
    server.reaches("requests_in_progress", 0);
    assert_eq!(server.ask("/api/generate", endless())["response"], "x".repeat(12));
}

#[test]
fn a_client_that_stalls_is_let_go_and_holds_nobody_up() {
    let server = Server::with(&[("endless", &repeating(&"x".repeat(4000)))], |setup| {
        setup.settings.client_timeout = Duration::from_secs(1)
    });
    let in_headers = server.connect("POST /api/chat HTTP/1.1\r\nHo");
    let in_body = server.connect("POST /api/chat HTTP/1.1\r\nContent-Length: 9\r\n\r\n{");
    let _unread = server.begin("/api/generate", endless());
    let other = server.ask("/api/generate", merged(endless(), json!({ "options": { "num_predict": 2 } })));
    assert_eq!(other["eval_count"], 2);
    assert_eq!(rest_of(in_headers), "");
    assert!(rest_of(in_body).starts_with("HTTP/1.1 408"));
    server.reaches("requests_cancelled", 1);
    server.reaches("requests_in_progress", 0);
}

#[test]
fn a_stream_that_waits_gets_pings_and_then_its_answer() {
    let server = Server::with(&[("endless", &repeating("x"))], |setup| setup.settings.parallel = 1);
    let busy = server.begin("/api/generate", endless());
    server.reaches("model_running", 1);
    let limits = json!({ "max_tokens": 1, "max_output_tokens": 1, "stream": true, "sse_ping_interval": 0.01 });
    let request = merged(limits, json!({ "messages": user("a"), "input": "a" }));
    let waiting = [
        ("/v1/messages", "event: ping\n", "event: message_stop\n"),
        ("/v1/responses", "event: response.in_progress\n", "event: response.incomplete\n"),
        ("/v1/chat/completions", ":\n", "data: [DONE]\n"),
    ]
    .map(|(path, ping, last)| {
        let mut lines = BufReader::new(server.begin(path, request.clone())).lines().map(|line| line.unwrap() + "\n");
        assert_eq!(lines.by_ref().filter(|line| line == ping).take(3).count(), 3, "{path}");
        (lines, last)
    });
    drop(busy);
    for (mut lines, last) in waiting {
        assert!(lines.any(|line| line == last), "{last}");
    }
}

#[test]
fn a_failure_after_the_first_text_ends_each_stream_in_its_own_shape() {
    let server = Server::with(&[("m", &repeating("x"))], as_usual);
    // The schema needs a token that the bias forbids.
    let format = json!({ "format": { "type": "json_schema", "schema": { "const": 12 } } });
    let request = json!({
        "messages": user("a"), "input": "a", "stream": true, "logit_bias": [[3 + b'2', false]],
        "output_config": format, "text": format,
    });
    for (path, text, error) in [
        ("/v1/messages", "/delta/text", "/error"),
        ("/v1/responses", "/delta", "/response/error"),
        ("/v1/chat/completions", "/choices/0/delta/content", "/error"),
    ] {
        let own = json!({ "response_format": path.ends_with("completions").then(|| &format["format"]) });
        let events = server.post(path, merged(request.clone(), own)).named_events();
        let message = joined(&events[events.len() - 1..], &format!("{error}/message"));
        assert!(joined(&events, text) == "1" && message.contains("forbids every token"), "{events:?}");
    }
}
