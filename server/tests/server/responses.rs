//! OpenAI's Responses API. The shapes are those of its reference, and the requests are Codex's.

use onecopy_testkit::client::{joined, merged, user};
use onecopy_testkit::scripted::saying;
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

const RESPONSES: &str = "/v1/responses";
const PATCH: [&str; 4] = [r#"<tool_call>{"name": "patch", "arguments": {"#, r#""input": "a\n"#, r#"\"b\""#, r#""}}"#];

fn asked(fields: Value) -> Value {
    let namespace = json!({ "type": "namespace", "name": "mcp__notes", "description": "N", "tools": [{ "type": "function", "name": "f" }] });
    let patch = json!({ "type": "custom", "name": "patch", "format": { "type": "grammar", "syntax": "lark", "definition": "G" } });
    merged(json!({ "input": "Hi", "temperature": 0, "tools": [{ "type": "web_search" }, namespace, patch] }), fields)
}

/// The events of a stream, whose last has the items that the same request gets whole.
fn streamed(server: &Server, fields: Value) -> Vec<Value> {
    let whole = server.post(RESPONSES, asked(fields.clone())).json();
    let events = server.post(RESPONSES, merged(asked(fields), json!({ "stream": true }))).named_events();
    let without_ids = |response: &Value| {
        let items = response["output"].as_array().unwrap().iter();
        Vec::from_iter(items.map(|item| merged(item.clone(), json!({ "id": null, "call_id": null }))))
    };
    assert_eq!(without_ids(&events.last().unwrap()["response"]), without_ids(&whole));
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    events
}

fn kinds(events: &[Value]) -> String {
    joined(events, "/type").replace("response.", " ")
}

#[test]
fn reasoning_text_and_a_call_are_items_in_order() {
    let call = r#"<tool_call>{"name": "mcp__notes__f", "arguments": {"a": 1}}</tool_call>"#;
    let server = Server::with(&[("m", &saying(&["<think>", "Hm.", "</think>", "So.", call]))], as_usual);
    let events =
        streamed(&server, json!({ "include": ["reasoning.encrypted_content", "message.output_text.logprobs"] }));
    let text = |name| {
        format!("output_item.added content_part.added {name}.delta {name}.done content_part.done output_item.done")
    };
    let called = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    assert_eq!(
        kinds(&events),
        format!(" created in_progress {} {} {called} completed", text("reasoning_text"), text("output_text"))
    );
    let response = &events.last().unwrap()["response"];
    let [reasoning, message, call] = &response["output"].as_array().unwrap()[..] else { panic!("{response}") };
    assert_eq!(reasoning["content"], json!([{ "type": "reasoning_text", "text": "Hm." }]));
    assert_eq!(joined(message["content"][0]["logprobs"].as_array().unwrap(), "/token"), "So.");
    assert_eq!([&call["namespace"], &call["name"], &call["arguments"]], ["mcp__notes", "f", r#"{"a":1}"#]);

    let output = json!({ "type": "function_call_output", "call_id": call["call_id"], "output": [{ "type": "input_text", "text": "R" }] });
    let next =
        server.post(RESPONSES, asked(json!({ "input": [user("Hi")[0], reasoning, message, call, output] }))).json();
    let [first, second] =
        [response, &next].map(|response| response["usage"]["input_tokens"].as_u64().unwrap() as usize);
    let written = r#"So.<tool_call>{"name": "mcp__notes__f", "arguments": {"a": 1}}</tool_call>;[tool]R;[assistant]"#;
    assert_eq!(second - first, written.len());
    assert!(next["usage"]["input_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize >= first);
}

#[test]
fn tools_reach_the_model_as_functions() {
    let server = Server::with(&[("m", &saying(&["Yes"]))], as_usual);
    let input = json!({ "type": "string", "description": "The tool's whole input, as plain text. It must match this lark grammar:\nG" });
    let parameters = json!({ "type": "object", "properties": { "input": input }, "required": ["input"] });
    let functions =
        [json!({ "name": "mcp__notes__f", "description": "N" }), json!({ "name": "patch", "parameters": parameters })];
    let tools = functions.map(|function| json!({ "type": "function", "function": function }));
    let chat = server.post("/v1/chat/completions", json!({ "messages": user("Hi"), "tools": tools })).json();
    let usage = server.post(RESPONSES, asked(json!({}))).json()["usage"].take();
    assert_eq!(usage["input_tokens"], chat["usage"]["prompt_tokens"]);
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"].as_u64().unwrap() - 1);
    let chosen = server.post(RESPONSES, asked(json!({ "tool_choice": { "type": "function", "name": "f" } }))).json();
    assert_eq!([&chosen["output"][0]["namespace"], &chosen["output"][0]["name"]], ["mcp__notes", "f"]);
}

#[test]
fn a_custom_tool_gets_raw_text_and_is_never_done_if_that_is_cut_short() {
    let server = Server::with(&[("m", &saying(&PATCH))], as_usual);
    let events = streamed(&server, json!({}));
    assert_eq!(Vec::from_iter(events.iter().filter_map(|event| event["delta"].as_str())), ["a\n", "\"b\""]);
    let item = &events[events.len() - 2]["item"];
    assert_eq!([&item["type"], &item["name"], &item["input"]], ["custom_tool_call", "patch", "a\n\"b\""]);
    let output = json!({ "type": "custom_tool_call_output", "call_id": item["call_id"], "output": "R" });
    let next = server.post(RESPONSES, asked(json!({ "input": [user("Hi")[0], item, output] }))).json();
    let [first, second] = [&events[events.len() - 1]["response"], &next]
        .map(|response| response["usage"]["input_tokens"].as_u64().unwrap());
    assert_eq!((second - first) as usize, format!("{}</tool_call>;[tool]R;[assistant]", PATCH.concat()).len());

    let cut = server.post(RESPONSES, asked(json!({ "max_output_tokens": 2, "stream": true }))).named_events();
    assert_eq!(kinds(&cut), " created in_progress output_item.added custom_tool_call_input.delta incomplete");
    let response = &cut[4]["response"];
    assert_eq!(
        [&response["output"][0]["status"], &response["incomplete_details"]["reason"]],
        ["incomplete", "max_output_tokens"]
    );
}

#[test]
fn what_needs_state_is_refused_and_an_overflow_is_a_failed_response() {
    let server = Server::with(&[("m", &saying(&["Yes"]))], |setup| setup.options.context = Some(32));
    let image = json!([{ "role": "user", "content": [{ "type": "input_image", "file_id": "a" }] }]);
    for (fields, words) in [
        (json!({ "previous_response_id": "resp_1" }), "previous_response_id"),
        (json!({ "conversation": "conv_1" }), "conversation"),
        (json!({ "background": true }), "background"),
        (json!({ "input": [{ "id": "msg_1" }] }), "input[0]: an item of type \"item_reference\""),
        (json!({ "input": image }), "file_id"),
        (json!({ "tools": [{ "type": "namespace", "name": "n".repeat(257) }] }), "256 bytes"),
        (json!({ "response_format": { "type": "json_object" } }), "text.format"),
        (json!({ "input": null }), "input is required"),
        (json!({ "tool_choice": { "type": "web_search" } }), "not in tools"),
        (json!({ "text": { "format": { "type": "json_schema" } } }), "text.format"),
    ] {
        server.post(RESPONSES, merged(asked(fields), json!({ "stream": true }))).fails_as_openai(400, words);
    }
    assert_eq!(server.post(RESPONSES, asked(json!({}))).fails_as_openai(400, "too long"), "context_length_exceeded");
    let events = server.post(RESPONSES, asked(json!({ "stream": true }))).named_events();
    assert_eq!(kinds(&events), " created in_progress failed");
    assert_eq!(events[2]["response"]["error"]["code"], "context_length_exceeded");
    let turns = json!([user(&"a".repeat(40))[0], { "role": "assistant", "content": "b" }, user("c")[0]]);
    let format = json!({ "format": { "type": "json_schema", "name": "n", "schema": { "const": 7 } } });
    let short = server.post(RESPONSES, json!({ "input": turns, "truncation": "auto", "text": format })).json();
    assert_eq!((&short["truncated_messages"], &short["output"][0]["content"][0]["text"]), (&json!(2), &json!("7")));
}
