//! Ollama's routes.

use onecopy_testkit::client::{joined, merged, user, usual};
use onecopy_testkit::home::Home;
use onecopy_testkit::scripted::saying;
use onecopy_testkit::tiny::{TINY, TinyModel};
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

/// The text of a vocabulary of bytes.
pub fn spelt(tokens: &Value, count: &Value) -> String {
    let spell = |token: &Value| match token.as_u64().unwrap() {
        1 => "<s>".into(),
        259 => " ".into(),
        byte => char::from((byte - 3) as u8).to_string(),
    };
    tokens.as_array().unwrap()[..count.as_u64().unwrap() as usize].iter().map(spell).collect()
}

fn numbers(vector: &Value) -> Vec<f64> {
    serde_json::from_value(vector.clone()).unwrap()
}

#[test]
fn models_are_listed_and_shown() {
    let home = Home::with(&[]);
    let parameters = br#"{"temperature":0.5,"num_ctx":64,"stop":["A","B"]}"#;
    home.create("tiny/v1", &[("model", &TINY), ("system", b"Be brief."), ("params", parameters)]);
    home.create("tools/latest", &[("model", &saying(&["Hi"]))]);
    let server = Server::at(home, as_usual);
    assert_eq!(server.get("/").body, "Ollama is running");
    assert_eq!(server.send("HEAD", "/", &[], b"").status, 200);
    assert_eq!(server.get("/api/version").json()["version"], "0.24.0");
    assert_eq!(server.get("/health").json(), json!({ "status": "ok" }));

    let tags = server.get("/api/tags").json();
    let tiny = tags["models"].as_array().unwrap().iter().find(|model| model["name"] == "tiny:v1").unwrap();
    assert_eq!((&tiny["model"], &tiny["size"]), (&json!("tiny:v1"), &json!(TINY.len())));
    assert_eq!((&tiny["details"]["family"], &tiny["details"]["quantization_level"]), (&json!("llama"), &json!("F16")));
    assert!(tiny["digest"].as_str().unwrap().len() == 64 && tiny["modified_at"].as_str().unwrap().ends_with('Z'));

    let shown = server.post("/api/show", json!({ "name": "TINY:v1", "model": "" })).json();
    let rows: Vec<_> = shown["parameters"].as_str().unwrap().split_whitespace().collect();
    assert_eq!(rows, ["stop", "\"A\"", "stop", "\"B\"", "temperature", "0.5", "num_ctx", "64"]);
    assert_eq!((&shown["system"], &shown["capabilities"]), (&json!("Be brief."), &json!(["completion"])));
    assert_eq!(shown["model_info"]["llama.block_count"], 2);
    assert_eq!(shown["model_info"].get("tokenizer.ggml.tokens"), None);
    let shown = server.post("/api/show", json!({ "model": "tools" })).json();
    assert_eq!(shown["capabilities"], json!(["completion", "tools", "thinking"]));
    server.post("/api/show", json!({ "model": "tiny" })).fails(404, "not found");
    server.post("/api/show", json!({})).fails(400, "model is required");
}

#[test]
fn an_answer_is_the_same_whether_whole_or_streamed() {
    let server = Server::tiny(as_usual);
    let whole = server.ask("/api/generate", json!({ "prompt": "Hello" }));
    assert_eq!(spelt(&whole["context"], &whole["prompt_eval_count"]), "<s> [user]Hello>");
    assert_eq!((&whole["done_reason"], &whole["eval_count"]), (&json!("length"), &json!(12)));
    let [total, load, prefill, decode] =
        ["total", "load", "prompt_eval", "eval"].map(|name| whole[format!("{name}_duration")].as_u64().unwrap());
    assert!(load > 0 && prefill > 0 && decode > 1 && total > load + prefill + decode, "{whole}");

    let streamed = json!({ "stream": null, "prompt": "Hello", "messages": user("Hello") });
    for (path, text) in [("/api/generate", "/response"), ("/api/chat", "/message/content")] {
        let lines = server.post(path, merged(usual(), streamed.clone())).lines();
        assert_eq!(joined(&lines, text), whole["response"]);
        let (last, rest) = lines.split_last().unwrap();
        assert!(rest.len() > 1 && rest.iter().all(|line| line["done"] == false && line["model"] == "tiny"));
        assert_eq!(
            (&last["done"], last.pointer(text), &last["eval_count"]),
            (&json!(true), Some(&json!("")), &json!(12))
        );
    }
}

