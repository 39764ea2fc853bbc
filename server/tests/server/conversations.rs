//! Conversations as clients send them, and the templates that they go through.

use onecopy_testkit::client::{merged, user};
use onecopy_testkit::home::{Home, LIBRARY};
use onecopy_testkit::scripted::saying;
use onecopy_testkit::tiny::{TINY, TinyModel};
use serde_json::{Value, json};

use crate::ollama::spelt;
use crate::running::{Server, as_usual};

const CHAT: &str = "/v1/chat/completions";

/// The prompt of a request to `/api/generate`, without the BOS and the space that the tokenizer adds.
fn prompt(server: &Server, fields: Value) -> String {
    let answer = server.ask("/api/generate", merged(json!({ "prompt": "Q" }), fields));
    spelt(&answer["context"], &answer["prompt_eval_count"]).trim_start_matches("<s> ").to_owned()
}

fn chat(server: &Server, fields: Value) -> Value {
    let usual = json!({ "model": "tiny", "messages": user("Q"), "temperature": 0, "max_tokens": 4 });
    server.post(CHAT, merged(usual, fields)).json()
}

fn prompt_tokens(server: &Server, fields: Value) -> u64 {
    chat(server, fields)["usage"]["prompt_tokens"].as_u64().unwrap()
}

#[test]
fn each_name_of_one_file_has_its_own_template() {
    let home = Home::with(&[("tiny", &TINY)]);
    let custom = "{{ if .Suffix }}<{{ .Prompt }}|{{ .Suffix }}>{{ else }}({{ .Prompt }}){{ end }}";
    let create = |name: &str, template: &str, config: Option<&[u8]>| {
        let mut manifest = home.manifest(&[("model", &TINY), ("template", template.as_bytes())]);
        let digest = config.map_or(format!("sha256:{}", "0".repeat(64)), |config| home.blob(config));
        manifest["config"] = json!({ "mediaType": "application/vnd.docker.container.image.v1+json", "digest": digest });
        home.name(&format!("{LIBRARY}/{name}/latest"), &manifest);
    };
    create("custom", custom, None);
    create("base", "{{ .Prompt }}", Some(br#"{"renderer": ""}"#));
    create("rendered", custom, Some(br#"{"renderer": "gemma4"}"#));
    create("unknown", "{{ .Prompt }}", None);
    create("broken", "{{ if }}", Some(b"{}"));
    let server = Server::at(home, as_usual);
    let prompts =
        ["tiny", "custom", "base", "rendered", "unknown"].map(|name| prompt(&server, json!({ "model": name })));
    assert_eq!(prompts, ["[user]Q>", "(Q)", "Q", "[user]Q>", "[user]Q>"]);
    server.post("/api/chat", json!({ "model": "broken", "messages": user("Q") })).fails(400, "--chat-template");
    assert_eq!(prompt(&server, json!({ "model": "broken", "template": "{{ .Prompt }}?" })), "Q?");
    assert_eq!(server.metric("model_loads"), 1.0);

    assert_eq!(prompt(&server, json!({ "model": "custom", "suffix": "Z" })), "<Q|Z>");
    let infill = json!({ "model": "tiny", "prompt": "Q", "suffix": "Z" });
    server.post("/v1/completions", infill).fails_as_openai(400, "does not support insert");
    let shown = server.post("/api/show", json!({ "model": "custom" })).json();
    assert_eq!((&shown["template"], &shown["capabilities"]), (&json!(custom), &json!(["completion", "insert"])));
}

#[test]
fn reasoning_is_on_by_default_on_ollamas_routes_and_variables_reach_the_template() {
    let mut tiny = TinyModel::small();
    tiny.metadata.set("tokenizer.chat_template", "{{ messages[0].content }}{{ '!' if enable_thinking }}{{ note }}");
    let server = Server::with(&[("tiny", &tiny.bytes())], as_usual);
    assert_eq!([json!({}), json!({ "think": false })].map(|fields| prompt(&server, fields)), ["Q!", "Q"]);
    let usual = prompt_tokens(&server, json!({}));
    assert_eq!(server.ask("/api/chat", json!({ "messages": user("Q") }))["prompt_eval_count"], usual + 1);
    let variables = json!({ "enable_thinking": true, "note": "</s>", "other": null });
    assert_eq!(prompt_tokens(&server, json!({ "chat_template_kwargs": variables })), usual + "!</s>".len() as u64);
}

#[test]
fn null_is_an_absent_field_at_every_depth() {
    let server = Server::with(&[("tiny", &saying(&["{}"]))], as_usual);
    let request = |with_nulls: bool| {
        let object = |mut fields: Value, absent: &str| {
            absent.split(' ').filter(|_| with_nulls).for_each(|name| fields[name] = Value::Null);
            fields
        };
        let property = object(json!({ "type": "string" }), "description enum items format");
        let schema = object(json!({ "type": "object", "properties": { "a": property } }), "required $defs anyOf");
        let function = object(json!({ "name": "f", "parameters": schema }), "description strict");
        let call = object(json!({ "function": object(json!({ "name": "f" }), "arguments index") }), "id type");
        let absent = "content name images tool_calls function_call tool_call_id refusal reasoning";
        let messages = [
            json!({ "role": "user", "content": [object(json!({ "type": "text", "text": "Q" }), "image_url")] }),
            object(json!({ "role": "assistant", "tool_calls": [call] }), "content function_call"),
            object(json!({ "role": "tool" }), absent),
        ];
        let fields = json!({
            "model": "tiny",
            "stream": false,
            "messages": messages,
            "tools": [object(json!({ "function": function }), "type items")],
            "format": schema,
            "response_format": { "type": "json_schema", "json_schema": object(json!({ "schema": schema }), "strict") },
            "options": object(json!({}), "stop num_ctx seed"),
            "stream_options": object(json!({}), "include_usage"),
        });
        object(fields, "stop n max_tokens tool_choice functions think reasoning keep_alive chat_template_kwargs")
    };
    for (path, count) in [(CHAT, "/usage/prompt_tokens"), ("/api/chat", "/prompt_eval_count")] {
        let [without, with] = [false, true].map(|with_nulls| server.post(path, request(with_nulls)).json());
        assert_eq!(with.pointer(count).unwrap(), without.pointer(count).unwrap(), "{path}");
    }
}

#[test]
fn functions_are_called_and_answered_in_the_older_form() {
    let call = r#"<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>"#;
    let server = Server::with(&[("tiny", &saying(&[call]))], as_usual);
    let request = json!({ "functions": [{ "name": "f" }], "function_call": "auto" });
    let first = chat(&server, request.clone());
    let (called, reason) = (&first["choices"][0]["message"]["function_call"], &first["choices"][0]["finish_reason"]);
    assert_eq!((called, reason), (&json!({ "name": "f", "arguments": r#"{"n":1}"# }), &json!("function_call")));

    let result = json!({ "role": "function", "name": "f", "content": "ok" });
    let messages = json!([user("Q")[0], { "role": "assistant", "function_call": called }, result]);
    let added = prompt_tokens(&server, merged(request, json!({ "messages": messages })))
        - first["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(added as usize, format!("[assistant]{call};[tool]ok;").len());
}

#[test]
fn earlier_arguments_that_broke_off_stay_in_the_prompt() {
    let server = Server::with(&[("tiny", &saying(&["Ok"]))], as_usual);
    let tokens = |arguments: &str| {
        let call = json!({ "function": { "name": "f", "arguments": arguments } });
        prompt_tokens(&server, json!({ "messages": [{ "role": "assistant", "tool_calls": [call] }, user("Q")[0]] }))
    };
    assert_eq!(tokens(r#"{"a": "bc"#), tokens(r#"{"arguments": "{\"a\": \"bc"}"#));
}

#[test]
fn a_limit_of_zero_is_none_in_a_chat_and_no_tokens_in_a_completion() {
    let server = Server::with(&[("tiny", &saying(&["Ok"]))], as_usual);
    assert_eq!(chat(&server, json!({ "max_tokens": 0 }))["choices"][0]["message"]["content"], "Ok");
    let request = json!({ "model": "tiny", "prompt": "Q", "max_tokens": 0 });
    let choice = server.post("/v1/completions", request).json()["choices"][0].take();
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!(""), &json!("length")));
}
