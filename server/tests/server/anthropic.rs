//! Anthropic's Messages API. The shapes are those of its reference.

use onecopy::frontend::ChosenTemplate;
use onecopy_testkit::client::{joined, merged, user};
use onecopy_testkit::scripted::saying;
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

const MESSAGES: &str = "/v1/messages";
const COUNT: &str = "/v1/messages/count_tokens";
const CALL: [&str; 4] = ["<tool_call>", r#"{"name": "f", "arguments": {"a": "x"#, r#"y"}}"#, "</tool_call>"];

fn asked(fields: Value) -> Value {
    merged(json!({ "messages": user("Hi"), "max_tokens": 99, "temperature": 0 }), fields)
}

fn tools() -> Value {
    json!([{ "name": "f", "input_schema": { "type": "object" } }, { "type": "web_search_20250305", "name": "web_search" }])
}

#[test]
fn reasoning_text_and_a_call_are_blocks_in_order() {
    let server =
        Server::with(&[("m", &saying(&[&["<think>", "Hm.", "</think>", "So."][..], &CALL].concat()))], as_usual);
    let request = asked(json!({ "tools": tools(), "thinking": { "type": "adaptive" } }));
    let whole = server.post(MESSAGES, request.clone()).json();
    let (id, signature) = (&whole["content"][2]["id"], &whole["content"][0]["signature"]);
    let content = json!([
        { "type": "thinking", "thinking": "Hm.", "signature": signature.as_str().unwrap() },
        { "type": "text", "text": "So." },
        { "type": "tool_use", "id": id.as_str().unwrap(), "name": "f", "input": { "a": "xy" } },
    ]);
    assert_eq!((&whole["content"], &whole["stop_reason"]), (&content, &json!("tool_use")));

    let events = server.post(MESSAGES, merged(request, json!({ "stream": true }))).named_events();
    let gist = |event: &Value| {
        let kind = [&event["delta"]["type"], &event["content_block"]["type"], &event["type"]]
            .into_iter()
            .find_map(Value::as_str);
        format!("{}{}", kind.unwrap(), event["index"].as_u64().map(|index| index.to_string()).unwrap_or_default())
    };
    let expected = "message_start thinking0 thinking_delta0 signature_delta0 content_block_stop0 text1 text_delta1 \
        content_block_stop1 tool_use2 input_json_delta2 input_json_delta2 content_block_stop2 message_delta message_stop";
    assert_eq!(Vec::from_iter(events.iter().map(gist)).join(" "), expected);
    assert_eq!(joined(&events, "/delta/partial_json"), r#"{"a":"xy"}"#);
    let prompt = whole["usage"]["input_tokens"].as_u64().unwrap();
    let usage = json!({ "input_tokens": 1, "cache_creation_input_tokens": 0, "cache_read_input_tokens": prompt - 1, "output_tokens": 9 });
    assert_eq!((&events[0]["message"]["usage"]["input_tokens"], &events[12]["usage"]), (&json!(prompt), &usage));
}

#[test]
fn each_ending_has_its_reason() {
    let server = Server::with(&[("m", &saying(&["One", " two", " three"]))], |setup| setup.options.context = Some(32));
    let filling = user(&"a".repeat(7));
    for (fields, text, reason, sequence) in [
        (json!({}), "One two three", "end_turn", None),
        (json!({ "max_tokens": 1 }), "One", "max_tokens", None),
        (json!({ "stop_sequences": ["x", "o th"] }), "One tw", "stop_sequence", Some("o th")),
        (json!({ "messages": filling }), "One two", "model_context_window_exceeded", None),
    ] {
        let answer = server.post(MESSAGES, asked(fields)).json();
        let found = [&answer["content"][0]["text"], &answer["stop_reason"], &answer["stop_sequence"]];
        assert_eq!(found, [&json!(text), &json!(reason), &json!(sequence)]);
    }
}

#[test]
fn an_exchange_is_counted_as_the_same_chat_is_and_loads_nothing() {
    let server = Server::with(&[("m", &saying(&["Yes"]))], as_usual);
    let text = |text| json!({ "type": "text", "text": text });
    let document = json!({ "type": "document", "title": "T", "source": { "type": "text", "data": "D" } });
    let messages = json!([
        { "role": "user", "content": [document, text("Q")] },
        { "role": "assistant", "content": [text("So.")] },
        { "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "f", "input": { "a": 1 } }] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "1", "content": [text("R")], "is_error": true }, text("U")] },
    ]);
    let system = [text("x-anthropic-billing-header: cc_version=2; cch=a1b2c;"), text("S")];
    let counted = server.post(COUNT, json!({ "system": system, "messages": messages, "tools": tools() })).json();
    assert_eq!(server.loaded(), [""; 0]);
    let call = json!({ "id": "1", "function": { "name": "f", "arguments": r#"{"a": 1}"# } });
    let chat = json!({
        "messages": [
            { "role": "system", "content": "S" },
            { "role": "user", "content": "T\nD\nQ" },
            { "role": "assistant", "content": "So.", "tool_calls": [call] },
            { "role": "tool", "tool_call_id": "1", "content": "Error: R" },
            { "role": "user", "content": "U" },
        ],
        "tools": [{ "type": "function", "function": { "name": "f", "parameters": { "type": "object" } } }],
        "reasoning_effort": "none",
    });
    assert_eq!(counted["input_tokens"], server.post("/v1/chat/completions", chat).json()["usage"]["prompt_tokens"]);
}

#[test]
fn a_tool_choice_or_a_format_is_obeyed() {
    let server =
        Server::with(&[("m", &saying(&[&CALL[..], &[r#"<tool_call>{"name": "f"}</tool_call>"#]].concat()))], as_usual);
    let kinds = |fields| {
        let answer = server.post(MESSAGES, merged(asked(json!({ "tools": tools() })), fields)).json();
        joined(answer["content"].as_array().unwrap(), "/type")
    };
    assert_eq!(kinds(json!({})), "tool_usetool_use");
    assert_eq!(kinds(json!({ "tool_choice": { "type": "auto", "disable_parallel_tool_use": true } })), "tool_use");
    assert_eq!(kinds(json!({ "tool_choice": { "type": "none" } })), "text");
    let tool = json!([{ "name": "g", "input_schema": { "properties": {} } }]);
    for choice in [json!({ "type": "any" }), json!({ "type": "tool", "name": "g" })] {
        let answer =
            server.post(MESSAGES, asked(json!({ "tools": tool, "tool_choice": choice, "max_tokens": 999 }))).json();
        assert_eq!((&answer["content"][0]["name"], &answer["stop_reason"]), (&json!("g"), &json!("tool_use")));
    }
    let format = json!({ "format": { "type": "json_schema", "schema": { "const": 7 } } });
    assert_eq!(server.post(MESSAGES, asked(json!({ "output_config": format }))).json()["content"][0]["text"], "7");
}

/// Claude Code's billing header differs in each request, and a system message follows each result.
#[test]
fn an_agents_turns_reuse_the_prompt_before_them() {
    let gathering = "{{ tools | tojson }}<tool_call> arguments{% for m in messages if m.role == 'system' %}{{ m.content }}\
        {% endfor %}{% for m in messages if m.role != 'system' %}[{{ m.content }}{{ m.tool_calls }}]{% endfor %}";
    for template in [ChosenTemplate::BuiltIn("qwen35".into()), ChosenTemplate::Jinja(gathering.into())] {
        let server = Server::with(&[("m", &saying(&["Yes"]))], |setup| setup.settings.chat_template = Some(template));
        let (mut messages, mut earlier) = (vec![user(&"Do it. ".repeat(20))[0].take()], 0);
        for turn in 0..4 {
            let system = json!([{ "type": "text", "text": format!("x-anthropic-billing-header: cch={turn};") }, { "type": "text", "text": "S" }]);
            let request = asked(json!({ "system": system, "messages": messages, "tools": tools() }));
            let usage = server.post(MESSAGES, request).json()["usage"].take();
            let [new, cached] = ["input_tokens", "cache_read_input_tokens"].map(|name| usage[name].as_u64().unwrap());
            assert!(cached >= earlier, "{turn}: {usage} after {earlier}");
            earlier = new + cached;
            messages.extend([
                json!({ "role": "assistant", "content": [{ "type": "tool_use", "id": turn.to_string(), "name": "f", "input": {} }] }),
                json!({ "role": "user", "content": [{ "type": "tool_result", "tool_use_id": turn.to_string(), "content": "R".repeat(99) }] }),
                json!({ "role": "system", "content": format!("{turn} tokens are left.") }),
            ]);
        }
    }
}

#[test]
fn errors_have_anthropics_shape() {
    let server = Server::with(&[("m", &saying(&["Yes"]))], |setup| setup.options.context = Some(32));
    let with = |block: Value| json!({ "messages": [{ "role": "user", "content": [block] }] });
    for (fields, words) in [
        (json!({ "messages": user(&"a".repeat(40)) }), "prompt is too long: 64 tokens > 32 maximum"),
        (json!({ "messages": [] }), "messages is required"),
        (with(json!({ "type": "audio" })), "messages[0]: content of type \"audio\""),
        (with(json!({ "type": "document", "source": { "type": "base64" } })), "document (base64)"),
        (with(json!({ "type": "tool_use" })), "cannot have the role user"),
        (json!({ "tools": [{}] }), "tools[0]: name is required"),
        (json!({ "tools": tools(), "tool_choice": { "type": "tool", "name": "web_search" } }), "not in tools"),
        (json!({ "mcp_servers": [{}] }), "mcp_servers"),
        (json!({ "stop_sequences": [1] }), "stop_sequences should be"),
    ] {
        let answer = server.post(MESSAGES, merged(asked(fields), json!({ "stream": true })));
        assert_eq!(answer.fails_as_anthropic(400, words), "invalid_request_error");
    }
    assert_eq!(
        server.post(COUNT, asked(json!({ "model": "absent" }))).fails_as_anthropic(404, "absent"),
        "not_found_error"
    );
    server.get("/v1/messages/batches").fails_as_anthropic(404, "no route");
}
