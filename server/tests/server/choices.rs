//! Several answers, log-probabilities, and the other fields that steer sampling.

use std::collections::HashSet;

use onecopy_testkit::client::{joined, merged, user};
use onecopy_testkit::scripted::saying;
use onecopy_testkit::tiny::VOCABULARY;
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
/// A scripted model's next piece has the logit 4 × √256, and every other token 0.
const OTHER: f64 = -64.0;
/// The tokens of `a` and of the first piece.
const A: usize = 3 + b'a' as usize;
const FIRST: usize = VOCABULARY;

fn asked(fields: Value) -> Value {
    merged(json!({ "messages": user("Hi"), "prompt": "Hi", "temperature": 0, "max_tokens": 8 }), fields)
}

#[track_caller]
fn assert_near(found: &Value, expected: &[Option<f64>]) {
    let found: Vec<Option<f64>> = serde_json::from_value(found.clone()).unwrap();
    let is_near = |(a, b): (&Option<f64>, &Option<f64>)| a.zip(*b).map_or(a == b, |(a, b)| (a - b).abs() < 0.2);
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_near), "{found:?}");
}

#[test]
fn a_chats_logprobs_are_the_models_own_on_every_route() {
    let server = Server::with(&[("m", &saying(&["Oné", " two"]))], as_usual);
    let request =
        asked(json!({ "logprobs": true, "top_logprobs": 2, "stream": false, "options": { "temperature": 0 } }));
    let listed = server.post(CHAT, request.clone()).json()["choices"][0]["logprobs"]["content"].take();
    let [first, _] = &listed.as_array().unwrap()[..] else { panic!("{listed}") };
    assert_eq!((&first["token"], &first["bytes"]), (&json!("Oné"), &json!("Oné".as_bytes())));
    let tops = first["top_logprobs"].as_array().unwrap().iter();
    assert_near(&tops.chain([first]).map(|token| token["logprob"].clone()).collect(), &[0.0, OTHER, 0.0].map(Some));
    assert_eq!(server.post("/api/chat", request.clone()).json()["logprobs"], listed);
    let request = merged(request, json!({ "stream": true }));
    let chunks = server.post(CHAT, request.clone()).events();
    assert_eq!(joined(&chunks, "/choices/0/logprobs/content/0/token"), "Oné two");
    assert_eq!(chunks[0]["choices"][0]["logprobs"]["content"], json!([]));
    assert_eq!(joined(&server.post("/api/generate", request).lines(), "/logprobs/0/token"), "Oné two");
}

#[test]
fn an_echo_scores_each_prompt_as_evaluations_need() {
    let server = Server::with(&[("m", &saying(&["One"]))], as_usual);
    let choices =
        |fields| server.post(COMPLETIONS, merged(asked(json!({ "echo": true })), fields)).json()["choices"].take();
    let scored = choices(json!({ "prompt": [[A, A], [A, FIRST]], "max_tokens": 1, "logprobs": 1 }));
    assert_eq!([&scored[0]["text"], &scored[1]["text"]], ["aaOne", "aOne"]);
    assert_near(&scored[0]["logprobs"]["token_logprobs"], &[None, Some(OTHER), Some(0.0)]);
    let (tokens, tops) = (&scored[1]["logprobs"]["tokens"], &scored[0]["logprobs"]["top_logprobs"]);
    assert_eq!(tokens, &json!(["a", "One", "</s>"]));
    assert!(tops[0].is_null() && tops[1].as_object().unwrap().keys().eq(["One", "a"]), "{tops}");

    let spelled = choices(json!({ "prompt": "éa", "max_tokens": 0, "logprobs": 0 }))[0].take();
    assert_eq!([&spelled["text"], &spelled["finish_reason"]], ["éa", "length"]);
    assert_eq!(spelled["logprobs"]["tokens"], json!(["<s>", " ", r"bytes:\xc3", r"bytes:\xa9", "a"]));
    assert_eq!(spelled["logprobs"]["text_offset"], json!([0, 0, 0, 1, 1]));
    assert_eq!(
        choices(json!({ "max_tokens": 0 })),
        json!([{ "index": 0, "text": "Hi", "logprobs": null, "finish_reason": "length" }])
    );
}

#[test]
fn choices_differ_repeat_with_a_seed_and_share_their_prompt() {
    let server = Server::tiny(|setup| setup.settings.parallel = 2);
    let request =
        asked(json!({ "prompt": ["a".repeat(300), "b"], "n": 3, "temperature": 1, "seed": 5, "ignore_eos": true }));
    let whole = server.post(COMPLETIONS, request.clone()).json();
    let texts = Vec::from_iter((0..6).map(|index| whole["choices"][index]["text"].as_str().unwrap()));
    assert!(texts.chunks(3).all(|texts| HashSet::<&&str>::from_iter(texts).len() == 3), "{texts:?}");
    assert_eq!([&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]], [302 + 3, 6 * 8]);
    assert!(server.metric("prompt_tokens_reused") >= 2.0 * 288.0, "{}", server.metric("prompt_tokens_reused"));
    let chunks = server.post(COMPLETIONS, merged(request, json!({ "stream": true }))).events();
    for (index, text) in texts.iter().enumerate() {
        let own = Vec::from_iter(chunks.iter().filter(|chunk| chunk["choices"][0]["index"] == index).cloned());
        assert_eq!([joined(&own, "/choices/0/text"), joined(&own, "/choices/0/finish_reason")], [text, "length"]);
    }
}

