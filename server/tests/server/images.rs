//! Images in every protocol. The model's weights are random, so its logprobs tell what it was shown.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use onecopy::Projector;
use onecopy_testkit::client::merged;
use onecopy_testkit::home::Home;
use onecopy_testkit::seeing::{self, BLUE, IMAGE_TOKENS, RED};
use onecopy_testkit::tiny::VOCABULARY;
use serde_json::{Value, json};

use crate::running::{Server, Setup, as_usual};

const CHAT: &str = "/v1/chat/completions";

/// `tiny` sees, `blind` has the same weights and no projector, and `odd` has another model's.
fn server(change: impl FnOnce(&mut Setup)) -> Server {
    let (home, model) = (Home::with(&[]), seeing::model().bytes());
    home.create("tiny/latest", &[("model", &model), ("projector", &seeing::projector(256).bytes())]);
    home.create("odd/latest", &[("model", &model), ("projector", &seeing::projector(64).bytes())]);
    home.create("blind/latest", &[("model", &model)]);
    Server::at(home, change)
}

fn user(content: Value) -> Value {
    json!([{ "role": "user", "content": content }])
}

fn url(base64: &str) -> String {
    format!("data:image/png;base64,{base64}")
}

/// The length of the prompt and the first token's logprob, of one of Ollama's routes.
#[track_caller]
fn seen(server: &Server, path: &str, fields: Value) -> (u64, f64) {
    let usual = json!({ "model": "tiny", "stream": false, "logprobs": true, "options": { "num_predict": 1, "temperature": 0 } });
    let answer = server.post(path, merged(usual, fields)).json();
    let figures = answer["prompt_eval_count"].as_u64().zip(answer["logprobs"][0]["logprob"].as_f64());
    figures.unwrap_or_else(|| panic!("{answer}"))
}

#[track_caller]
fn generated(server: &Server, prompt: &str, images: &[&str]) -> (u64, f64) {
    seen(server, "/api/generate", json!({ "prompt": prompt, "images": images }))
}

fn is_same(one: (u64, f64), other: (u64, f64)) -> bool {
    one.0 == other.0 && (one.1 - other.1).abs() < 2e-3
}

