//! Several requests at once, conversations, and clients that leave.

use std::sync::Arc;

use onecopy::{Draft, Gguf};
use onecopy_testkit::client::{endless, merged, user};
use onecopy_testkit::scripted::repeating;
use onecopy_testkit::tiny::TINY;
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

#[test]
fn clients_together_get_what_each_gets_alone() {
    let (alone, together) =
        (Server::tiny(|setup| setup.settings.parallel = 1), Server::tiny(|setup| setup.options.context = Some(131072)));
    // This one is still being written when the others are done, so they shared its steps.
    let list = json!({ "type": "array", "items": { "const": 1 }, "minItems": 100_000 });
    let _long = together.begin("/api/generate", json!({ "model": "tiny", "prompt": "a", "format": list }));
    together.reaches("model_running", 1);
    let prompts = ["a", "Hello there", "0123456789012345678901234567890123456789", "Why?", "z z z", "Q"];
    let ask = |server: &Server, prompt| {
        server.ask("/api/generate", json!({ "prompt": prompt, "options": { "num_predict": 48 } }))["context"].take()
    };
    let expected = prompts.map(|prompt| ask(&alone, prompt));
    let answers = std::thread::scope(|scope| {
        let together = &together;
        prompts.map(|prompt| scope.spawn(move || ask(together, prompt))).map(|client| client.join().unwrap())
    });
    assert_eq!(answers, expected);
    assert_eq!((together.metric("model_loads"), together.metric("model_running")), (1.0, 1.0));
}

#[test]
fn a_second_turn_prefills_only_what_is_new() {
    let server = Server::tiny(as_usual);
    let count = |answer: &Value, name: &str| answer[name].as_u64().unwrap();
    let first = server.ask("/api/generate", json!({ "prompt": "Tell me a long story." }));
    let chat = server.ask("/api/chat", json!({ "messages": user("Another conversation, in between.") }));
    let second = server.ask("/api/generate", json!({ "prompt": "More", "context": first["context"] }));
    // The last token of an answer was written and never read.
    let before = count(&first, "prompt_eval_count") + count(&first, "eval_count");
    assert_eq!(
        (count(&first, "prompt_eval_cached_count"), count(&second, "prompt_eval_cached_count")),
        (0, before - 1)
    );
    assert_eq!(count(&second, "prompt_eval_count"), before + " [user]More>".len() as u64);

    let messages = json!([user("Another conversation, in between.")[0], chat["message"], user("More")[0]]);
    let next = server.ask("/api/chat", json!({ "messages": messages }));
    // This template rewrites the last token of the first prompt, so only whole blocks of that are reused.
    assert_eq!(count(&next, "prompt_eval_cached_count"), (count(&chat, "prompt_eval_count") - 1) / 16 * 16);
    let reused: u64 = [&chat, &second, &next].iter().map(|answer| count(answer, "prompt_eval_cached_count")).sum();
    assert_eq!(server.metric("prompt_tokens_reused_total"), reused as f64);
    assert_eq!(server.metric(r#"first_token_seconds_bucket{le="+Inf"}"#), 4.0);
}

#[test]
fn a_client_that_leaves_stops_its_work_and_no_other() {
    let server = Server::with(&[("endless", &repeating("x"))], |setup| setup.settings.parallel = 3);
    let [stays, streamed] = [(); 2].map(|()| server.begin("/api/generate", endless()));
    let whole = server.begin("/api/generate", merged(endless(), json!({ "stream": false })));
    server.reaches("model_running", 3);
    let waiting = server.begin("/api/generate", endless());
    server.reaches("model_waiting", 1);
    for (index, client) in [waiting, streamed, whole].into_iter().enumerate() {
        drop(client);
        server.reaches("requests_cancelled", index + 1);
    }
    server.reaches("model_running", 1);
    drop(stays);
    server.reaches("model_running", 0);
    assert_eq!((server.metric("requests_in_progress"), server.metric("generated_tokens")), (0.0, 0.0));
}

#[test]
fn a_prompt_is_reused_in_blocks_and_only_under_its_salt() {
    let server = Server::tiny(|setup| setup.settings.parallel = 1);
    let cached = |same: usize, salt: Value| {
        let prompt = [vec![70; same], vec![same; 40 - same]].concat();
        let answer = server.ask("/v1/completions", json!({ "prompt": prompt, "max_tokens": 1, "cache_salt": salt }));
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    };
    let asked = [(30, json!(null)), (20, json!(null)), (21, json!("a")), (22, json!("a")), (22, json!("b"))];
    assert_eq!(asked.map(|(same, salt)| cached(same, salt)), [0, 16, 0, 16, 0]);
    let by_ollama = |salt| {
        server.ask("/api/generate", json!({ "prompt": "a", "cache_salt": salt }))["prompt_eval_cached_count"] != 0
    };
    assert_eq!(["c", "c", "d"].map(by_ollama), [false, true, false]);
}

#[test]
fn metrics_count_drafts_and_a_drafter_serves_only_the_models_that_it_suits() {
    let (again, drafter) = (repeating(" again"), Arc::new(Gguf::from_bytes(TINY.clone()).unwrap()));
    let server =
        Server::with(&[("again", &again), ("tiny", &TINY)], |setup| setup.options.draft = Draft::Model(drafter));
    let ask =
        |model| server.ask("/api/generate", json!({ "model": model, "prompt": "a", "options": { "num_predict": 40 } }));
    assert_eq!(ask("again")["response"].as_str().unwrap().matches("again").count(), 40);
    let [drafted, accepted] = ["draft_tokens_total", "draft_tokens_accepted_total"].map(|name| server.metric(name));
    assert!(accepted > 25.0 && drafted == accepted, "{accepted} of {drafted}");
    assert_eq!(ask("tiny")["done"], true);
}