#[test]
fn best_of_keeps_the_likeliest() {
    let server = Server::tiny(as_usual);
    let choices = |fields| {
        let request = merged(asked(fields), json!({ "temperature": 1, "seed": 5 }));
        server.post(COMPLETIONS, request).json()["choices"].as_array().unwrap().clone()
    };
    let mean = |choice: &Value| {
        let logprobs = choice["logprobs"]["token_logprobs"].as_array().unwrap();
        logprobs.iter().filter_map(Value::as_f64).sum::<f64>() / logprobs.len() as f64
    };
    let mut all = choices(json!({ "n": 5, "logprobs": 0 }));
    all.sort_by(|one, other| mean(other).total_cmp(&mean(one)));
    let best = choices(json!({ "n": 2, "best_of": 5 }));
    assert_eq!(
        (joined(&best, "/text"), &best[1]["index"], &best[1]["logprobs"]),
        (joined(&all[..2], "/text"), &json!(1), &Value::Null)
    );
}

#[test]
fn a_bias_takes_each_form() {
    let server = Server::with(&[("m", &saying(&["One"]))], as_usual);
    for (fields, text) in [
        (json!({ "logit_bias": { A.to_string(): 100 } }), "aaa"),
        (json!({ "logit_bias": { A.to_string(): 1 } }), "One"),
        (json!({ "logit_bias": [[FIRST, false], [A, 1]] }), "aaa"),
        (json!({ "logit_bias": [["a", 100], [FIRST - 1, false]] }), "aaa"),
        (json!({ "logit_bias": { A.to_string(): 1 }, "ignore_eos": true }), "OneaOne"),
    ] {
        let request = merged(asked(fields), json!({ "max_tokens": 3 }));
        assert_eq!(server.post(COMPLETIONS, request).json()["choices"][0]["text"], text);
    }
}

#[test]
fn a_field_is_obeyed_refused_or_neutral() {
    let server = Server::tiny(as_usual);
    let neutral = json!({
        "mirostat": 0, "mirostat_tau": 5, "typical_p": 1, "tfs_z": 1.0, "top_n_sigma": -1, "dry_multiplier": 0, "lora": [],
        "n": 1, "best_of": 1, "logprobs": false, "top_logprobs": 0, "logit_bias": {}, "echo": false,
    });
    let text = |fields| server.post(COMPLETIONS, merged(asked(fields), json!({ "seed": 1 }))).json()["choices"].take();
    assert_eq!(text(neutral.clone()), text(json!({})));
    assert_eq!(server.ask("/api/generate", json!({ "prompt": "Hi", "options": neutral }))["eval_count"], 12);
    let unfiltered = text(json!({ "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0 }));
    assert_eq!(text(json!({ "temperature": 0.1, "top_k": 1, "samplers": [] })), unfiltered);
    assert_eq!(text(json!({ "repetition_penalty": 9 })), text(json!({ "repeat_penalty": 9 })));
    for (fields, words) in [
        (json!({ "mirostat": 2 }), "mirostat is not supported"),
        (json!({ "typical_p": 0.9 }), "typical_p"),
        (json!({ "top_n_sigma": 1 }), "top_n_sigma"),
        (json!({ "samplers": ["temperature", "top_k"] }), "order"),
        (json!({ "n": 0 }), "choices is 0"),
        (json!({ "n": 129 }), "from 1 to 128"),
        (json!({ "n": 3, "best_of": 2 }), "best_of"),
        (json!({ "best_of": 2, "stream": true }), "best_of"),
        (json!({ "prompt": vec!["a"; 1025], "n": 2 }), "from 1 to 2048"),
        (json!({ "prompt": ["a", 1] }), "prompt is required"),
        (json!({ "prompt": ["a", "b"], "suffix": "c" }), "one prompt"),
        (json!({ "prompt": vec!["a".repeat(200); 16], "n": 128, "echo": true, "logprobs": 20 }), "the most is 1048576"),
        (json!({ "logprobs": 21 }), "from 0 to 20"),
        (json!({ "logit_bias": { "-1": 1 } }), "logit_bias should"),
        (json!({ "logit_bias": [[1, true]] }), "logit_bias should"),
        (json!({ "logit_bias": { "999": 1 } }), "999"),
        (json!({ "logit_bias": [["a".repeat(1 << 18), 1]] }), "262144 tokens"),
    ] {
        server.post(COMPLETIONS, asked(fields)).fails_as_openai(400, words);
    }
    server
        .post("/api/generate", json!({ "prompt": "Hi", "options": { "logit_bias": { "999": 1 } } }))
        .fails(400, "999");
    server.post("/api/generate", json!({ "prompt": "Hi", "options": { "mirostat": 1 } })).fails(400, "mirostat");
}