#[test]
fn stored_settings_hold_until_a_request_replaces_them() {
    let home = Home::with(&[]);
    let opening = br#"[{"role":"user","content":"a"},{"role":"assistant","content":"b"}]"#;
    let layers = [("model", &TINY[..]), ("system", b"S"), ("messages", opening), ("params", br#"{"num_predict":3}"#)];
    home.create("tiny/latest", &layers);
    let server = Server::at(home, as_usual);
    let prompt_of = |fields| {
        let answer = server.ask("/api/generate", fields);
        (spelt(&answer["context"], &answer["prompt_eval_count"]), answer["eval_count"].clone())
    };
    let stored = prompt_of(json!({ "prompt": "c", "options": { "num_predict": null } }));
    assert_eq!(stored, ("<s> [system]S[user]a[assistant]b[user]c>".into(), json!(3)));
    let replaced = prompt_of(json!({ "prompt": "</s>", "system": "T" }));
    assert_eq!(replaced, ("<s> [system]T[user]a[assistant]b[user]</s>>".into(), json!(12)));
    let raw = server.ask("/api/generate", json!({ "prompt": "</s>", "raw": true }));
    assert_eq!((&raw["prompt_eval_count"], raw.get("context")), (&json!(2), None));
}

#[test]
fn seeds_stops_and_options_that_mean_nothing_here() {
    let server = Server::with(&[("tiny", &TINY), ("counter", &saying(&["one", " t", "wo", " three"]))], as_usual);
    let drawn = |seed: i64| {
        let options =
            json!({ "seed": seed, "temperature": 50, "top_k": 0, "min_p": 0, "use_mmap": false, "num_gpu": 99 });
        server.ask("/api/generate", json!({ "prompt": "a", "options": options }))["context"].take()
    };
    assert!(drawn(1) == drawn(1) && drawn(1) != drawn(2) && drawn(-1) != drawn(-1));
    for (stops, text) in [(json!([]), "one two three"), (json!(["x", "two"]), "one ")] {
        let answer =
            server.ask("/api/generate", json!({ "model": "counter", "prompt": "a", "options": { "stop": stops } }));
        assert_eq!((&answer["response"], &answer["done_reason"]), (&json!(text), &json!("stop")));
    }
    assert_eq!(server.metric("model_loads"), 2.0);
}

#[test]
fn reasoning_and_tool_calls_have_their_own_fields() {
    let call = ["<tool_call>", r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#, "</tool_call>"];
    let thinker = saying(&["<think>", "Hm.", "</think>", "Yes."]);
    let server = Server::with(&[("tiny", &TINY), ("caller", &saying(&call)), ("thinker", &thinker)], as_usual);
    let thought = server.ask("/api/chat", json!({ "model": "thinker", "messages": user("a"), "think": true }));
    assert_eq!(thought["message"], json!({ "role": "assistant", "content": "Yes.", "thinking": "Hm." }));
    let direct = server.ask("/api/generate", json!({ "model": "thinker", "prompt": "a", "think": false }));
    assert_eq!(spelt(&direct["context"], &direct["prompt_eval_count"]), "<s> [user]a;[assistant]now:");
    assert_eq!((&direct["thinking"], &direct["response"]), (&json!("Hm."), &json!("Yes.")));

    let tools = json!([{ "type": "function", "function": { "name": "weather" } }]);
    let asking = json!({ "model": "caller", "messages": user("a"), "tools": tools });
    let called = server.ask("/api/chat", asking.clone());
    let function = json!({ "index": 0, "name": "weather", "arguments": { "city": "Oslo" } });
    assert_eq!(
        (&called["message"]["tool_calls"][0]["function"], &called["message"]["content"]),
        (&function, &json!(""))
    );
    let messages =
        json!([user("a")[0], called["message"], { "role": "tool", "tool_name": "weather", "content": "Rain" }]);
    let next = server.ask("/api/chat", merged(asking, json!({ "messages": messages })));
    let added = next["prompt_eval_count"].as_u64().unwrap() - called["prompt_eval_count"].as_u64().unwrap();
    assert_eq!(added as usize, format!("{};[tool]Rain;[assistant]", call.concat()).len());
    server
        .post("/api/chat", json!({ "model": "tiny", "messages": user("a"), "tools": tools }))
        .fails(400, "support tools");
}

#[test]
fn a_last_message_of_the_assistants_is_continued() {
    let server = Server::with(&[("tiny", &saying(&[" 3"]))], as_usual);
    let answer =
        server.ask("/api/chat", json!({ "messages": [user("a")[0], { "role": "assistant", "content": "1 2" }] }));
    let expected = server.ask("/api/generate", json!({ "prompt": "[user]a;[assistant]1 2", "raw": true }));
    assert_eq!(
        (&answer["prompt_eval_count"], &answer["message"]["content"]),
        (&expected["prompt_eval_count"], &json!(" 3"))
    );
}

#[test]
fn a_last_message_is_continued_under_a_format_and_inside_its_reasoning() {
    let server = Server::with(&[("tiny", &TINY), ("thinker", &saying(&[" two", "</think>", "Done"]))], as_usual);
    let after = |content: &str| json!({ "messages": [user("a")[0], { "role": "assistant", "content": content }] });
    let thought = server.ask("/api/chat", merged(after("<think>One"), json!({ "model": "thinker" })))["message"].take();
    assert_eq!([&thought["thinking"], &thought["content"]], [" two", "Done"]);

    let format = json!({ "format": { "const": { "pet": "cat" } }, "options": { "num_predict": 400 } });
    for (begun, json) in [(r#"{"pet": "c"#, r#"{"pet": "c"#), (r#"Here: {"p"#, r#"{"p"#), ("As in [1]:", "")] {
        let rest = server.ask("/api/chat", merged(after(begun), format.clone()))["message"]["content"].take();
        assert_eq!(
            serde_json::from_str(&[json, rest.as_str().unwrap()].concat()).ok(),
            Some(json!({ "pet": "cat" })),
            "{rest}"
        );
    }
    server.post("/api/chat", merged(merged(usual(), after("[1")), format)).fails(400, "the format does not allow");
}

#[test]
fn neighbouring_messages_of_the_system_or_the_user_are_joined() {
    let server = Server::tiny(as_usual);
    let messages = ["system", "system", "user", "user"].map(|role| json!({ "role": role, "content": "a" }));
    let answer = server.ask("/api/chat", json!({ "messages": messages }));
    let expected = server.ask("/api/generate", json!({ "system": "a\n\na", "prompt": "a\n\na" }));
    assert_eq!(answer["prompt_eval_count"], expected["prompt_eval_count"]);
    assert_eq!(expected["prompt_eval_cached_count"], expected["prompt_eval_count"].as_u64().unwrap() - 1);
}

#[test]
fn a_format_is_obeyed_by_a_model_that_would_write_noise() {
    let server = Server::tiny(as_usual);
    let properties = json!({ "ok": { "type": "boolean" } });
    let schema = json!({ "type": "object", "properties": properties, "required": ["ok"] });
    let answer =
        server.ask("/api/generate", json!({ "prompt": "a", "format": schema, "options": { "num_predict": 400 } }));
    let written: Value = serde_json::from_str(answer["response"].as_str().unwrap()).unwrap();
    assert!(written == json!({ "ok": written["ok"] == true }) && answer["done_reason"] == "stop", "{answer}");
    let any = server.ask("/api/chat", json!({ "messages": user("a"), "format": "json" }));
    assert!(any["message"]["content"].as_str().unwrap().starts_with('{'), "{any}");
}

#[test]
fn embeddings_are_unit_vectors_in_the_order_of_their_inputs() {
    let mut tiny = TinyModel::small();
    tiny.metadata.set("llama.pooling_type", 1_u32);
    let server = Server::with(&[("tiny", &tiny.bytes())], |setup| setup.options.context = Some(16));
    let inputs: Vec<_> = (0..9).map(|index| "ab".repeat(1 + index % 5)).collect();
    let all = server.ask("/api/embed", json!({ "input": inputs }));
    assert_eq!(all["prompt_eval_count"], inputs.iter().map(|text| text.len() + 2).sum::<usize>());
    for (index, input) in inputs.iter().enumerate() {
        let plain = numbers(&server.ask("/api/embeddings", json!({ "prompt": input }))["embedding"]);
        let length = plain.iter().map(|value| value * value).sum::<f64>().sqrt();
        let unit = numbers(&all["embeddings"][index]);
        assert!(unit.len() == 256 && unit.iter().zip(&plain).all(|(unit, plain)| (unit - plain / length).abs() < 1e-4));
    }
    assert_ne!(all["embeddings"][0], all["embeddings"][1]);
    let short = numbers(&server.ask("/api/embed", json!({ "input": "ab", "dimensions": 8 }))["embeddings"][0]);
    assert!(short.len() == 8 && (short.iter().map(|value| value * value).sum::<f64>() - 1.0).abs() < 1e-5);

    let long = json!({ "model": "tiny", "input": ["a", "a".repeat(30)] });
    server.post("/api/embed", long.clone()).fails(400, "input 1 is too long: 32 tokens > 16 maximum");
    assert_eq!(server.ask("/api/embed", merged(long, json!({ "truncate": true })))["prompt_eval_count"], 3 + 16);
    server.post("/api/embed", json!({ "model": "tiny", "input": "a", "dimensions": 257 })).fails(400, "has 256");
    server.post("/api/generate", json!({ "model": "tiny", "prompt": "a" })).fails(400, "makes embeddings");
    assert_eq!(server.post("/api/show", json!({ "model": "tiny" })).json()["capabilities"], json!(["embedding"]));
}

#[test]
fn what_cannot_be_done_is_refused_before_a_model_is_loaded() {
    let server = Server::tiny(as_usual);
    for (path, fields, words) in [
        ("/api/generate", json!({ "images": ["aGk="] }), "images[0]: the image cannot be read"),
        ("/api/generate", json!({ "raw": true, "suffix": "z" }), "suffix"),
        ("/api/generate", json!({ "raw": true, "template": "t" }), "template"),
        ("/api/generate", json!({ "raw": true, "system": "s" }), "raw"),
        ("/api/generate", json!({ "logprobs": true, "top_logprobs": 21 }), "logprobs"),
        ("/api/generate", json!({ "format": "xml" }), "format"),
        ("/api/generate", json!({ "keep_alive": "1 day" }), "keep_alive"),
        ("/api/generate", json!({ "prompt": 1 }), "prompt is not valid"),
        ("/api/generate", json!({ "options": { "temperature": "hot" } }), "temperature should be a number"),
        ("/api/generate", json!({ "options": { "top_p": 2 } }), "top-p is 2"),
        ("/api/chat", json!({ "messages": [{ "role": "user", "images": ["aGk="] }] }), "messages[0]: in images[0]"),
        ("/api/chat", json!({ "messages": [{ "role": "king" }] }), "king"),
        ("/api/chat", json!({ "think": "hard" }), "think"),
        ("/api/chat", json!({ "tools": [{}] }), "tools[0]"),
        ("/api/embed", json!({ "input": [[1, 2]] }), "not token ids"),
        ("/api/generate", json!({ "options": { "stop": vec!["a"; 65] } }), "64 strings"),
        ("/api/generate", json!({ "options": { "stop": "a".repeat(16385) } }), "16 KiB"),
    ] {
        let valid = json!({ "model": "tiny", "prompt": "a", "messages": user("a") });
        server.post(path, merged(valid, fields)).fails(400, words);
    }
    assert_eq!(server.metric("model_loads"), 0.0);
    server
        .post("/api/generate", json!({ "model": "tiny", "prompt": "a", "format": { "type": "cat" } }))
        .fails(400, "schema");
    server.post("/api/generate", json!({ "model": "tiny", "prompt": "a", "context": [999] })).fails(400, "token 999");
    server.post("/api/push", json!({})).fails(501, "/api/push");
    server.get("/api/chat").fails(405, "GET");
    server.get("/api/nothing").fails(404, "no route");
}

#[test]
fn a_present_model_is_pulled_at_once_and_only_ours_is_deleted() {
    let home = Home::with(&[("tiny", &TINY)]);
    home.write("own.gguf", &*TINY);
    let server = Server::at(home, |setup| setup.offered = vec![("own", "own.gguf")]);
    let before = server.home.state();
    for name in ["tiny", "own"] {
        let lines = server.post("/api/pull", json!({ "model": name })).lines();
        assert_eq!((&lines[1]["total"], &lines[1]["completed"]), (&json!(TINY.len()), &json!(TINY.len())));
        assert_eq!(lines.last(), Some(&json!({ "status": "success" })));
        assert_eq!(server.post("/api/pull", json!({ "model": name, "stream": false })).json()["status"], "success");
        server.send("DELETE", "/api/delete", &[], json!({ "model": name }).to_string().as_bytes()).fails(403, name);
    }
    server.send("DELETE", "/api/delete", &[], br#"{"model":"other"}"#).fails(404, "other");
    assert_eq!(server.home.state(), before);
}
