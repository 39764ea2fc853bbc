//! How long a text may be, and what becomes of one that is longer.

use onecopy_testkit::client::merged;
use onecopy_testkit::scripted::{repeating, saying};
use onecopy_testkit::tiny::{TINY, gpu};
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

/// A raw prompt of this many tokens.
fn raw(model: &str, tokens: usize) -> Value {
    json!({ "model": model, "prompt": "x".repeat(tokens - 2), "raw": true })
}

/// Waits until a prompt is being prefilled, and then leaves, since a long one would take minutes.
fn starts(server: &Server, tokens: usize) {
    let client = server.begin("/api/generate", raw("tiny", tokens));
    server.reaches(r#"model_running{model="tiny:latest"}"#, 1);
    drop(client);
    server.reaches(r#"model_running{model="tiny:latest"}"#, 0);
}

fn shown(server: &Server, model: &str) -> usize {
    let shown = server.post("/api/show", json!({ "model": model })).json();
    assert_eq!(
        (&shown["model_info"]["llama.context_length"], &shown["model_context"]),
        (&shown["context_length"], &json!(131_072))
    );
    shown["context_length"].as_u64().unwrap() as usize
}

#[test]
fn num_ctx_limits_one_request_and_reloads_nothing() {
    let server = Server::with(&[("endless", &repeating("x"))], |setup| setup.options.context = Some(128));
    let filled = |context: Value| {
        let options = json!({ "num_ctx": context, "num_predict": 300 });
        let answer =
            server.ask("/api/generate", json!({ "model": "endless", "prompt": "a", "raw": true, "options": options }));
        answer["prompt_eval_count"].as_u64().unwrap() + answer["eval_count"].as_u64().unwrap()
    };
    // The last token of an answer needs no place in the context.
    assert_eq!([json!(null), json!(64), json!(256), json!(1e9), json!(null)].map(filled), [129, 65, 257, 303, 129]);
    assert_eq!((server.metric("model_loads"), shown(&server, "endless")), (1.0, 128));
    assert_eq!(server.get("/api/ps").json()["models"][0]["context_length"], 128);
}

#[test]
fn a_refusal_has_words_that_agents_know_and_advises_only_what_helps() {
    let server = Server::tiny(|setup| setup.options.context = Some(128));
    let refusal = |body: Value| {
        let answer: Value = serde_json::from_str(&server.post("/api/generate", body).body).unwrap();
        answer["error"].as_str().unwrap().to_owned()
    };
    let words = |tokens, most| {
        format!(
            "prompt is too long: {tokens} tokens > {most} maximum; it exceeds the available context size, so shorten it"
        )
    };
    assert_eq!(refusal(raw("tiny", 200)), words(200, 128) + ", or raise --ctx");
    let limited = |tokens, context: usize| merged(raw("tiny", tokens), json!({ "options": { "num_ctx": context } }));
    assert_eq!(refusal(limited(200, 199)), words(200, 199) + ", or raise num_ctx");
    assert_eq!(refusal(limited(131_073, 1 << 20)), words(131_073, 131_072));
}

/// Two models on one budget, with the context that "tiny" has beside the other, and that it would have alone.
fn crowded() -> (Server, usize, usize) {
    let server = Server::with(&[("other", &saying(&["a"])), ("tiny", &TINY)], |setup| {
        let budgeted = onecopy::Options::on(&gpu()).unwrap().gpus.remove(0).with_shared_budget(120 << 20);
        (setup.options.gpus, setup.options.spill) = (vec![budgeted], false);
    });
    ["other", "tiny"].into_iter().for_each(|model| _ = server.post("/api/generate", json!({ "model": model })).json());
    let beside = server.get("/api/ps").json()["models"][1]["context_length"].as_u64().unwrap() as usize;
    let alone = shown(&server, "tiny");
    assert!(8192 < beside && beside < alone && alone < 131_072, "{beside}, {alone}");
    (server, beside, alone)
}

#[test]
fn a_prompt_that_fits_only_alone_has_other_models_unloaded() {
    let (server, beside, alone) = crowded();
    let remedies = "shorten it, or start with --cache-type q8_0, or free some memory and load the model again";
    let words = format!("> {alone} maximum; it exceeds the available context size, so {remedies}");
    server.post("/api/generate", raw("tiny", alone + 1)).fails(400, &words);
    starts(&server, beside / 2);
    assert_eq!(server.loaded(), ["other:latest", "tiny:latest"]);
    starts(&server, alone);
    assert_eq!(server.loaded(), ["tiny:latest"]);
    server.post("/api/generate", raw("tiny", alone + 1)).fails(400, &words);
    assert_eq!((server.metric("model_loads"), shown(&server, "tiny")), (3.0, alone));
}

#[test]
fn other_models_are_unloaded_before_a_chat_is_truncated() {
    let (server, beside, alone) = crowded();
    let said = |role: &str, len: usize| json!({ "role": role, "content": "x".repeat(len) });
    let messages = [said("user", alone), said("assistant", 9), said("user", beside)];
    let client = server.begin("/api/chat", json!({ "model": "tiny", "messages": messages, "truncate": true }));
    server.reaches(r#"model_running{model="tiny:latest"}"#, 1);
    drop(client);
    assert_eq!(server.loaded(), ["tiny:latest"]);
}

#[test]
fn truncate_leaves_out_whole_turns_and_says_how_many_messages() {
    let server = Server::with(&[("tiny", &saying(&["Hi"]))], |setup| setup.options.context = Some(400));
    let said = |role: &str, len: usize| json!({ "role": role, "content": "x".repeat(len) });
    let call = json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "f", "arguments": {} } }] });
    let (system, last) = ([said("system", 9)], [said("user", 9), call.clone(), said("tool", 9)]);
    let (old, recent) =
        ([said("user", 9), call, said("tool", 200), said("assistant", 9)], [said("user", 50), said("assistant", 50)]);
    let chat = |turns: &[&[Value]], more: Value| {
        merged(json!({ "model": "tiny", "messages": ([&system[..], &turns.concat()].concat()) }), more)
    };
    let fitting = server.ask("/api/chat", chat(&[&recent, &last], json!({ "truncate": true })));
    assert_eq!(fitting.get("truncated_messages"), None);

    let long = |more| chat(&[&old, &recent, &last], more);
    server.post("/api/chat", long(json!({}))).fails(400, r#"or set "truncate": true"#);
    let whole = server.ask("/api/chat", long(json!({ "truncate": true })));
    let streamed = server.post("/api/chat", long(json!({ "truncate": true }))).lines().pop().unwrap();
    for answer in [whole, streamed] {
        assert_eq!(
            (&answer["truncated_messages"], &answer["prompt_eval_count"]),
            (&json!(4), &fitting["prompt_eval_count"])
        );
    }
    let path = "/v1/chat/completions";
    assert_eq!(server.ask(path, long(json!({ "truncate": true })))["truncated_messages"], 4);
    let events = server.post(path, long(json!({ "truncate": true, "stream": true }))).events();
    assert_eq!(events.iter().filter(|event| event["truncated_messages"] == 4).count(), 1);

    // The last turn is never cut, and then leaving out others is no advice.
    for truncate in [true, false] {
        let refusal = server.post("/api/chat", chat(&[&old, &[said("user", 400)]], json!({ "truncate": truncate })));
        assert!(refusal.status == 400 && !refusal.body.contains("truncate"), "{}", refusal.body);
    }
}

#[test]
fn with_nothing_set_the_context_is_the_models_and_takes_no_memory_yet() {
    let server = Server::tiny(as_usual);
    server.ask("/api/generate", raw("tiny", 9));
    let listed = server.get("/api/ps").json()["models"][0].take();
    assert!(listed["context_length"] == 131_072 && listed["size"].as_u64().unwrap() < 32 << 20, "{listed}");
    starts(&server, 100_000);
}
