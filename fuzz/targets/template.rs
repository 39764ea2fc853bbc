//! A template, a zero byte, and a conversation as JSON. The template is a built-in one's name, Jinja's source, or `go:`
//! and Go's.

#![no_main]

use std::collections::HashMap;
use std::fs;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use onecopy_fuzz::vocabulary::{CONTROLS, Vocabulary};
use onecopy_fuzz::{Dice, accepted, in_repository, json, mutate, recorded, sow, words_in};
use onecopy_loader::gguf::Metadata;
use onecopy_loader::{ChatOptions, ChatTemplate, Message, Role, Thinking, ToolCall};
use serde_json::Value;

const CANARY: &str = "<|canary|>";

const VALUES: &str = "messages messages[0] messages[0].content tools x ns ns.a loop none true 0 1 -1 3 1.5 1e308 65536
    4294967296 9223372036854775807 -9223372036854775808 170141183460469231731687303715884105727 '' 'a' 'é😀ß' '%s' '%5.3f'
    '%-99999d' '{}' '{0:>9}' '{:,.2f}' '%Y-%m-%d' '%' '\\n' 'role' [] [1,'a',none] (1,2) {} {'a':[1]} bos_token";
const OPERATORS: &str = "+ - * / // % ** ~ == != < >= and or in";
const FILTERS: &str = "abs attr batch bool capitalize chain count default dictsort e first float format groupby indent
    int items join last length lines list lower map max min pprint reject rejectattr replace reverse round safe select
    selectattr slice sort split string sum title tojson trim unique upper zip";
const METHODS: &str = "append capitalize count cycle changed endswith find format get isalpha isdigit islower isspace
    items join keys lower lstrip pop replace rfind rstrip split splitlines startswith strip title upper values";
const FUNCTIONS: &str = "range dict namespace strftime_now raise_exception debug m caller loop";
const TESTS: &str = "defined divisibleby(0) divisibleby(-1) even odd in(x) iterable mapping sameas(x) string sequence";
const KEYWORDS: &str = "indent width attribute default reverse sort_keys separators ensure_ascii case_sensitive a";

static VOCABULARY: LazyLock<Vocabulary> = LazyLock::new(|| Vocabulary::new([]));
static BUILT_IN: LazyLock<HashMap<&str, ChatTemplate>> = LazyLock::new(|| {
    let compile = |name| (name, ChatTemplate::built_in(name, &VOCABULARY.tokenizer).unwrap());
    ChatTemplate::built_in_names().map(compile).collect()
});
static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let fields = "role content reasoning tool_calls tool_call_id name id thinking type properties items enum required
        description anyOf nullable system user assistant tool object array string </think> <|can ary|>";
    let more = [CONTROLS, fields, fields].into_iter().flat_map(str::split_whitespace).chain([CANARY; 20]);
    words_in(&["loader/src/template/jinja/context.rs"]).into_iter().chain(more.map(str::to_owned)).collect()
});

static GO_WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let words = r#"{{ }} {{- -}} ( ) | . $ $x := = , if else end range with define template block break continue nil 0 -1
        99999 1e99 "a" "%[1]9v" `b` 'c' /* */ and call eq index js json len lt print printf slice toTypeScriptType"#;
    words_in(&["loader/src/template/go/data.rs"])
        .into_iter()
        .chain(words.split_whitespace().map(str::to_owned))
        .collect()
});

fuzz_target!(init: start(), |bytes: &[u8]| {
    run(bytes);
});
fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| { mutate(buffer, size, most, seed, change) });

fn start() {
    // libFuzzer's hook stops at any panic. The loader catches minijinja's, and one that escapes still stops the run.
    drop(std::panic::take_hook());
    sow("template", seeds());
}

