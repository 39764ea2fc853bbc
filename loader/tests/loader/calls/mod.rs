//! Reading tool calls. The forms that no recorded template writes are from their makers' model cards and templates.

mod forms;
mod places;
mod streaming;
mod xml;

use onecopy_loader::{
    CallDelta, ChatOptions, ChatTemplate, Message, Reply, ReplySplitter, TokenId, Tokenizer, ToolCall,
};
use serde_json::{Value, json};

use crate::support::{Dice, MARKERS, call, in_bytes, lines, split, tools, with_controls};

/// A model that has been asked a question, with tools on offer.
#[derive(Clone)]
pub struct Asked {
    tokenizer: Tokenizer,
    splitter: ReplySplitter,
}

impl Asked {
    pub fn new(tokenizer: &Tokenizer, template: &ChatTemplate, tools: &[Value]) -> Self {
        let mut options = ChatOptions::default();
        options.tools = tools.to_vec();
        let prompt = template.encode_with(tokenizer, &[Message::user("Q")], &options).unwrap();
        let splitter = ReplySplitter::new(tokenizer, &prompt).with_tools(template, tools);
        Self { tokenizer: tokenizer.clone(), splitter }
    }

    fn built_in(name: &str, tools: &[Value]) -> Self {
        let tokenizer = with_controls(MARKERS).tokenizer();
        Self::new(&tokenizer, &ChatTemplate::built_in(name, &tokenizer).unwrap(), tools)
    }

    /// With no reasoning open.
    fn answering(name: &str, tools: &[Value]) -> Self {
        let mut asked = Self::built_in(name, tools);
        if ["qwen35", "glm"].contains(&name) {
            asked.splitter.push(asked.tokenizer.encode("</think>")[0]);
        }
        asked
    }

    /// The reply, which must be the same with its text a byte at a time.
    #[track_caller]
    fn reply(&self, written: &str) -> Reply {
        let tokens = self.tokenizer.encode(written);
        let reply = split(self.splitter.clone(), &tokens);
        assert_eq!(split(self.splitter.clone(), &in_bytes(&self.tokenizer, &tokens)), reply, "{written}");
        let broken = check_deltas(self.splitter.clone(), &tokens);
        assert!(broken == 0 || !reply.answer.is_empty(), "a call that was good is broken: {written}");
        reply
    }

    /// The arguments that have been streamed once `written` has been pushed.
    fn streamed(&self, written: &str) -> String {
        let (mut splitter, mut reply) = (self.splitter.clone().with_call_deltas(), Reply::default());
        self.tokenizer.encode(written).into_iter().for_each(|token| reply.push(&splitter.push(token)));
        let json = |delta| if let CallDelta::Arguments(json) = delta { Some(json) } else { None };
        reply.call_deltas.into_iter().filter_map(json).collect()
    }

    #[track_caller]
    fn check(&self, written: &str, answer: &str, calls: &[ToolCall]) {
        let reply = self.reply(written);
        assert_eq!((&*reply.answer, &*reply.tool_calls), (answer, calls), "{written}");
    }

    /// `case` is a line of `calls.jsonl`.
    pub fn check_recorded(&self, case: &Value) {
        let written = case["written"].as_str().unwrap();
        let expected = |recorded: &Value| {
            let mut call = call(recorded["name"].as_str().unwrap(), recorded["arguments"].clone());
            call.id = recorded["id"].as_str().filter(|&id| written.contains(id)).map(str::to_owned);
            call
        };
        // Harmony's arguments are plain text, whatever they spell.
        let tokens = match written.split_once("<|message|>") {
            Some((header, text)) => {
                let text = self.tokenizer.encode_plain(text.strip_suffix("<|call|>").unwrap());
                [self.tokenizer.encode(&format!("{header}<|message|>")), text].concat()
            }
            None => self.encode_own(written),
        };
        let mut whole = Reply::default();
        whole.tool_calls = case["calls"].as_array().unwrap().iter().map(expected).collect();
        for tokens in [in_bytes(&self.tokenizer, &tokens), tokens] {
            assert_eq!(split(self.splitter.clone(), &tokens), whole, "{case}");
            assert_eq!(check_deltas(self.splitter.clone(), &tokens), 0, "{case}");
        }
    }

    /// The vocabulary has every family's markers, but a model has only its own: those in an argument are text.
    fn encode_own(&self, written: &str) -> Vec<TokenId> {
        const FOREIGN: &str = "</tool_call> <tool_call>[TOOL_CALLS]";
        let parts = Vec::from_iter(written.split(FOREIGN).map(|part| self.tokenizer.encode(part)));
        parts.join(&self.tokenizer.encode_plain(FOREIGN)[..])
    }
}

/// Requires that deltas add up to the reply's calls, and that a broken call's are JSON that lacks its end. Returns how many
/// are broken.
#[track_caller]
fn check_deltas(splitter: ReplySplitter, tokens: &[TokenId]) -> usize {
    let (whole, streamed) = (split(splitter.clone(), tokens), split(splitter.with_call_deltas(), tokens));
    let (mut open, mut calls, mut broken) = (None, whole.tool_calls.iter(), 0);
    for delta in &streamed.call_deltas {
        match delta {
            CallDelta::Start { name, .. } => assert_eq!(open.replace((name, String::new())), None),
            CallDelta::Arguments(json) => open.as_mut().unwrap().1 += json,
            CallDelta::End => {
                let ((name, json), call) = (open.take().unwrap(), calls.next().unwrap());
                assert_eq!((name, &serde_json::from_str(&json).ok()), (&call.name, &Some(call.arguments.clone())));
            }
            CallDelta::Broken => {
                let (_, json) = open.take().unwrap();
                let error = serde_json::from_str::<Value>(&json).unwrap_err();
                assert!(error.is_eof() || error.to_string().contains("recursion"), "{json}");
                broken += 1;
            }
        }
    }
    assert_eq!((open, calls.next()), (None, None));
    assert_eq!((&streamed.reasoning, &streamed.tool_calls), (&whole.reasoning, &whole.tool_calls));
    assert!(
        streamed.answer == whole.answer || broken > 0 && whole.answer.starts_with(&streamed.answer),
        "{streamed:?}"
    );
    broken
}

fn oslo() -> ToolCall {
    call("weather", json!({"city": "Oslo"}))
}

fn now() -> ToolCall {
    call("now", json!({}))
}

/// Each built-in template, and a call to `oslo` in its form.
const FORMS: &[(&str, &str)] = &[
    ("qwen3", "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>"),
    ("qwen35", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"),
    ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"),
    ("llama3", r#"<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}"#),
    ("mistral", r#"[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}}]"#),
    ("mistral-v13", r#"[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}"#),
    ("gemma4", r#"<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>"#),
    ("phi4-mini", r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>"#),
    ("phi4-mini", r#"functools[{"name": "weather", "arguments": {"city": "Oslo"}}]"#),
];
