//! Tool calls while they are written, and beside a format.

use onecopy::frontend::ChosenTemplate;
use onecopy_testkit::client::{joined, merged, user};
use onecopy_testkit::scripted::saying;
use serde_json::{Value, json};

use crate::running::{Server, Setup, as_usual};

const CHAT: &str = "/v1/chat/completions";
const START: &str = r#"{"name": "f", "arguments": {"a": "x"#;

fn asked(fields: Value) -> Value {
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": { "type": "object" } } }]);
    merged(json!({ "messages": user("Hi"), "tools": tools, "temperature": 0, "max_tokens": 99 }), fields)
}

/// The pieces of a stream's arguments, its text and its reason.
fn streamed(server: &Server, fields: Value) -> (Vec<String>, String, String) {
    let chunks = server.post(CHAT, merged(asked(fields), json!({ "stream": true }))).events();
    let pieces = chunks.chunks(1).map(|chunk| joined(chunk, "/choices/0/delta/tool_calls/0/function/arguments"));
    let [text, reason] =
        ["delta/content", "finish_reason"].map(|field| joined(&chunks, &format!("/choices/0/{field}")));
    (pieces.filter(|piece| !piece.is_empty()).collect(), text, reason)
}

#[test]
fn arguments_come_in_pieces_and_a_malformed_call_fails_its_stream() {
    let models = [
        ("good", &saying(&["<tool_call>", START, "y", "\"}}", "</tool_call>"])[..]),
        ("required", &saying(&[START, "y", "\"}}"])),
        ("malformed", &saying(&["<tool_call>", START, "y", "\" z}}", "</tool_call>"])),
    ];
    let server = Server::with(&models, as_usual);
    let malformed = format!("<tool_call>{START}y\" z}}}}</tool_call>");
    for (fields, last, text, reason) in [
        (json!({ "model": "good" }), Some("\"}"), "", "tool_calls"),
        (json!({ "model": "required", "tool_choice": "required" }), Some("\""), "", "tool_calls"),
        (json!({ "model": "good", "max_tokens": 3 }), None, "", "length"),
    ] {
        let closing = fields.get("tool_choice").map(|_| "}");
        let pieces = [r#"{"a":"x"#, "y"].into_iter().chain(last).chain(closing).map(str::to_owned).collect();
        assert_eq!(streamed(&server, fields), (pieces, text.into(), reason.into()));
    }
    let tool = json!([{ "type": "function", "name": "f", "input_schema": {}, "function": { "name": "f" } }]);
    for path in [CHAT, "/v1/messages", "/v1/responses"] {
        let sent = server
            .post(path, asked(json!({ "model": "malformed", "stream": true, "tools": tool, "input": "Hi" })))
            .body;
        let ends_call = ["content_block_stop", ".done", "[DONE]"].iter().any(|end| sent.contains(end));
        assert!(sent.trim_end().lines().last().unwrap().contains("malformed tool call") && !ends_call, "{sent}");
    }
    let whole = server.post(CHAT, asked(json!({ "model": "malformed" }))).json();
    assert_eq!(whole["choices"][0]["message"], json!({ "role": "assistant", "content": malformed }));
    let lines = server.post("/api/chat", asked(json!({ "model": "good" }))).lines();
    assert_eq!(
        (lines.len(), &lines[0]["message"]["tool_calls"][0]["function"]["arguments"]),
        (2, &json!({ "a": "xy" }))
    );
}

#[test]
fn a_reply_ends_with_its_first_call_unless_calls_may_be_parallel() {
    let calls = [1, 2].map(|n| format!(r#"<tool_call>{{"name": "f", "arguments": {{"n": {n}}}}}</tool_call>"#));
    let server = Server::with(&[("m", &saying(&[&calls[0], &calls[1]]))], as_usual);
    for (are_parallel, arguments) in [(true, r#"{"n":1} {"n":2}"#), (false, r#"{"n":1}"#)] {
        let (pieces, _, reason) = streamed(&server, json!({ "parallel_tool_calls": are_parallel }));
        assert_eq!((&*pieces.join(" "), &*reason), (arguments, "tool_calls"));
    }
}

#[test]
fn with_tools_and_a_format_either_may_be_the_answer() {
    let rest = r#"{"name": "f", "arguments": {}}</tool_call>"#;
    let models = [
        ("calls", &saying(&["\n\n", "<tool", "_call>", rest])[..]),
        ("answers", &saying(&["\n", "[", "7]"])),
        ("chats", &saying(&["Well"])),
        ("marks_up", &saying(&["<", "p>", "<tool_call>"])),
    ];
    let server = Server::with(&models, as_usual);
    let schema = json!({ "const": [7] });
    let format =
        json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } }, "format": schema });
    for (model, name, answer) in [("calls", json!("f"), ""), ("answers", Value::Null, "[7]")] {
        let request = merged(asked(format.clone()), json!({ "model": model, "stream": false }));
        let of_openai = server.post(CHAT, request.clone()).json()["choices"][0]["message"].take();
        for message in [of_openai, server.post("/api/chat", request).json()["message"].take()] {
            let content = message["content"].as_str().unwrap_or_default();
            assert_eq!((&message["tool_calls"][0]["function"]["name"], content.trim()), (&name, answer));
        }
    }
    let opening = merged(asked(format.clone()), json!({ "model": "chats", "max_tokens": 1, "logit_bias": [["[", 1]] }));
    assert_ne!(server.post(CHAT, opening).json()["choices"][0]["message"]["content"], "Well");

    let opening =
        merged(asked(format.clone()), json!({ "model": "marks_up", "max_tokens": 1, "logit_bias": [["[", 1]] }));
    assert_ne!(server.post(CHAT, opening).json()["choices"][0]["message"]["content"], "<");

    // Llama 3 opens a call with no mark.
    let llama =
        "<|start_header_id|>{{ tools | tojson }} \"parameters\": {% for m in messages %}{{ m.content }}{% endfor %}";
    let server = Server::with(&[("m", &saying(&["{\"name\": \"f\",", " \"parameters\": {}}"]))], |setup| {
        setup.settings.chat_template = Some(ChosenTemplate::Jinja(llama.into()));
    });
    assert_eq!(streamed(&server, format), (vec!["{".into(), "}".into()], String::new(), "tool_calls".into()));
}