fn run(bytes: &[u8]) -> Option<()> {
    let (source, talk) = str::from_utf8(bytes).ok()?.split_once('\0')?;
    let (messages, options) = conversation(&serde_json::from_str(talk).ok()?);
    let tokenizer = &VOCABULARY.tokenizer;
    let Some(template) = BUILT_IN.get(source) else {
        let template = accepted(match source.strip_prefix("go:") {
            Some(source) => ChatTemplate::from_go(source, &Metadata::default(), tokenizer),
            None => ChatTemplate::from_source(source, tokenizer),
        })?;
        // The limit of docs/limits.md, as if each byte of the conversation were a string.
        let prompt = accepted(template.render_with(&messages, &options))?;
        assert!(prompt.len() <= (1 << 20) + 520 * bytes.len());
        return None;
    };
    let tokens = accepted(template.encode_with(tokenizer, &messages, &options))?;
    // A variable may stand for part of the template.
    if options.variables.is_empty() {
        assert!(!tokens.contains(&tokenizer.control(CANARY).unwrap()), "a message made a control token");
    }
    let spelling = |&id: &u32| {
        let control = id.checked_sub(256).and_then(|at| VOCABULARY.controls.get(at as usize));
        control.map_or(tokenizer.piece(id), |(spelling, _)| spelling.as_bytes())
    };
    let decoded = String::from_utf8(tokens.iter().flat_map(spelling).copied().collect()).unwrap();
    let rendered = template.render_with(&messages, &options).expect("what can be encoded can be rendered");
    assert_eq!(decoded, rendered.replace('▁', " "), "the tokens are not those of the text");
    Some(())
}

fn conversation(talk: &Value) -> (Vec<Message>, ChatOptions) {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let fields = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let call = |given: &Value| {
        let function = &given["function"];
        let mut call = ToolCall::new(text(&function["name"]).unwrap_or_default(), fields(&function["arguments"]));
        call.id = text(&given["id"]);
        call
    };
    let message = |given: &Value| {
        let role = [Role::System, Role::Assistant, Role::Tool].into_iter().find(|role| given["role"] == role.name());
        let mut message = Message::new(role.unwrap_or(Role::User), text(&given["content"]).unwrap_or_default());
        message.reasoning = text(&given["reasoning"]).unwrap_or_default();
        message.tool_calls = list(&given["tool_calls"]).iter().map(call).collect();
        (message.tool_call_id, message.tool_name) = (text(&given["tool_call_id"]), text(&given["name"]));
        message
    };
    let mut options = ChatOptions::default();
    (options.tools, options.variables) = (list(&talk["tools"]), fields(&talk["variables"]));
    options.generation_prompt = talk["add_generation_prompt"] != false;
    let levels = [Thinking::Off, Thinking::On, Thinking::Low, Thinking::High];
    options.thinking = talk["thinking"].as_u64().map(|level| levels[level as usize % levels.len()]);
    options.time = Some(UNIX_EPOCH);
    (list(&talk["messages"]).iter().map(message).collect(), options)
}

fn change(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let (source, talk) = str::from_utf8(bytes).ok()?.split_once('\0')?;
    if BUILT_IN.contains_key(source) || dice.one_in(6) {
        return Some([source.as_bytes(), b"\0", &json::change(talk.as_bytes(), dice, &WORDS)?].concat());
    }
    if source.starts_with("go:") {
        return Some(format!("{}\0{talk}", dice.text(source, &GO_WORDS)).into());
    }
    let tags = source.match_indices('{').map(|(at, _)| at).filter(|&at| source[at + 1..].starts_with(['{', '%']));
    let (before, after) = source.split_at(dice.any(&Vec::from_iter(tags.chain([source.len()]))));
    let source = match dice.below(6) {
        0 | 1 => statement(dice, 2),
        2 => [before, &statement(dice, 1)].concat(),
        3 => dice.text(source, &WORDS),
        _ => [before, &statement(dice, 1), after].concat(),
    };
    Some(format!("{source}\0{talk}").into())
}

