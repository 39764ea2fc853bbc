//! What clients and operators of llama-server rely on.

use onecopy::frontend::ChosenTemplate;
use onecopy_testkit::client::{joined, merged, user};
use onecopy_testkit::home::Home;
use onecopy_testkit::scripted::saying;
use onecopy_testkit::tiny::TINY;
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

const CHAT: &str = "/v1/chat/completions";

fn chat(fields: Value) -> Value {
    merged(json!({ "messages": user("Hi"), "temperature": 0 }), fields)
}

#[test]
fn limits_grammars_and_schemas_are_obeyed() {
    let server = Server::with(&[("only", &saying(&["One", " two", " three"]))], as_usual);
    let schema = json!({ "properties": { "a": { "const": 1 } }, "required": ["a"], "type": "object" });
    for (fields, expected) in [
        (json!({}), "Onetwothree"),
        (json!({ "n_predict": 1, "max_tokens": 2 }), "One"),
        (json!({ "n_predict": -1, "grammar": "" }), "Onetwothree"),
        (json!({ "n_predict": 0 }), ""),
        (json!({ "grammar": "root ::= \"no\"" }), "no"),
        (json!({ "json_schema": schema }), r#"{"a":1}"#),
    ] {
        let of_chat = server.post(CHAT, chat(fields.clone())).json()["choices"][0]["message"]["content"].take();
        let of_text = server.post("/v1/completions", chat(merged(fields, json!({ "prompt": "Hi" })))).json()["choices"]
            [0]["text"]
            .take();
        assert_eq!(
            [of_chat, of_text].map(|text| text.as_str().unwrap().replace(char::is_whitespace, "")),
            [expected; 2]
        );
    }
    server.post(CHAT, chat(json!({ "grammar": "root ::= a" }))).fails_as_openai(400, "uses the rule a");
    server
        .post(CHAT, chat(json!({ "grammar": "root ::= \"a\"", "json_schema": { "const": 1 } })))
        .fails_as_openai(400, "only one of");
}

#[test]
fn a_request_needs_no_model_only_where_one_is_meant() {
    let home = Home::with(&[("a", &TINY), ("b", &TINY)]);
    Server::at(home, as_usual)
        .post(CHAT, chat(json!({})))
        .fails_as_openai(400, "model is required, since the server has 2");
    let home = Home::with(&[("a", &TINY)]);
    home.write("own.gguf", saying(&["Yes"]));
    let server = Server::at(home, |setup| setup.offered = vec![("own", "own.gguf"), ("alias", "own.gguf")]);
    assert_eq!(server.post(CHAT, chat(json!({}))).json()["model"], "own:latest");
    assert_eq!(server.ask("/api/generate", json!({ "model": null, "prompt": "Hi" }))["response"], "Yes");
}

#[test]
fn the_operators_settings_come_between_a_requests_and_a_models() {
    let home = Home::with(&[]);
    home.create("tiny/latest", &[("model", &saying(&["a", "b", "c", "d"])), ("params", br#"{"num_predict": 1}"#)]);
    let server = Server::at(home, |setup| {
        setup.settings.sampling.limit = Some(Some(2));
        setup.settings.chat_template = Some(ChosenTemplate::Jinja("{{ messages[0].content * 50 }}".into()));
    });
    let usage = |fields| server.post(CHAT, chat(fields)).json()["usage"].take();
    assert_eq!(
        [&usage(json!({}))["completion_tokens"], &usage(json!({ "max_tokens": 3 }))["completion_tokens"]],
        [2, 3]
    );
    // BOS, a space and 100 bytes.
    assert_eq!(usage(json!({}))["prompt_tokens"], 102);
    assert_eq!(server.get("/api/tags").json()["models"][0]["capabilities"], json!(["completion"]));
}

/// After the middle's mark, it writes lines that are indented less and less.
fn coder() -> Server {
    let marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"];
    Server::with(&[("coder", &saying(&[&marks[..], &["a", "\n  b", "\nc"]].concat()))], as_usual)
}

#[test]
fn a_suffix_goes_between_the_models_marks() {
    let server = coder();
    let generated = server.ask("/api/generate", json!({ "model": "coder", "prompt": "P", "suffix": "S" }));
    let prompt = json!({ "tokens": generated["context"].as_array().unwrap()[..7] });
    assert_eq!(
        server.post("/detokenize", prompt).json()["content"],
        "<s><|fim_prefix|> P<|fim_suffix|>S<|fim_middle|>"
    );
    let completed = server.post("/v1/completions", json!({ "prompt": "P", "suffix": "S", "temperature": 0 })).json();
    assert_eq!([&generated["response"], &completed["choices"][0]["text"]], ["a\n  b\nc"; 2]);
    let shown = server.post("/api/show", json!({ "model": "coder" })).json();
    assert!(shown["template"].as_str().unwrap().contains(".Suffix") && shown["capabilities"][2] == "insert", "{shown}");
}

/// The requests are llama.vim's.
#[test]
fn infill_serves_an_editor() {
    let server = coder();
    let extra = json!([{ "filename": "f", "text": "x".repeat(64), "time": 1 }]);
    let empty =
        json!({ "input_prefix": "", "input_suffix": "", "input_extra": extra, "prompt": "", "cache_prompt": true });
    let warmed = server.post("/infill", merged(empty.clone(), json!({ "n_predict": 0, "samplers": [] }))).json();
    assert_eq!((&warmed["content"], &warmed["tokens_predicted"]), (&json!(""), &json!(0)));
    let fields = json!({ "input_prefix": "P", "prompt": "Q", "n_predict": 9, "top_k": 40, "samplers": ["top_k", "top_p", "infill"] });
    let asked = |more| server.post("/infill", merged(merged(empty.clone(), fields.clone()), more));
    let chosen =
        asked(json!({ "n_indent": 2, "response_fields": ["content", "timings/cache_n", "stop_type", "absent"] }));
    assert_eq!(chosen.json(), json!({ "content": "a\n  b\n", "timings/cache_n": 64, "stop_type": "limit" }));
    // A nanosecond is over before any line is.
    assert_eq!(asked(json!({ "t_max_predict_ms": 1e-6 })).json()["content"], "a\n");
    let two = asked(json!({ "n_cmpl": 2, "stop": ["b"], "n_probs": 1 })).json();
    assert_eq!([&two[1]["content"], &two[1]["stop_type"], &two[1]["stopping_word"]], ["a\n  ", "word", "b"]);
    assert_eq!(two[1]["completion_probabilities"][0]["top_logprobs"][0]["token"], "a");
    let events = asked(json!({ "stream": true })).named_events();
    assert_eq!([joined(&events, "/content"), joined(&events, "/stop_type")], ["a\n  b\nc", "eos"]);
    assert_eq!(
        asked(json!({ "input_suffix": null })).fails_as_llama(400, "input_suffix is required"),
        "invalid_request_error"
    );
    assert_eq!(asked(json!({ "response_fields": vec!["stop_type"; 64] })).json(), json!({ "stop_type": "eos" }));
    asked(json!({ "response_fields": vec!["stop_type"; 65] })).fails_as_llama(400, "may have 64 paths");
    asked(json!({ "input_extra": [{}] })).fails_as_llama(400, "input_extra[0]: text is required");
}

#[test]
fn text_is_tokenized_without_loading_its_model() {
    let server = Server::tiny(as_usual);
    let (space, byte) = (259, |byte: u8| u32::from(byte) + 3);
    for (fields, tokens) in [
        (json!({ "content": "a</s>" }), json!([space, byte(b'a'), 2])),
        (json!({ "content": "<s>" }), json!([1])),
        (json!({ "content": "a", "add_special": true }), json!([1, space, byte(b'a')])),
        (json!({ "content": "<s>", "parse_special": false }), json!([space, byte(b'<'), byte(b's'), byte(b'>')])),
        (json!({ "content": "</s>é", "with_pieces": true }), {
            let pieces =
                [(2, json!("</s>")), (space, json!(" ")), (byte(0xc3), json!([0xc3])), (byte(0xa9), json!([0xa9]))];
            pieces.map(|(id, piece)| json!({ "id": id, "piece": piece })).into()
        }),
        (json!({}), json!([])),
    ] {
        assert_eq!(server.post("/tokenize", fields).json()["tokens"], tokens);
    }
    server.post("/detokenize", json!({ "tokens": [260] })).fails_as_llama(400, "no token 260");
    assert_eq!(server.loaded(), [""; 0]);
}
