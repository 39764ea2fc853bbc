//! A client for a running server, and what is expected of its answers.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request};

/// This limit is only there so that a fault fails a test and does not hang it.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Client {
    pub address: String,
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Client {
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        let settings = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = settings.timeout_global(Some(PATIENCE)).build().new_agent();
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = match method {
            "POST" | "DELETE" => agent.run(request.body(body).unwrap()),
            _ => agent.run(request.body(()).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        Answer { status: head.status.as_u16(), headers: head.headers, body: body.read_to_string().unwrap() }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], b"")
    }

    pub fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    /// A greedy answer of up to 12 tokens from `tiny`, whole, unless `fields` say otherwise.
    #[track_caller]
    pub fn ask(&self, path: &str, fields: Value) -> Value {
        self.post(path, merged(usual(), fields)).json()
    }

    pub fn connect(&self, sent: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(sent.as_bytes()).unwrap();
        stream
    }

    /// Sends a request, and leaves its answer unread.
    pub fn begin(&self, path: &str, body: Value) -> TcpStream {
        let (body, head) = (body.to_string(), "HTTP/1.1\r\nHost: localhost\r\nConnection: close");
        self.connect(&format!("POST {path} {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    /// The models that `/api/ps` lists.
    pub fn loaded(&self) -> Vec<String> {
        let listed = self.get("/api/ps").json();
        listed["models"].as_array().unwrap().iter().map(|model| model["name"].as_str().unwrap().into()).collect()
    }

    /// The sum of the samples whose name and labels begin with `name`.
    pub fn metric(&self, name: &str) -> f64 {
        let (page, name) = (self.get("/metrics").body, format!("onecopy_{name}"));
        let samples = page.lines().filter(|line| line.starts_with(&name));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn reaches(&self, name: &str, value: usize) {
        eventually(&format!("{name} is {value}"), || self.metric(name) == value as f64);
    }
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(
            (self.status, self.header("content-type")),
            (200, "application/json; charset=utf-8"),
            "{}",
            self.body
        );
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn lines(&self) -> Vec<Value> {
        assert_eq!((self.status, self.header("content-type")), (200, "application/x-ndjson"), "{}", self.body);
        self.body.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!((self.status, self.header("content-type")), (200, "text/event-stream"), "{}", self.body);
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// The data of a stream that has no `[DONE]`. An event's name must be its data's type, if that has one.
    #[track_caller]
    pub fn named_events(&self) -> Vec<Value> {
        assert_eq!((self.status, self.header("content-type")), (200, "text/event-stream"), "{}", self.body);
        let event = |event: &str| {
            let (name, data) = event.split_once("data: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(name, data["type"].as_str().map(|kind| format!("event: {kind}\n")).unwrap_or_default());
            data
        };
        self.body.split_terminator("\n\n").map(event).collect()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// Requires an error in Ollama's shape.
    #[track_caller]
    pub fn fails(&self, status: u16, words: &str) {
        self.fails_at("/error", status, words);
    }

    /// Requires an error in OpenAI's shape, and gives its code.
    #[track_caller]
    pub fn fails_as_openai(&self, status: u16, words: &str) -> Value {
        let error = self.fails_at("/error/message", status, words)["error"].take();
        assert!(error["type"].is_string() && error.get("param").is_some(), "{error}");
        error["code"].clone()
    }

    /// Requires an error in Anthropic's shape, and gives its type.
    #[track_caller]
    pub fn fails_as_anthropic(&self, status: u16, words: &str) -> Value {
        let mut body = self.fails_at("/error/message", status, words);
        assert_eq!(body["type"], "error");
        body["error"]["type"].take()
    }

    /// Requires an error in llama-server's shape, and gives its type.
    #[track_caller]
    pub fn fails_as_llama(&self, status: u16, words: &str) -> Value {
        let mut error = self.fails_at("/error/message", status, words)["error"].take();
        assert_eq!(error["code"], status);
        error["type"].take()
    }

    #[track_caller]
    fn fails_at(&self, pointer: &str, status: u16, words: &str) -> Value {
        let body: Value = serde_json::from_str(&self.body).unwrap_or_default();
        let has_words = body.pointer(pointer).and_then(Value::as_str).is_some_and(|text| text.contains(words));
        assert!(self.status == status && has_words, "{} {} is not {status} with {words:?}", self.status, self.body);
        body
    }
}

pub fn usual() -> Value {
    json!({ "model": "tiny", "stream": false, "options": { "temperature": 0, "num_predict": 12 } })
}

/// A request that the model `endless`, which repeats itself, takes minutes over.
pub fn endless() -> Value {
    json!({ "model": "endless", "prompt": "go", "options": { "num_ctx": 131_072 } })
}

pub fn merged(mut base: Value, more: Value) -> Value {
    let Value::Object(more) = more else { return more };
    more.into_iter().for_each(|(key, value)| base[&key] = merged(base[&key].take(), value));
    base
}

pub fn user(text: &str) -> Value {
    json!([{ "role": "user", "content": text }])
}

/// The texts at `pointer` in a stream's parts, joined.
pub fn joined(parts: &[Value], pointer: &str) -> String {
    parts.iter().filter_map(|part| part.pointer(pointer)?.as_str()).collect()
}

pub fn rest_of(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[track_caller]
pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never came to pass that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
