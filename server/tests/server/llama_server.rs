//! What clients and operators of llama-server rely on.

use onecopy::frontend::ChosenTemplate;
use onecopy_testkit::client::{merged, user};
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
