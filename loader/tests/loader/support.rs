//! Writes GGUF files byte by byte, and reads the recorded values.

use std::path::{Path, PathBuf};

use chrono::{Local, TimeZone};
use onecopy_loader::gguf::{Header, Metadata};
use onecopy_loader::{ChatOptions, Message, Reply, ReplySplitter, Role, TokenId, Tokenizer, ToolCall};
use serde_json::{Value, json};

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The start of an array of `len` items of the GGUF type `kind`.
pub fn array(kind: u32, len: u64) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &len.to_le_bytes()].concat()
}

/// A JSON value's GGUF type and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(truth) => (7, vec![u8::from(*truth)]),
        Value::String(text) => (8, string(text)),
        Value::Number(number) => match number.as_i64() {
            Some(whole @ 0..) => (4, (whole as u32).to_le_bytes().into()),
            Some(whole) => (5, (whole as i32).to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
        Value::Array(items) => {
            let kind = items.first().map_or(8, |item| encode(item).0);
            let mut bytes = array(kind, items.len() as u64);
            bytes.extend(items.iter().flat_map(|item| encode(item).1));
            (9, bytes)
        }
        other => panic!("GGUF has no {other}"),
    }
}

/// The header of a GGUF file, which need not be valid.
#[derive(Clone, Default)]
pub struct Draft {
    keys: Vec<Vec<u8>>,
    tensors: Vec<Vec<u8>>,
}

impl Draft {
    pub fn with_keys(keys: &Value) -> Self {
        keys.as_object().unwrap().iter().fold(Self::default(), |draft, (key, value)| {
            let (kind, bytes) = encode(value);
            draft.raw_key(key, kind, &bytes)
        })
    }

    pub fn raw_key(mut self, key: &str, kind: u32, bytes: &[u8]) -> Self {
        self.keys.push([&string(key), &kind.to_le_bytes()[..], bytes].concat());
        self
    }

    pub fn tensor(mut self, name: &str, dims: &[u64], kind: u32, offset: u64) -> Self {
        let (rank, dims) = (dims.len() as u32, Vec::from_iter(dims.iter().flat_map(|dim| dim.to_le_bytes())));
        self.tensors
            .push([&string(name), &rank.to_le_bytes()[..], &dims, &kind.to_le_bytes(), &offset.to_le_bytes()].concat());
        self
    }

    pub fn bytes(&self, version: u32) -> Vec<u8> {
        let counts = [self.tensors.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes());
        [b"GGUF", &version.to_le_bytes()[..], &counts.concat(), &self.keys.concat(), &self.tensors.concat()].concat()
    }
}

pub fn metadata(keys: &Value) -> Metadata {
    Header::parse(&Draft::with_keys(keys).bytes(3)).unwrap().metadata().clone()
}

/// `keys` with those of `changes` set, or removed where they are null.
pub fn changed(keys: &Value, changes: &Value) -> Value {
    let mut keys = keys.as_object().unwrap().clone();
    keys.extend(changes.as_object().unwrap().clone());
    keys.retain(|_, value| !value.is_null());
    keys.into()
}

pub fn data(name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name);
    std::fs::read_to_string(&path).unwrap_or_else(|cause| panic!("{}: {cause}; see tests/record", path.display()))
}

pub fn lines(name: &str) -> Vec<Value> {
    let lines: Vec<_> = data(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!lines.is_empty(), "{name} is empty");
    lines
}

pub fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}: see docs/internals/testing.md")).into()
}

/// A small recorded vocabulary, named as its file is. In all but `wordpiece`, `<s>` is BOS and `</s>` is EOS.
pub struct Small(pub Value);

impl Small {
    pub fn new(name: &str) -> Self {
        Self(changed(&lines(&format!("{name}.jsonl"))[0]["keys"], &json!({"tokenizer.ggml.pre": "qwen2"})))
    }

    pub fn with(self, changes: Value) -> Self {
        Self(changed(&self.0, &changes))
    }

    /// Appends tokens, each with its type's number.
    pub fn plus(mut self, tokens: &[(&str, u32)]) -> Self {
        for &(spelling, kind) in tokens {
            for (key, value) in [("tokens", json!(spelling)), ("token_type", json!(kind)), ("scores", json!(0.0))] {
                if let Some(Value::Array(values)) = self.0.get_mut(format!("tokenizer.ggml.{key}")) {
                    values.push(value);
                }
            }
        }
        self
    }

    pub fn id(&self, spelling: &str) -> TokenId {
        self.0["tokenizer.ggml.tokens"].as_array().unwrap().iter().position(|token| token == spelling).unwrap()
            as TokenId
    }

    pub fn tokenizer(&self) -> Tokenizer {
        Tokenizer::new(&metadata(&self.0)).unwrap()
    }
}

