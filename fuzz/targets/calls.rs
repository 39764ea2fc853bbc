//! What a model writes, to reasoning, answer and tool calls. Three bytes choose the template, the options and the cuts.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use onecopy_fuzz::vocabulary::{CONTROLS, Vocabulary};
use onecopy_fuzz::{Dice, mutate, recorded, sow};
use onecopy_loader::{CallDelta, ChatOptions, ChatTemplate, Message, Reply, ReplySplitter, TokenId};
use serde_json::{Map, Value, json};

const MARKERS_ARE_TEXT: u8 = 1;
const NO_TOOLS: u8 = 2;
const STOPS: u8 = 4;
const STOP_TEXTS: [&str; 4] = ["\n\n", "aab", "é}", "</"];

/// What the parsers look for, besides control tokens.
const PHRASES: &[&str] = &[
    "<think>\n",
    "\n</think>\n\n",
    "thought\n",
    "assistant",
    "analysis",
    "commentary to=functions.weather ",
    "functools[",
    "\n<function=weather>\n",
    "<parameter=days>\n",
    "\n</parameter>\n",
    "</function>\n",
    "weather<arg_key>",
    "days</arg_key><arg_value>",
    "</arg_value>",
    "call:weather{",
    "{'city': 'O\\'s', days: 2,}",
    r#"{"name": "now", "arguments": {}}"#,
    r#""parameters": "#,
    r#""\ud83d\ude00\n\"""#,
    "null, true, -1.5e300, None, False",
    "        ",
];

static WORDS: LazyLock<Vec<String>> =
    LazyLock::new(|| CONTROLS.split_whitespace().chain(PHRASES.iter().copied()).map(str::to_owned).collect());

/// Every two ASCII characters are a token, and so is every part of a word, with or without a character at either end.
static VOCABULARY: LazyLock<Vocabulary> = LazyLock::new(|| {
    let ascii = || (' '..='~').chain(['\n']);
    let mut texts = Vec::from_iter(ascii().flat_map(|first| ascii().map(move |second| format!("{first}{second}"))));
    for word in WORDS.iter().flat_map(|word| [' ', '\n', 'a', '{', '<'].map(|end| format!("{end}{}{end}", word.trim())))
    {
        texts.extend(
            (0..word.len())
                .flat_map(|start| (start + 2..=word.len()).map(move |end| start..end))
                .map(|part| word[part].to_owned()),
        );
    }
    Vocabulary::new(texts)
});

struct Asked {
    name: &'static str,
    template: ChatTemplate,
    without_tools: ReplySplitter,
    with_tools: ReplySplitter,
}

static OPTIONS: LazyLock<ChatOptions> = LazyLock::new(|| {
    let properties = json!({
        "city": {"type": "string"},
        "days": {"anyOf": [{"type": "integer"}, {"$ref": "#/properties/days"}], "nullable": true},
        "exact": {"enum": [true, "no"]},
        "at": {"type": ["array", "null"]},
    });
    let tool = |name, properties: Value| {
        let parameters = json!({"type": "object", "properties": properties});
        json!({"type": "function", "function": {"name": name, "description": "", "parameters": parameters}})
    };
    let mut options = ChatOptions::default();
    options.tools = vec![tool("weather", properties), tool("now", json!({}))];
    options
});

static ASKED: LazyLock<Vec<Asked>> = LazyLock::new(|| {
    let tokenizer = &VOCABULARY.tokenizer;
    let ask = |name| {
        let template = ChatTemplate::built_in(name, tokenizer).filter(ChatTemplate::takes_tools)?;
        let without_tools = ReplySplitter::new(tokenizer, &template.encode(tokenizer, &[Message::user("Q")]).unwrap());
        let with_tools = without_tools.clone().with_tools(&template, &OPTIONS.tools);
        Some(Asked { name, template, without_tools, with_tools })
    };
    ChatTemplate::built_in_names().filter_map(ask).collect()
});

fuzz_target!(init: sow("calls", seeds()), |bytes: &[u8]| run(bytes));
fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| { mutate(buffer, size, most, seed, change) });