fn statement(dice: &mut Dice, depth: usize) -> String {
    let value = expression(dice, 2);
    let body = if depth == 0 { String::new() } else { statement(dice, depth - 1) };
    match dice.below(16) {
        0 | 1 => format!("{{% set x = {value} %}}{body}"),
        2 => format!("{{% set ns = namespace(a={value}) %}}{body}"),
        3 => format!("{{% set ns.a = {value} %}}{body}"),
        4 | 5 => format!("{{% for {} in {value} %}}{body}{{% endfor %}}", dice.any(&["x", "x", "x, y"])),
        6 => format!("{{% for x in {value} if x recursive %}}{body}{{% else %}}{body}{{% endfor %}}"),
        7 => format!("{{% if {value} %}}{body}{{% endif %}}"),
        8 => format!("{{% macro m(x={value}) %}}{body}{{% endmacro %}}{{{{ m() }}}}"),
        9 => {
            let blocks = [("set x", "set"), ("filter upper", "filter"), ("with", "with"), ("call m()", "call")];
            let (open, close) = dice.any(&blocks);
            format!("{{% {open} %}}{body}{{% end{close} %}}")
        }
        10 => dice.any(&["{% break %}", "{% continue %}"]).to_owned(),
        _ => format!("{{{{ {value} }}}}"),
    }
}

fn expression(dice: &mut Dice, depth: usize) -> String {
    let any = |dice: &mut Dice, list: &'static str| dice.any(&Vec::from_iter(list.split_whitespace()));
    let Some(depth) = depth.checked_sub(1).filter(|_| !dice.one_in(5)) else { return any(dice, VALUES).to_owned() };
    let [first, second, third] = [depth, depth, 0].map(|depth| expression(dice, depth));
    let arguments = match dice.below(6) {
        0 | 1 => String::new(),
        2 | 3 => second.clone(),
        4 => format!("{second}, {third}"),
        _ => format!("{}={third}", any(dice, KEYWORDS)),
    };
    match dice.below(12) {
        0..4 => format!("({first})|{}({arguments})", any(dice, FILTERS)),
        4 | 5 => format!("({first}).{}({arguments})", any(dice, METHODS)),
        6 | 7 => format!("({first}) {} ({second})", any(dice, OPERATORS)),
        8 => format!("{}({arguments})", any(dice, FUNCTIONS)),
        9 => format!("({first})[{second}:{third}:{}]", any(dice, VALUES)),
        10 => format!("({first}) is {}", any(dice, TESTS)),
        _ => format!("[{first}, {{{third}: -({second})}}][{}]", dice.below(2)),
    }
}

/// Each recorded conversation with each built-in template, those templates as sources, and the recorded snippets.
fn seeds() -> Vec<Vec<u8>> {
    let talks = recorded("conversations.jsonl");
    let talk = |name: &Value| talks.iter().find(|talk| talk["name"] == *name).unwrap();
    let mut seeds = Vec::new();
    for name in ChatTemplate::built_in_names() {
        seeds.extend(talks.iter().map(|talk| format!("{name}\0{talk}")));
    }
    let folder = in_repository("loader/src/template/built_in");
    let prelude = fs::read_to_string(folder.join("prelude.jinja")).unwrap();
    for name in ["chatml", "gemma4", "harmony", "llama3", "mistral"] {
        let source = fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap();
        let settings = format!("{{%- set name, takes_tools = ['{name}', true] -%}}");
        seeds.push(format!("{settings}{prelude}{source}\0{}", talk(&"a call".into())));
    }
    for snippet in recorded("snippets.jsonl") {
        seeds.push(format!("{}\0{}", snippet["source"].as_str().unwrap(), talk(&snippet["conversation"])));
    }
    for case in recorded("go.jsonl") {
        seeds.push(format!("go:{}\0{}", case["source"].as_str().unwrap(), talk(&case["conversation"])));
    }
    seeds.into_iter().map(String::into_bytes).collect()
}