#[test]
fn every_protocol_puts_its_images_in_the_same_places() {
    let server = server(as_usual);
    let expected = generated(&server, "a[img]b[img]c", &[RED, BLUE]);
    assert!(!is_same(expected, generated(&server, "a[img]b[img]c", &[BLUE, RED])));
    assert!(is_same(expected, generated(&server, "a[img-1]b[img-0]c", &[BLUE, RED])));
    assert!(is_same(generated(&server, "[img]a[img-7]", &[RED]), generated(&server, "a[img-7]", &[RED])));
    let raw = json!({ "prompt": "[user]a[img-0]b[img-1]c>", "images": [RED, BLUE], "raw": true });
    assert!(is_same(expected, seen(&server, "/api/generate", raw)));
    let messages = json!([{ "role": "user", "content": "a[img]b[img]c", "images": [RED, BLUE] }]);
    assert!(is_same(expected, seen(&server, "/api/chat", json!({ "messages": messages }))));

    let content = |kind: &str, image: fn(&str) -> Value| {
        let text = |text: &str| json!({ "type": kind, "text": text });
        user(json!([text("a"), image(RED), text("b"), image(BLUE), text("c")]))
    };
    let ask = |path, fields| server.post(path, merged(json!({ "model": "tiny", "temperature": 0 }), fields)).json();
    let messages = content("text", |image| json!({ "type": "image_url", "image_url": { "url": url(image) } }));
    let chat = ask(CHAT, json!({ "messages": messages, "max_tokens": 1, "logprobs": true }));
    let logprob = chat["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap();
    assert!(is_same(expected, (chat["usage"]["prompt_tokens"].as_u64().unwrap(), logprob)), "{chat}");

    // Only a prompt that has the same images in the same places is found in the cache.
    let cached = &chat["usage"]["prompt_tokens_details"]["cached_tokens"];
    assert_eq!(*cached, expected.0 - 1);
    let input = content("input_text", |image| json!({ "type": "input_image", "image_url": url(image) }));
    let usage = &ask("/v1/responses", json!({ "input": input, "max_output_tokens": 1 }))["usage"];
    assert!(usage["input_tokens"] == expected.0 && usage["input_tokens_details"]["cached_tokens"] == *cached);
    let block = |image: &str| json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": image } });
    let request = json!({ "messages": content("text", block), "max_tokens": 1 });
    let usage = &ask("/v1/messages", request.clone())["usage"];
    assert!(usage["input_tokens"] == 1 && usage["cache_read_input_tokens"] == *cached, "{usage}");
    assert_eq!(ask("/v1/messages/count_tokens", request)["input_tokens"], expected.0);
}

#[test]
fn a_tool_may_give_an_image() {
    let server = server(as_usual);
    let image = json!({ "type": "image", "source": { "type": "base64", "data": RED } });
    let count = |content: Value| {
        let messages = user(json!([{ "type": "tool_result", "tool_use_id": "a", "content": content }]));
        let request = json!({ "model": "tiny", "messages": messages, "max_tokens": 1 });
        assert_eq!(server.post("/v1/messages", request.clone()).status, 200);
        server.post("/v1/messages/count_tokens", request).json()["input_tokens"].as_u64().unwrap() as usize
    };
    assert_eq!(count(json!([image, image])) - count(json!([image])), IMAGE_TOKENS);

    let count = |count| {
        let output = vec![json!({ "type": "input_image", "image_url": url(RED) }); count];
        let input = json!([{ "type": "function_call_output", "call_id": "a", "output": output }]);
        let answer = server.post("/v1/responses", json!({ "model": "tiny", "input": input, "max_output_tokens": 1 }));
        answer.json()["usage"]["input_tokens"].as_u64().unwrap() as usize
    };
    assert_eq!(count(2) - count(1), IMAGE_TOKENS);
}

#[test]
fn base64_is_read_as_people_write_it() {
    let (server, bytes) = (server(as_usual), BASE64_STANDARD.decode(BLUE).unwrap());
    // A PNG may have anything after its end, and this makes the alphabets differ.
    let odd = BASE64_URL_SAFE_NO_PAD.encode([&bytes[..], &[0xff, 0xfe, 0xfb, 0xef]].concat());
    let expected = generated(&server, "a", &[BLUE]);
    for sent in [
        format!("{}\r\n{}\n", &BLUE[..76], &BLUE[76..]),
        format!("data:image/jpeg;charset=utf-8;base64,{BLUE}"),
        url(&odd.replace('_', "%2F")),
        odd,
    ] {
        assert!(is_same(expected, generated(&server, "a", &[&sent])), "{sent}");
    }
}

#[test]
fn what_is_not_an_images_bytes_is_refused_before_a_model_is_loaded() {
    let server = server(as_usual);
    let file = server.home.write("red.png", BASE64_STANDARD.decode(RED).unwrap()).display().to_string();
    let own = format!("http://{}/health", server.address);
    for (sent, words) in [
        (&*own, "fetches no address"),
        (&format!("file://{file}"), "opens no file"),
        (&file, "opens no file"),
        ("aGk=", "starts with \"hi\""),
        ("data:,", "it is empty"),
    ] {
        server.post("/api/generate", json!({ "model": "tiny", "images": [RED, sent] })).fails(400, words);
        let messages = user(json!([{ "type": "image_url", "image_url": sent }]));
        server.post(CHAT, json!({ "model": "tiny", "messages": messages })).fails_as_openai(400, words);
    }
    for source in [json!({ "type": "url", "url": own }), json!({ "type": "file", "file_id": "a" })] {
        let request = json!({ "model": "tiny", "messages": user(json!([{ "type": "image", "source": source }])) });
        server.post("/v1/messages", request).fails_as_anthropic(400, "fetches no address");
    }
    server.post("/api/generate", json!({ "model": "tiny", "images": vec![RED; 1001] })).fails(400, "1000 images");
    let stored = json!({ "model": "a", "from": "tiny", "messages": [{ "role": "user", "images": [RED] }] });
    server.post("/api/create", stored).fails(400, "or images");
    assert_eq!(server.loaded(), [""; 0]);

    // Its header is whole, so this is found only when the model looks at it.
    let damaged = json!({ "model": "tiny", "images": [RED.replace("z4AdMDEM", "AAAAAAAA")], "stream": false });
    server.post("/api/generate", damaged).fails(400, "damaged");
}

#[test]
fn images_may_make_a_body_larger_than_text_may() {
    let server = server(as_usual);
    let photo = BASE64_STANDARD.encode([BASE64_STANDARD.decode(RED).unwrap(), vec![0; 13 << 20]].concat());
    assert!(is_same(generated(&server, "a", &[&photo]), generated(&server, "a", &[RED])));
    let text = json!({ "model": "tiny", "images": [RED], "prompt": photo });
    server.post("/api/generate", text).fails(413, "16 MiB, apart from any images");
    let begun = server.connect("POST /api/chat HTTP/1.1\r\nContent-Length: 67108865\r\nConnection: close\r\n\r\n");
    assert!(onecopy_testkit::client::rest_of(begun).contains("larger than 64 MiB"));
}

#[test]
fn a_model_says_whether_it_sees_and_why_not() {
    let (server, off) = (server(as_usual), server(|setup| setup.options.projector = Projector::Off));
    for (server, model, refusal) in [
        (&server, "blind", Some("no projector came with it")),
        (&server, "tiny", None),
        (&server, "odd", Some("for a model of width 64")),
        (&off, "tiny", Some("--no-mmproj")),
    ] {
        let tags = server.get("/api/tags").json();
        let listed = tags["models"].as_array().unwrap().iter().find(|tag| tag["name"] == format!("{model}:latest"));
        let shown = server.post("/api/show", json!({ "model": model })).json();
        let expected = if refusal.is_none() { json!(["completion", "vision"]) } else { json!(["completion"]) };
        assert_eq!([&listed.unwrap()["capabilities"], &shown["capabilities"]], [&expected; 2], "{model}");
        let request = json!({ "model": model, "images": [RED], "stream": false, "options": { "num_predict": 1 } });
        match (server.post("/api/generate", request), refusal) {
            (answer, Some(words)) => answer.fails(400, words),
            (answer, None) => {
                let context: Vec<usize> = serde_json::from_value(answer.json()["context"].take()).unwrap();
                assert!(context.iter().all(|&token| token < VOCABULARY), "{context:?}");
            }
        }
        assert!(seen(server, "/api/generate", json!({ "model": model, "prompt": "a" })).0 > 0);
    }
}

#[test]
fn a_long_chat_loses_whole_turns_with_their_images() {
    let server = server(as_usual);
    let turn = |images: &[&str]| json!({ "role": "user", "content": "a", "images": images });
    let last = seen(&server, "/api/chat", json!({ "messages": [turn(&[BLUE])] }));
    let messages = json!([turn(&[RED, RED]), { "role": "assistant", "content": "b" }, turn(&[BLUE])]);
    let options = json!({ "num_ctx": 64, "num_predict": 1, "temperature": 0 });
    let request = json!({ "model": "tiny", "messages": messages, "options": options });
    server.post("/api/chat", request.clone()).fails(400, "prompt is too long");
    assert!(is_same(last, seen(&server, "/api/chat", merged(request, json!({ "truncate": true })))));
}

#[test]
fn names_that_differ_in_their_projector_stay_loaded_together() {
    let server = server(as_usual);
    for model in ["tiny", "blind"] {
        seen(&server, "/api/generate", json!({ "model": model, "prompt": "a" }));
    }
    assert_eq!(server.loaded().len(), 2);
    server.post("/api/generate", json!({ "model": "blind", "keep_alive": 0 }));
    assert_eq!(server.loaded(), ["tiny:latest"]);
}

#[test]
fn a_listing_follows_a_change_to_the_projector() {
    let server = server(as_usual);
    let seeing = || server.get("/api/tags").json().to_string().matches("\"vision\"").count();
    assert_eq!(seeing(), 1);
    let digest = onecopy_testkit::hub::sha256(&seeing::projector(64).bytes());
    std::fs::write(server.home.path(&format!(".ollama/models/blobs/sha256-{digest}")), seeing::projector(256).bytes())
        .unwrap();
    assert_eq!(seeing(), 2);
}

#[test]
fn a_models_own_tower_stands_in_for_a_projector_that_does_not_suit() {
    let (home, mut model, tower) = (Home::with(&[]), seeing::model(), seeing::projector(256));
    for (key, value) in tower.metadata.settings().filter(|(key, _)| key.starts_with("clip.")) {
        model.metadata.insert(key.to_string(), value.clone());
    }
    model.tensors.extend(tower.tensors);
    home.create("tiny/latest", &[("model", &model.bytes()), ("projector", &seeing::projector(64).bytes())]);
    assert!(generated(&Server::at(home, as_usual), "a", &[RED]).0 > IMAGE_TOKENS as u64);
}

#[test]
fn an_image_that_would_not_be_read_is_refused() {
    let server = server(as_usual);
    let last = json!([user("a".into())[0], { "role": "assistant", "thinking": "b", "images": [RED] }]);
    for (path, fields, words) in [
        ("/api/chat", json!({ "messages": last }), "cannot have images"),
        ("/api/chat", json!({ "messages": user(json!([{ "text": "a", "image_url": url(RED) }])) }), "as its type"),
        ("/api/chat", json!({ "messages": user("a".into()), "images": [RED] }), "images is not supported"),
        ("/api/embed", json!({ "input": "a", "images": [RED] }), "images is not supported"),
    ] {
        server.post(path, merged(json!({ "model": "tiny" }), fields)).fails(400, words);
    }
    let request = |data| json!({ "model": "tiny", "prompt": "a", "max_tokens": 1, "images": null, "image_data": data });
    server.post("/v1/completions", request(json!([{ "data": RED }]))).fails_as_openai(400, "image_data");
    assert_eq!(server.post("/v1/completions", request(json!([]))).status, 200);
}