#[test]
fn a_call_to_a_strict_tool_fits_its_schema_in_any_convention() {
    let with = |marks: &str| {
        let template =
            format!("{marks} {{{{ tools | tojson }}}} {{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}");
        move |setup: &mut Setup| setup.settings.chat_template = Some(ChosenTemplate::Jinja(template))
    };
    let wrong = r#"{"a": 1}"#;
    for (marks, pieces) in [
        ("<tool_call> arguments", &["<tool_call>", "\n", r#"{"name": "f", "arguments": "#, wrong, "}</tool_call>"][..]),
        (
            "<tool_call><function=<parameter=",
            &["<tool_call>", "<function=f><parameter=a>1</parameter></function></tool_call>"],
        ),
        (r#"<|start_header_id|> "parameters": "#, &[r#"{"name": "f", "parameters":"#, wrong, "}"]),
    ] {
        let server = Server::with(&[("m", &saying(pieces))], with(marks));
        for (strict, expected) in [(false, r#"{"a":1}"#), (true, r#"{"a":7}"#)] {
            let parameters = json!({ "type": "object", "properties": { "a": { "const": 7 } }, "required": ["a"] });
            let tool = json!({ "name": "f", "parameters": parameters, "strict": strict });
            // Once it has left its script, the model would write white space wherever it may.
            let unspaced = [3 + 9, 3 + 10, 3 + 13, 3 + 32, 259].map(|token| json!([token, false]));
            let fields = json!({ "tools": [{ "type": "function", "function": tool }], "parallel_tool_calls": false, "logit_bias": unspaced });
            let (arguments, text, _) = streamed(&server, fields);
            assert_eq!((&*arguments.concat(), &*text), (expected, ""), "{marks}");
        }
    }
}