fn run(bytes: &[u8]) {
    let &[template, flags, cuts, ref written @ ..] = bytes else { return };
    let asked = &ASKED[usize::from(template) % ASKED.len()];
    let stops = if flags & STOPS == 0 { &[][..] } else { &STOP_TEXTS.map(str::to_owned) };
    let splitter = if flags & NO_TOOLS == 0 { &asked.with_tools } else { &asked.without_tools };
    let splitter = splitter.clone().with_stops(stops);

    let has_markers = flags & MARKERS_ARE_TEXT == 0;
    let in_bytes = tokens(written, has_markers, || 1);
    let reply = split(splitter.clone(), &in_bytes);
    let dice = &mut Dice::new(cuts.into());
    let in_pieces = tokens(written, has_markers, || dice.any(&[1, 2, 5, 16, 16]));
    assert_eq!(split(splitter.clone(), &in_pieces), reply, "the reply depends on where tokens end");

    let streamed = split(splitter.clone().with_call_deltas(), &in_pieces);
    let (mut json, mut arguments) = (String::new(), Vec::<Map<_, _>>::new());
    for delta in &streamed.call_deltas {
        match delta {
            CallDelta::Start { .. } => json.clear(),
            CallDelta::Arguments(more) => json += more,
            CallDelta::End => arguments.push(serde_json::from_str(&json).expect("a call's deltas are JSON")),
            CallDelta::Broken => assert!(serde_json::from_str::<Value>(&json).is_err(), "{json}"),
        }
    }
    assert!(streamed.tool_calls.iter().map(|call| &call.arguments).eq(&arguments), "{streamed:?}");
    assert!(reply.tool_calls.starts_with(&streamed.tool_calls), "{streamed:?}");

    assert!(stops.iter().all(|stop| !reply.answer.contains(stop)), "{reply:?}");
    assert!(reply.tool_calls.iter().all(|call| ["weather", "now"].contains(&call.name.as_str())), "{reply:?}");
    let text = String::from_utf8_lossy(written);
    let is_plain = splitter.is_answering() && in_bytes.iter().all(|&id| id < 256) && !text.contains("<think>");
    if is_plain && stops.is_empty() && reply.tool_calls.is_empty() {
        assert_eq!(reply.answer, text, "what is no call is answer, as it was written");
    }
    if !reply.tool_calls.is_empty() {
        asked.template.render_with(&[Message::user("Q"), reply.into()], &OPTIONS).expect("a call can be written back");
    }
}

/// Each is a control token, or the longest token of at most `longest()` bytes.
fn tokens(mut rest: &[u8], has_markers: bool, mut longest: impl FnMut() -> usize) -> Vec<TokenId> {
    let control = |rest: &[u8]| {
        let controls = if has_markers && matches!(rest[0], b'<' | b'[') { &VOCABULARY.controls[..] } else { &[] };
        controls.iter().find(|(spelling, _)| rest.starts_with(spelling.as_bytes())).map(|&(text, id)| (text.len(), id))
    };
    let mut tokens = Vec::new();
    while let Some(&byte) = rest.first() {
        let (length, id) = control(rest).unwrap_or_else(|| {
            let most = longest().min(rest.len());
            let most = (1..most).find(|&at| control(&rest[at..]).is_some()).unwrap_or(most);
            let known = (2..=most).rev().find_map(|length| Some((length, *VOCABULARY.texts.get(&rest[..length])?)));
            known.unwrap_or((1, byte.into()))
        });
        tokens.push(id);
        rest = &rest[length..];
    }
    tokens
}

fn split(mut splitter: ReplySplitter, tokens: &[TokenId]) -> Reply {
    let mut reply = Reply::default();
    tokens.iter().for_each(|&token| reply.push(&splitter.push(token)));
    reply.push(&splitter.finish());
    reply
}

fn change(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let (choices, text) = bytes.split_at_checked(3)?;
    Some([choices, dice.text(str::from_utf8(text).ok()?, &WORDS).as_bytes()].concat())
}

/// The calls that the makers' templates write, and the forms that none of those has.
fn seeds() -> Vec<Vec<u8>> {
    let recorded = recorded("calls.jsonl");
    let published =
        recorded.iter().map(|case| [&case["built_in"], &case["written"]].map(|text| text.as_str().unwrap()));
    let late = " ".repeat(249) + "<think>Hm.</think>";
    let others = [
        ["qwen3", &late],
        ["qwen3", "<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>"],
        ["qwen35", "</think><tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n</function>"],
        ["qwen35", "Hm.<function=weather><parameter=days>2<parameter=city>Oslo</function><|im_end|>"],
        ["qwen3", r#"So. {"name": 'now', arguments: {{}}</tool_call>"#],
        ["glm", "</think><tool_call>weather<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"],
        ["llama3", r#"<|python_tag|>{"name": "now", "parameters": {}}; {"name": "now", "parameters": "{}"}"#],
        ["mistral-v13", r#"[THINK]Hm.[/THINK][TOOL_CALLS]weather[CALL_ID]a1[ARGS]{"city": "Oslo"}"#],
        ["gemma4-small", "<|channel>thought\nHm.<channel|><|tool_call>call:now{}<tool_call|>"],
        ["harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So."],
        ["phi4-mini", r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>"#],
        ["phi4-mini", r#"functools[{"name": "now", "arguments": {}}]"#],
    ];
    let seeds = |[name, written]: [&str; 2]| {
        let template = ASKED.iter().position(|asked| asked.name == name).unwrap() as u8;
        [0, MARKERS_ARE_TEXT, STOPS].map(|flags| [&[template, flags, 0], written.as_bytes()].concat())
    };
    published.chain(others).flat_map(seeds).collect()
}
