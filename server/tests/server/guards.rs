//! Who may ask.

use onecopy_testkit::client::Answer;
use serde_json::Value;

use crate::running::Server;

#[test]
fn a_key_is_needed_for_all_but_health_checks() {
    let server = Server::tiny(|setup| setup.settings.access.api_key = Some("sesame".into()));
    assert_eq!((server.get("/").status, server.get("/health").status), (200, 200));
    for path in ["/api/tags", "/metrics", "/api/nothing"] {
        server.get(path).fails(401, "Bearer KEY");
    }
    let with = |key| server.send("GET", "/v1/models", &[("Authorization", key)], b"");
    assert_eq!(with("Bearer sesam").fails_as_openai(401, "wrong"), "invalid_api_key");
    assert_eq!((with("sesame").status, with("Bearer sesame").status, with("bearer sesame").status), (401, 200, 200));
    assert_eq!(server.get("/api/ps").header("www-authenticate"), "Bearer");
}

#[test]
fn pages_from_elsewhere_are_refused() {
    let server = Server::tiny(|setup| {
        setup.settings.access.origins = vec!["https://*.ours.example".into()];
        setup.settings.access.host_names = vec!["llm.example".into()];
        setup.settings.access.api_key = Some("k".into());
    });
    let with = |name, value| server.send("GET", "/health", &[(name, value)], b"");
    for host in ["localhost:1", "[::1]:1", "10.1.2.3", "backend", "host.docker.internal", "LLM.example:443"] {
        assert_eq!(with("Host", host).status, 200, "{host}");
    }
    for host in ["other.example", "localhost.other.example:1", "127.0.0.1.other.example"] {
        with("Host", host).fails(403, "--host-names");
    }
    for origin in ["http://localhost:3000", "http://127.0.0.1", "tauri://localhost", "https://chat.ours.example"] {
        let answer = with("Origin", origin);
        assert_eq!((answer.status, answer.header("access-control-allow-origin")), (200, origin));
    }
    for origin in
        ["null", "https://other.example", "http://localhost.other.example", "https://a.ours.example.other.example"]
    {
        let answer = with("Origin", origin);
        answer.fails(403, "--origins");
        assert_eq!(answer.header("access-control-allow-origin"), "");
    }
    // A browser sends no key with this question.
    let headers = [("Origin", "http://localhost:3000"), ("Access-Control-Request-Headers", "authorization")];
    let preflight = server.send("OPTIONS", "/api/chat", &headers, b"");
    assert_eq!((preflight.status, preflight.header("access-control-allow-headers")), (204, "authorization"));
}

#[test]
fn stray_slashes_reach_the_route_and_its_guards() {
    let server = Server::tiny(|setup| setup.settings.access.api_key = Some("k".into()));
    let key = ("Authorization", "Bearer k");
    for path in ["//api/tags", "/api//tags/", "/v1/models/", "//v1//models/tiny/?a=b", "/metrics/"] {
        let status = |headers: &[(&str, &str)]| server.send("GET", path, headers, b"").status;
        let statuses = [status(&[key]), status(&[]), status(&[key, ("Origin", "https://other.example")])];
        assert_eq!(statuses, [200, 401, 403], "{path}");
    }
    server.get("//v1/models").fails_as_openai(401, "Bearer KEY");
    assert_eq!([server.get("//").status, server.get("/health/").status], [200, 200]);
    assert_eq!(server.send("GET", "/health/../api/tags", &[key], b"").status, 404);
    assert_eq!(server.send("POST", "/api/generate/", &[key], br#"{"model": "tiny"}"#).json()["done_reason"], "load");
}

#[test]
fn every_protocol_is_guarded_and_fails_in_its_own_shape() {
    let server = Server::tiny(|setup| setup.settings.access.api_key = Some("k".into()));
    let body =
        br#"{"messages": [{"role": "user", "content": "a"}], "input": "a", "max_tokens": 1, "max_output_tokens": 1}"#;
    type Fails = fn(&Answer, u16, &str) -> Value;
    let routes: [(_, Fails); _] = [
        ("/v1/messages", Answer::fails_as_anthropic),
        ("/v1/messages/count_tokens", Answer::fails_as_anthropic),
        ("/v1/responses", Answer::fails_as_openai),
        ("/tokenize", Answer::fails_as_llama),
        ("/detokenize", Answer::fails_as_llama),
        ("/infill", Answer::fails_as_llama),
        ("/rerank", Answer::fails_as_llama),
    ];
    for (path, fails) in routes {
        let with = |headers: &[(&str, &str)]| server.send("POST", path, headers, body);
        fails(&with(&[]), 401, "x-api-key: KEY");
        fails(&with(&[("x-api-key", "j")]), 401, "wrong");
        fails(&with(&[("x-api-key", "k"), ("Origin", "https://other.example")]), 403, "--origins");
        let status = with(&[("x-api-key", "k"), ("Authorization", "Bearer unused")]).status;
        assert_eq!(status, if ["/infill", "/rerank"].contains(&path) { 400 } else { 200 }, "{path}");
    }
}
