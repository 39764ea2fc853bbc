//! OpenAI's routes.

use base64::Engine;
use onecopy_testkit::client::{joined, merged, user};
use onecopy_testkit::scripted::{TOOL_TEMPLATE, saying};
use onecopy_testkit::tiny::{TINY, TinyModel};
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

const CHAT: &str = "/v1/chat/completions";

fn chat(fields: Value) -> Value {
    merged(json!({ "model": "tiny", "messages": user("Hello"), "temperature": 0, "max_completion_tokens": 12 }), fields)
}

#[test]
fn models_are_listed() {
    let server = Server::tiny(as_usual);
    let list = server.get("/v1/models").json();
    assert_eq!((&list["object"], &list["data"][0]["id"]), (&json!("list"), &json!("tiny:latest")));
    assert!(list["data"][0]["object"] == "model" && list["data"][0]["created"].is_u64());
    assert_eq!(server.get("/v1/models/tiny%3Alatest").json(), list["data"][0]);
    assert_eq!(server.get("/v1/models/hf.co/a/b").fails_as_openai(404, "hf.co/a/b"), "model_not_found");
}

#[test]
fn completions_say_what_ollamas_routes_say() {
    let server = Server::tiny(as_usual);
    let expected = server.ask("/api/generate", json!({ "prompt": "Hello\nthere", "system": "S" }));
    let parts = json!([{ "type": "text", "text": "Hello" }, { "type": "text", "text": "there" }]);
    let request =
        chat(json!({ "messages": [{ "role": "developer", "content": "S" }, { "role": "user", "content": parts }] }));
    let whole = server.post(CHAT, request.clone()).json();
    assert_eq!(whole["choices"][0]["message"], json!({ "role": "assistant", "content": expected["response"] }));
    assert_eq!(
        (&whole["object"], &whole["choices"][0]["finish_reason"]),
        (&json!("chat.completion"), &json!("length"))
    );
    let prompt = expected["prompt_eval_count"].as_u64().unwrap();
    let usage = json!({
        "prompt_tokens": prompt,
        "completion_tokens": 12,
        "total_tokens": prompt + 12,
        "prompt_tokens_details": { "cached_tokens": prompt - 1 },
    });
    assert_eq!(whole["usage"], usage);

    let streamed = json!({ "stream": true, "stream_options": { "include_usage": true } });
    let chunks = server.post(CHAT, merged(request, streamed)).events();
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), expected["response"]);
    assert_eq!(joined(&chunks, "/choices/0/delta/role"), "assistant");
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");
    assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"] && chunk["object"] == "chat.completion.chunk"));
    assert_eq!((&chunks[chunks.len() - 1]["choices"], &chunks[chunks.len() - 1]["usage"]), (&json!([]), &usage));

    let tokens = &expected["context"].as_array().unwrap()[..prompt as usize];
    for prompt in [json!("[system]S[user]Hello\nthere>"), json!([tokens])] {
        let request = json!({ "model": "tiny", "prompt": prompt, "temperature": 0, "max_tokens": 12 });
        assert_eq!(server.post("/v1/completions", request.clone()).json()["choices"][0]["text"], expected["response"]);
        let chunks = server.post("/v1/completions", merged(request, json!({ "stream": true }))).events();
        assert_eq!(joined(&chunks, "/choices/0/text"), expected["response"]);
        assert!(chunks.iter().all(|chunk| chunk["object"] == "text_completion" && chunk.get("usage").is_none()));
    }
}