pub fn decode(tokenizer: &Tokenizer, tokens: &[TokenId]) -> String {
    String::from_utf8(tokens.iter().flat_map(|&id| tokenizer.piece(id)).copied().collect()).unwrap()
}

/// A recorded conversation, at the local time it was recorded for.
pub fn conversation(name: &Value) -> (Vec<Message>, ChatOptions) {
    let recorded = lines("conversations.jsonl").into_iter().find(|line| line["name"] == *name).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let call = |fields: &Value| {
        let function = &fields["function"];
        let arguments = function["arguments"].as_object().unwrap().clone();
        let mut call = ToolCall::new(function["name"].as_str().unwrap(), arguments);
        call.id = fields["id"].as_str().map(str::to_owned);
        call
    };
    let message = |fields: &Value| {
        let mut roles = [Role::System, Role::User, Role::Assistant, Role::Tool].into_iter();
        let role = roles.find(|role| fields["role"] == role.name()).unwrap();
        let mut message = Message::new(role, fields["content"].as_str().unwrap());
        message.tool_calls = list(&fields["tool_calls"]).iter().map(call).collect();
        message.tool_call_id = fields["tool_call_id"].as_str().map(str::to_owned);
        message
    };
    let mut options = ChatOptions::default();
    options.tools = list(&recorded["tools"]);
    options.variables = recorded["variables"].as_object().cloned().unwrap_or_default();
    options.generation_prompt = recorded["add_generation_prompt"] != false;
    options.time = Some(Local.with_ymd_and_hms(2025, 3, 4, 12, 30, 0).unwrap().into());
    (list(&recorded["messages"]).iter().map(message).collect(), options)
}

/// The error's message, which must be one line that cannot drive a terminal.
pub fn message<T>(result: onecopy_loader::Result<T>) -> String {
    let message = result.err().expect("an error").to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
    message
}

/// Everything that `splitter` makes of `tokens`.
pub fn split(mut splitter: ReplySplitter, tokens: &[TokenId]) -> Reply {
    let mut reply = Reply::default();
    tokens.iter().for_each(|&token| reply.push(&splitter.push(token)));
    reply.push(&splitter.finish());
    reply
}

/// The same text in a token for each byte. Control tokens stay.
pub fn in_bytes(tokenizer: &Tokenizer, tokens: &[TokenId]) -> Vec<TokenId> {
    let byte_token = |byte: &u8| (0..).find(|&id| tokenizer.piece(id) == [*byte]).unwrap();
    let spell = |&id: &TokenId| match tokenizer.piece(id) {
        [] => vec![id],
        piece => piece.iter().map(byte_token).collect(),
    };
    tokens.iter().flat_map(spell).collect()
}

/// Seeded choices, from Knuth's linear congruential generator.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    /// `fewest` to `most` of `pieces`, joined.
    pub fn text(&mut self, pieces: &[&str], fewest: usize, most: usize) -> String {
        (0..fewest + self.below(most - fewest + 1)).map(|_| pieces[self.below(pieces.len())]).collect()
    }

    /// `text` cut at random, as tokens of a vocabulary that is made to have each piece.
    pub fn cut(&mut self, small: Small, mut text: &str) -> (Tokenizer, Vec<TokenId>) {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.ceil_char_boundary(1 + self.below(40)));
            pieces.push(piece);
            text = rest;
        }
        // They are user-defined, and so print their spelling. A spelling that is taken already goes in bytes.
        let base = small.tokenizer();
        let is_new =
            |piece: &&str| !small.0["tokenizer.ggml.tokens"].as_array().unwrap().iter().any(|old| old == piece);
        let new = Vec::from_iter(pieces.iter().copied().filter(is_new).map(|piece| (piece, 4)));
        let tokens = |piece: &&str| match new.iter().position(|(spelling, _)| spelling == piece) {
            Some(at) => vec![(base.len() + at) as TokenId],
            None => base.encode_plain(piece),
        };
        let tokens = pieces.iter().flat_map(tokens).collect();
        (small.plus(&new).tokenizer(), tokens)
    }
}

/// The markers of every family that has tools.
pub const MARKERS: &str = r#"<tool_call> </tool_call> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>
    [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]
    <|turn> <turn|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>
    <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>
    <|system|> <|user|> <|assistant|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|> [gMASK] <sop> <|observation|>"#;

/// A vocabulary that has `spellings` as control tokens.
pub fn with_controls(spellings: &str) -> Small {
    Small::new("bpe").plus(&Vec::from_iter(spellings.split_whitespace().map(|spelling| (spelling, 3))))
}

/// `weather` and `now`.
pub fn tools() -> Vec<Value> {
    conversation(&json!("tools")).1.tools
}

pub fn call(name: &str, arguments: Value) -> ToolCall {
    ToolCall::new(name, arguments.as_object().unwrap().clone())
}