#[test]
fn reasoning_and_tool_calls_have_their_own_fields() {
    let calls = [1, 2].map(|n| format!(r#"<tool_call>{{"name": "f", "arguments": {{"n": {n}}}}}</tool_call>"#));
    let server = Server::with(&[("tiny", &saying(&["<think>", "Hm.", "</think>", &calls[0], &calls[1]]))], as_usual);
    let request = chat(json!({ "tools": [{ "type": "function", "function": { "name": "f" } }] }));
    let whole = server.post(CHAT, request.clone()).json();
    let (message, reason) = (&whole["choices"][0]["message"], &whole["choices"][0]["finish_reason"]);
    assert_eq!(
        (&message["content"], &message["reasoning"], reason),
        (&Value::Null, &json!("Hm."), &json!("tool_calls"))
    );
    assert_eq!(message["tool_calls"][1]["function"], json!({ "name": "f", "arguments": r#"{"n":2}"# }));
    assert_ne!(message["tool_calls"][0]["id"].as_str().unwrap(), message["tool_calls"][1]["id"]);

    let chunks = server.post(CHAT, merged(request.clone(), json!({ "stream": true }))).events();
    let indices: Vec<_> =
        chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0/index")).collect();
    assert_eq!(indices, [0, 0, 1, 1]);
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "tool_calls");

    let result = |n: usize| json!({ "role": "tool", "tool_call_id": message["tool_calls"][n]["id"], "content": "ok" });
    let messages = json!([user("Hello")[0], message, result(0), result(1)]);
    let next = server.post(CHAT, merged(request.clone(), json!({ "messages": messages }))).json();
    let added = next["usage"]["prompt_tokens"].as_u64().unwrap() - whole["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(added as usize, format!("{};[tool]ok;[tool]ok;[assistant]", calls.concat()).len());
    let without = server.post(CHAT, merged(request, json!({ "tool_choice": "none" }))).json();
    assert_eq!(without["choices"][0]["message"]["content"], calls.concat());
}

#[test]
fn a_schema_or_a_required_call_is_obeyed_by_a_model_that_would_write_noise() {
    let mut tiny = TinyModel::small();
    tiny.metadata.set("tokenizer.chat_template", TOOL_TEMPLATE);
    let server = Server::with(&[("tiny", &tiny.bytes())], as_usual);
    let schema = json!({
        "type": "object",
        "properties": { "unit": { "$ref": "#/$defs/unit" } },
        "required": ["unit"],
        "additionalProperties": false,
        "$defs": { "unit": { "enum": ["C"] } },
    });
    let choice = |fields| {
        let request = merged(chat(fields), json!({ "max_completion_tokens": 1000 }));
        server.post(CHAT, request).json()["choices"][0].take()
    };
    let parsed = |text: &Value| serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap();
    let format = json!({ "type": "json_schema", "json_schema": { "name": "x", "schema": schema } });
    assert_eq!(parsed(&choice(json!({ "response_format": format }))["message"]["content"]), json!({ "unit": "C" }));

    let tools =
        ["f", "g"].map(|name| json!({ "type": "function", "function": { "name": name, "parameters": schema } }));
    let g = json!({ "type": "function", "function": { "name": "g" } });
    let allowed = json!({ "type": "allowed_tools", "allowed_tools": { "mode": "required", "tools": [g] } });
    for (asked, names) in [(json!("required"), "fg"), (g, "g"), (allowed, "g")] {
        let called = choice(json!({ "tools": tools, "tool_choice": asked }));
        let function = &called["message"]["tool_calls"][0]["function"];
        assert!(
            called["finish_reason"] == "tool_calls" && names.contains(function["name"].as_str().unwrap()),
            "{called}"
        );
        assert_eq!(parsed(&function["arguments"]), json!({ "unit": "C" }));
    }
}

#[test]
fn a_call_is_whole_despite_a_stop_and_keeps_a_long_integers_digits() {
    let arguments = r#"{"id":123456789012345678901234567890,"note":"STOP"}"#;
    let call = format!(r#"{{"name":"save","arguments":{arguments}}}"#);
    let server = Server::with(
        &[("required", &saying(&[&call])), ("auto", &saying(&["<tool_call>", &call, "</tool_call>"]))],
        as_usual,
    );
    let properties = json!({ "id": { "type": "integer" }, "note": { "type": "string" } });
    let tools =
        json!([{ "type": "function", "function": { "name": "save", "parameters": { "properties": properties } } }]);
    for choice in ["required", "auto"] {
        let asked = chat(json!({ "model": choice, "tool_choice": choice, "tools": tools, "stop": ["STOP"] }));
        let message = server.post("/v1/chat/completions", asked).json()["choices"][0]["message"].take();
        assert_eq!(message["tool_calls"][0]["function"]["arguments"], arguments, "{choice}: {message}");
    }
    let begun = json!([user("a")[0], { "role": "assistant", "content": &call[..call.len() - 1] }]);
    let asked = chat(
        json!({ "model": "auto", "messages": begun, "tool_choice": "required", "tools": tools, "max_completion_tokens": 99 }),
    );
    let message = server.post(CHAT, asked).json()["choices"][0]["message"].take();
    assert_eq!(message["tool_calls"][0]["function"]["arguments"], arguments, "{message}");
    let by_ollama = json!({ "model": "auto", "messages": user("a"), "tools": tools, "stream": false });
    assert!(server.post("/api/chat", by_ollama).body.contains(arguments));
}

#[test]
fn embeddings_come_as_numbers_or_base64() {
    let server = Server::tiny(as_usual);
    let request = json!({ "model": "tiny", "input": ["a", "bc"] });
    let plain = server.post("/v1/embeddings", request.clone()).json();
    assert_eq!(plain["data"][1]["embedding"], server.ask("/api/embed", request.clone())["embeddings"][1]);
    assert_eq!((&plain["data"][1]["index"], &plain["usage"]["total_tokens"]), (&json!(1), &json!(7)));
    let packed = server.post("/v1/embeddings", merged(request, json!({ "encoding_format": "base64" }))).json();
    let bytes =
        base64::engine::general_purpose::STANDARD.decode(packed["data"][1]["embedding"].as_str().unwrap()).unwrap();
    let numbers: Vec<f32> = serde_json::from_value(plain["data"][1]["embedding"].clone()).unwrap();
    assert_eq!(bytes, numbers.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>());
}

#[test]
fn errors_have_openais_shape() {
    let server = Server::with(&[("tiny", &TINY)], |setup| setup.options.context = Some(32));
    let audio = json!([{ "type": "input_audio", "input_audio": { "data": "aGk=", "format": "wav" } }]);
    for (fields, words) in [
        (json!({ "messages": [] }), "messages is required"),
        (json!({ "messages": [{ "role": "user", "content": audio }] }), "input_audio"),
        (json!({ "modalities": ["text", "audio"] }), "modalities"),
        (json!({ "web_search_options": { "search_context_size": "low" } }), "web_search_options"),
        (json!({ "max_tokens": "a" }), "max_tokens"),
        (json!({ "stop": [1] }), "stop should be"),
        (json!({ "tool_choice": "required" }), "not in tools"),
        (json!({ "response_format": { "type": "json_schema" } }), "schema is required"),
    ] {
        server.post(CHAT, chat(fields)).fails_as_openai(400, words);
    }
    let long = server.post(CHAT, chat(json!({ "messages": user(&"a".repeat(40)), "stream": true })));
    assert_eq!(long.fails_as_openai(400, "49 tokens > 32 maximum"), "context_length_exceeded");
    server.send("POST", CHAT, &[], b"{").fails_as_openai(400, "not JSON");
    server.get("/v1/responses/resp_1").fails_as_openai(404, "no route");
}
