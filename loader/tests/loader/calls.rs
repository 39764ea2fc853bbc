//! Reading tool calls. The forms that no recorded template writes are from their makers' model cards and templates.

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

#[test]
fn what_a_published_template_writes_is_read_back() {
    for case in lines("calls.jsonl") {
        Asked::built_in(case["built_in"].as_str().unwrap(), &tools()).check_recorded(&case);
    }
}

#[test]
fn glms_values_are_typed_by_the_schema_and_may_hold_its_tags() {
    let asked = Asked::answering("glm", &tools());
    let pair = |key, value| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>");
    let city = "\n</tool_call> </arg_value> {<arg_key>\n";
    let pairs = [pair("city", city), pair("unit", "7"), pair("days", "7"), pair("at", "[1.5, null]")];
    let weather = call("weather", json!({"city": city, "unit": "7", "days": 7, "at": [1.5, null]}));
    // GLM-4.5 has line ends between its tags, and the last closer may be left out.
    for written in [format!("weather{}</tool_call>", pairs.concat()), format!("weather\n{}\n", pairs.join("\n"))] {
        let written = format!("So.<tool_call>now</tool_call><tool_call>{written}<|observation|>");
        asked.check(&written, "So.", &[now(), weather.clone()]);
    }
    for written in [
        "Use <tool_call> tags.".to_owned(),
        "<tool_call>erase</tool_call>".into(),
        "<tool_call>weather<arg_key>city</arg_key>Oslo</arg_value></tool_call>".into(),
        format!("<tool_call>weather{}<arg_key>days</arg_key><arg_value>1", pair("city", "Oslo")),
    ] {
        asked.check(&written, &written, &[]);
    }
    asked.check("A <tool_call>tag<tool_call>now</tool_call>", "A <tool_call>tag", &[now()]);
}

#[test]
fn calls_are_taken_from_among_text() {
    for (name, form) in FORMS {
        let asked = Asked::answering(name, &tools());
        asked.check(&format!("{form}\n{form}\n"), "", &[oslo(), oslo()]);
        asked.check(&format!("I will look.\n\n{form}"), "I will look.", &[oslo()]);
        asked.check(&format!("a < [f\n{form}\nb {form} c\n"), "a < [f\n\nb\n\nc\n", &[oslo(), oslo()]);
        asked.check(&format!("<{form}"), "<", &[oslo()]);
        asked.check("No call. <tool \n", "No call. <tool \n", &[]);
    }
}

#[test]
fn a_marker_may_be_text() {
    for (name, form) in FORMS {
        let asked = Asked::answering(name, &tools());
        assert_eq!(split(asked.splitter, &asked.tokenizer.encode_plain(form)).tool_calls, [oslo()], "{form}");
    }
}

#[test]
fn a_call_cut_anywhere_is_whole_or_text() {
    for (name, form) in FORMS {
        let asked = Asked::answering(name, &tools());
        // Only the closer may be missing, but for GLM's, before which another argument could have come.
        let whole = form.rfind(['}', ']']).map(|bracket| bracket + 1).or(form.rfind('\n')).unwrap_or(form.len());
        for end in 0..=form.len() {
            let cut = &form[..end];
            if end < whole { asked.check(cut, cut, &[]) } else { asked.check(cut, "", &[oslo()]) }
        }
    }
}

#[test]
fn what_is_no_call_is_given_back_and_the_next_call_is_read() {
    let deep = format!("{}{}", "[".repeat(9999), "]".repeat(9999));
    let hermes = |json: &str| format!("<tool_call>\n{json}\n</tool_call>");
    let cases = [
        ("qwen3", "Use <tool_call> tags.".to_owned()),
        ("qwen3", hermes(r#"{"name": "erase", "arguments": {}}"#)),
        ("qwen3", hermes(r#"{"name": "weather", "arguments": {"city": "Oslo","#)),
        ("qwen3", hermes(r#"{"name": "weather", "arguments": {"city": "the "big" one"}}"#)),
        ("qwen3", hermes(r#"{"name": "weather", "arguments": {"city": "C:\new\Users"}}"#)),
        ("qwen3", hermes(r#"{"name": "weather", "arguments": {"city": Oslo}}"#)),
        ("qwen3", r#"Write {"name": "now", "arguments": {}}"#.to_owned()),
        ("qwen3", r#"{"name": "Ada", "age": 36}"#.to_owned()),
        ("qwen3", hermes(r#"{"name": "now", "arguments": [1]}"#)),
        ("qwen3", hermes(r#"{"name": "weather", "city": "Oslo"}"#)),
        ("qwen3", hermes(&format!(r#"{{"name": "now", "arguments": {{"a": {deep}}}}}"#))),
        ("qwen35", "#include <functional> and <function=erase>".to_owned()),
        ("qwen35", hermes("<function=erase>\n</function>")),
        ("qwen35", hermes("<function=weather>\n<parameter=city>\nRome</parameter> or so\n</function>")),
        ("qwen35", hermes("<function=weather>\nRome\n</function>")),
        ("llama3", r#"<|python_tag|>brave_search.call(query="Oslo")"#.to_owned()),
        ("llama3", r#"{"name": "now"}"#.to_owned()),
        ("llama3", r#"{"name": "now", "description": "The time", "parameters": {}}"#.to_owned()),
        ("llama3", r#"Write {"name": "now", "parameters": {}}"#.to_owned()),
        ("mistral", "[TOOL_CALLS][]".to_owned()),
        ("mistral", r#"[TOOL_CALLS][{"name": "now", "arguments": {}}, {"name": "erase", "arguments": {}}]"#.to_owned()),
        ("mistral-v13", "[TOOL_CALLS]now[ARGS]".to_owned()),
        ("mistral-v13", r#"[TOOL_CALLS]now[ARGS]{"a": }"#.to_owned()),
        ("gemma4", "<|tool_call>call:weather{city:Oslo, Norway}<tool_call|>".to_owned()),
        ("gemma4", "I recall: call:now{} does it.".to_owned()),
        ("gemma4", "<|tool_call>call:now{a:[1}<tool_call|>".to_owned()),
        ("gemma4", format!("<|tool_call>call:now{{a:{deep}}}<tool_call|>")),
        ("phi4-mini", "[1] import functools".to_owned()),
    ];
    for (name, text) in cases {
        let (asked, (_, form)) = (Asked::answering(name, &tools()), FORMS.iter().find(|form| form.0 == name).unwrap());
        asked.check(&text, &text, &[]);
        asked.check(&format!("{text}{form}"), &text, &[oslo()]);
    }
}

#[test]
fn the_other_forms_that_models_write() {
    let check = |name, written, calls: &[ToolCall]| Asked::answering(name, &tools()).check(written, "", calls);
    let bare = r#" {"name": "now", "parameters": {}}; {"name": "weather", "parameters": {"city": "Oslo"}}"#;
    check("llama3", bare, &[now(), oslo()]);
    check("llama3", r#"<|python_tag|>{"type": "function", "name": "now", "parameters": {}}<|eom_id|>"#, &[now()]);
    check("llama3", r#"<|python_tag|>{"type": "function", "function": "now", "parameters": {}}"#, &[now()]);
    check("phi4-mini", r#"[{"name": "now", "arguments": {}}, {"name": "now", "arguments": {}}]"#, &[now(), now()]);
    check("qwen3", r#"<tool_call>{"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}</tool_call>"#, &[oslo()]);
    check("qwen3", r#"<think>Hm.</think> <tool_call>{"name": "now"}</tool_call>"#, &[now()]);
    check("qwen35", "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>", &[oslo()]);
    check("gemma4", r#"<|tool_call>call:weather{ <|"|>city<|"|> : <|"|>Oslo<|"|> }<tool_call|>"#, &[oslo()]);
    let mut with_id = now();
    with_id.id = Some("a1b2c3d4e".into());
    check("mistral-v11", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", &[with_id]);
}

/// These are slips that public reports show, in the forms of the models that made them.
#[test]
fn a_slip_with_one_reading_is_forgiven() {
    let json = r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#;
    let function = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>";
    let (tagged, gemma) = (
        |call: &str| format!("<tool_call>\n{call}\n</tool_call>"),
        |call: &str| format!("<|tool_call>{call}<tool_call|>"),
    );
    let pretty = format!("{:#}", serde_json::from_str::<Value>(json).unwrap());
    let once = [
        ("qwen3", pretty.clone()),
        ("qwen3", json.replace('{', "{ ")),
        ("qwen3", json.replace('"', "'")),
        ("qwen3", format!("{{{json}}}")),
        ("qwen3", r#"{"arguments": {"city": "Oslo"}, "name": "weather"}"#.to_owned()),
        ("qwen3", format!(r#"{{"type": "function", "function": {json}}}"#)),
        ("qwen3", tagged(&format!("```json\n{pretty}\n```"))),
        ("qwen3", tagged(&format!("```{json}```"))),
        ("qwen35", tagged(&format!("```xml\n{function}\n```"))),
        ("qwen35", tagged(&function.replace("</parameter>", "</city>"))),
        ("mistral", format!("[ {json} ]")),
        ("mistral", format!("[\n{pretty}\n]")),
        ("mistral", json.to_owned()),
        ("qwen3", json.to_owned()),
        ("qwen3", format!("<tool_call>\n{}</tool_call>", tagged(json))),
        ("qwen3", tagged(&format!("{{{json}}}"))),
        ("qwen3", tagged(&format!("{{{json}"))),
        ("qwen3", tagged(&format!("{json}}}"))),
        ("qwen3", tagged(&json[..json.len() - 1])),
        ("qwen3", tagged(&json.replace('"', "'"))),
        ("qwen3", tagged(r#"{name: "functions.weather", arguments: {city: "Oslo",},}"#)),
        ("qwen3", tagged(&format!(r#"{{"type": "function", "function": {json}}}"#))),
        ("qwen3", tagged(function)),
        ("qwen35", function.to_owned()),
        ("qwen35", format!("<tool_call>\n{}", tagged(function))),
        ("qwen35", tagged(&function.replace("</parameter>\n", ""))),
        ("qwen35", tagged(&function.replace("\n</function>", ""))),
        ("qwen35", tagged(&function.replace("</parameter>", "</parameter>\n</parameter>"))),
        ("qwen35", tagged(&format!("{function}\n</function>"))),
        ("qwen35", tagged(&function.replace("weather", "\"weather\"").replace("city", "'city'"))),
        ("mistral", format!("[{json}]")),
        ("mistral", format!("[TOOL_CALLS][TOOL_CALLS][{json}]")),
        ("mistral-v13", "[TOOL_CALLS]weather[ARGS]{'city': 'Oslo'}".to_owned()),
        ("gemma4", gemma(r#"call:weather{"city": "Oslo"}"#)),
        ("gemma4", gemma("call:weather{city:'Oslo'}")),
        ("gemma4", gemma("call:weather{city:Oslo}<tool_call|>")),
        ("gemma4", gemma(r#"call:default_api:weather{city:<|"|>Oslo<|"|>"#)),
    ];
    for (name, written) in once {
        Asked::answering(name, &tools()).check(&written, "", &[oslo()]);
    }
    for (name, unopened) in [
        ("qwen3", format!("{json}\n</tool_call>")),
        ("qwen35", format!("{function}\n</tool_call>")),
        ("qwen3", format!("{pretty}\n</tool_call>")),
        ("gemma4", "call:weather{city:'Oslo'}<tool_call|>".to_owned()),
    ] {
        let written = format!("So.\n{unopened}\nAnd\n{unopened}\nDone.");
        Asked::answering(name, &tools()).check(&written, "So.\n\nAnd\n\nDone.", &[oslo(), oslo()]);
    }
    let asked = Asked::answering("qwen35", &tools());
    for two in [format!("{json},\n{json}"), format!("{pretty}\n{pretty}"), format!("{function}\n{function}")] {
        asked.check(&two, "", &[oslo(), oslo()]);
        asked.check(&tagged(&two), "", &[oslo(), oslo()]);
        asked.check(&format!("{}\n```\nA", tagged(&format!("```\n{two}\n```"))), "```\nA", &[oslo(), oslo()]);
        asked.check(&format!("So.\n{two}\n</tool_call>"), "So.", &[oslo(), oslo()]);
    }
    asked.check(&format!("So.\n{function}\n"), "So.", &[oslo()]);
    asked.check(&format!("So.\n{function}\n{}\nDone.", tagged(json)), "So.\n\nDone.", &[oslo(), oslo()]);
}

#[test]
fn a_call_with_no_opener_is_only_quoted_if_text_follows() {
    let json = r#"{"name": "now", "arguments": {}}"#;
    for (name, quoted) in [
        ("qwen35", "<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>"),
        ("qwen35", "<function=now></function>"),
        ("qwen35", "<function=now>"),
        ("qwen3", json),
        ("llama3", json),
        ("mistral", &format!("[{json}]")),
        ("phi4-mini", &format!("[{json}]")),
        ("gemma4", "call:now{x:a}"),
    ] {
        let (asked, (_, form)) = (Asked::answering(name, &tools()), FORMS.iter().find(|form| form.0 == name).unwrap());
        for text in [
            format!("You would write `{quoted}` to call it, but I will not."),
            format!("Example:\n```\n{quoted}\n```\nShall I?"),
            format!("```\n{quoted}\n```"),
            format!("{quoted} is what a call looks like."),
            format!("{quoted}, {quoted}; those are two."),
        ] {
            asked.check(&format!("{text}</s>"), &text, &[]);
            asked.check(&format!("{form}\n{text}\n{form}"), &text, &[oslo(), oslo()]);
        }
    }
}

#[test]
fn an_xml_value_whose_end_is_in_doubt_makes_no_call() {
    let asked = Asked::answering("qwen35", &tools());
    let (open, close) = ("<tool_call>\n<function=weather>\n<parameter=city>\n", "</function>\n</tool_call>");
    let second = format!("{open}Rome\n</parameter>\n{close}");
    for rest in [
        "</function>\nDone.\n</tool_call>".to_owned(),
        format!("</param>\n{close}"),
        format!("</parameter\n{close}"),
        format!("</city>\n<days>2</days>\n{close}"),
        format!("<parameter=city>\nRome\n{close}"),
        second.clone(),
        format!("</tool_call>\n{second}"),
        format!("</function>\n{second}"),
        format!("</parameter>\n{second}"),
        second.replace("</parameter>", "</parameter>\n<parameter=days>\n2\n</parameter>"),
        FORMS[0].1.to_owned(),
    ] {
        let text = format!("{open}Oslo\n{rest}");
        asked.check(&format!("{text}</s>"), &text, &[]);
    }
}

#[test]
fn a_string_keeps_what_it_says() {
    for (name, written, city) in [
        ("qwen3", "\"a\nb\t'c'\"", "a\nb\t'c'"),
        ("qwen3", r#"'it\'s "}"\n'"#, "it's \"}\"\n"),
        ("qwen3", r#""C:\Users\d""#, r"C:\Users\d"),
        ("qwen3", r#""\ud83d\ude00\\""#, "😀\\"),
        ("gemma4", r#""a, b: }\"""#, "a, b: }\""),
        ("gemma4", r#"<|"|>it's: "a\n<|"|>"#, r#"it's: "a\n"#),
    ] {
        let (_, form) = FORMS.iter().find(|form| form.0 == name).unwrap();
        let written = form.replace(if name == "gemma4" { r#"<|"|>Oslo<|"|>"# } else { "\"Oslo\"" }, written);
        Asked::answering(name, &tools()).check(&written, "", &[call("weather", json!({"city": city}))]);
    }
}

#[test]
fn a_tag_in_an_xml_value_is_markup_only_where_a_parameter_is_left_open() {
    let parameters = json!({"properties": {"a": {"type": "string"}, "b": {"type": "string"}}});
    let asked = Asked::answering("qwen35", &[json!({"function": {"name": "f", "parameters": parameters}})]);
    let example =
        "<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n1\n</parameter>\n</function>\n".repeat(2) + "So.";
    for (values, arguments) in [
        ("x\n<parameter=b>\ny".to_owned(), json!({"a": "x", "b": "y"})),
        ("x\n<parameter=c>\ny".to_owned(), json!({"a": "x\n<parameter=c>\ny"})),
        ("<parameter=b>\n</parameter>\n<parameter=b>\ny".to_owned(), json!({"a": "<parameter=b>", "b": "y"})),
        ("x\n</a>\n<parameter=b>\ny".to_owned(), json!({"a": "x", "b": "y"})),
        ("<a>x</a>\n<parameter=b>\ny</b>".to_owned(), json!({"a": "<a>x</a>", "b": "y</b>"})),
        (example.clone(), json!({"a": example})),
    ] {
        let written =
            format!("<tool_call>\n<function=f>\n<parameter=a>\n{values}\n</parameter>\n</function>\n</tool_call>");
        asked.check(&written, "", &[call("f", arguments)]);
    }
}

#[test]
fn an_end_token_closes_a_call_and_a_limit_does_not() {
    for (name, written) in [
        ("llama3", r#"{"name": "weather", "parameters": {"city": "Oslo"}"#),
        ("qwen35", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>"),
        ("qwen35", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</function>"),
        ("qwen35", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</tool_call>"),
        ("gemma4", r#"<|tool_call>call:weather{city:<|"|>Oslo}<tool_call|>"#),
    ] {
        let asked = Asked::answering(name, &tools());
        asked.check(&format!("{written}</s>"), "", &[oslo()]);
        asked.check(written, written, &[]);
    }
    for (name, form) in FORMS {
        let (cut, _) = form.split_once("lo").unwrap();
        Asked::answering(name, &tools()).check(&format!("{cut}</s>"), cut, &[]);
    }
}

#[test]
fn a_call_in_reasoning_counts_if_no_answer_follows() {
    let long = "Hm. ".repeat(300);
    for (at, open, close) in [(0, "<think>", "</think>"), (1, "", "</think>"), (5, "<|channel>thought\n", "<channel|>")]
    {
        let (name, form) = FORMS[at];
        let (asked, thought) = (Asked::built_in(name, &tools()), format!("A\n{form}"));
        for (rest, reasoning, answer, calls) in [
            ("</s>".to_owned(), "A".to_owned(), "", 1),
            (format!("\n{form}\n{close}\n</s>"), "A".to_owned(), "", 2),
            ("\nDone.</s>".to_owned(), "A".to_owned(), "Done.", 1),
            (String::new(), thought.clone(), "", 0),
            (format!("{close}B</s>"), thought.clone(), "B", 0),
            (format!("{close}{form}</s>"), thought.clone(), "", 1),
            (format!(" No.{close}</s>"), format!("{thought} No."), "", 0),
            (format!("{long}So.</s>"), format!("{thought}{long}So."), "", 0),
        ] {
            let reply = asked.reply(&format!("{open}{thought}{rest}"));
            assert_eq!((reply.reasoning, &*reply.answer, reply.tool_calls), (reasoning, answer, vec![oslo(); calls]));
        }
    }
}

#[test]
fn harmonys_calls_are_messages_with_a_recipient() {
    let asked = Asked::built_in("harmony", &tools());
    let (next, city) = ("<|end|><|start|>assistant", r#"<|message|>{"city":"Oslo"}"#);
    for header in [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>analysis to=functions.weather code",
        " to=functions.weather<|channel|>commentary json",
    ] {
        let before = format!("<|channel|>analysis<|message|>A{next}<|channel|>commentary<|message|>B{next}");
        let reply = asked.reply(&format!("{before}{header}{city}<|call|>"));
        assert_eq!((&*reply.reasoning, &*reply.answer, &*reply.tool_calls), ("A", "B", &[oslo()][..]));
        let two = format!("{header}{city}{next}{header}{city}{next}<|channel|>final<|message|>C");
        asked.check(&two, "C", &[oslo(), oslo()]);
        asked.check(&format!("{header}<|message|>{{\"ci"), "to=functions.weather {\"ci", &[]);
        asked.check(header, "to=functions.weather", &[]);
    }
    asked.check("<|channel|>analysis to=python<|message|>print(1)<|call|>", "to=python print(1)", &[]);
}

#[test]
fn xml_values_take_their_types_from_the_schema() {
    let cases = [
        (json!({"type": "string"}), "7", json!("7")),
        (json!({"type": "string"}), " null\n", json!(" null\n")),
        (json!({"type": "integer"}), " 7 ", json!(7)),
        (json!({"type": "integer"}), "seven", json!("seven")),
        (json!({"type": "boolean"}), "true", json!(true)),
        (json!({"type": "object"}), "{\"a\": [1]}", json!({"a": [1]})),
        (json!({"type": ["string", "null"]}), "7", json!("7")),
        (json!({"type": "string", "nullable": true}), "None", json!(null)),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "null", json!(null)),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "true", json!("true")),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/zip"}), "8001", json!("8001")),
        (json!({"anyOf": [{"$ref": "#/properties/a"}, {"$ref": "#/properties/a"}]}), "7", json!(7)),
        (json!({}), "[1]", json!([1])),
        (json!({}), "['a']", json!("['a']")),
        (json!({"type": "array"}), "['a', True]", json!(["a", true])),
    ];
    for (schema, text, value) in cases {
        let parameters = json!({"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}}});
        let asked = Asked::answering("qwen35", &[json!({"function": {"name": "f", "parameters": parameters}})]);
        let written = format!("<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>");
        asked.check(&written, "", &[call("f", json!({"a": value}))]);
    }
}

#[test]
fn arguments_have_24_levels_at_most_and_can_be_written_back() {
    let tokenizer = with_controls(MARKERS).tokenizer();
    for (name, form) in FORMS {
        let nested = |levels: usize| {
            let (list, text) = ("[".repeat(levels) + &"]".repeat(levels), form.replace("city", "at"));
            [r#"<|"|>Oslo<|"|>"#, "\"Oslo\"", "Oslo"].iter().fold(text, |text, city| text.replace(city, &list))
        };
        let asked = Asked::answering(name, &tools());
        asked.check(&nested(24), &nested(24), &[]);
        let reply = asked.reply(&nested(23));
        assert_eq!(reply.tool_calls.len(), 1, "{name}");
        let prompt = ChatTemplate::built_in(name, &tokenizer).unwrap().render(&[reply.into()]).unwrap();
        assert!(prompt.contains(&"]".repeat(23)), "{name}");
    }
}

/// They are numbers in a program that has serde_json's `arbitrary_precision`, and strings in any other.
#[test]
fn integers_past_64_bits_keep_their_digits() {
    let long = ["18446744073709551616", "-123456789012345678901234567890"];
    let arguments = format!(r#"{{"a": {}, "b": [{}], "c": 18446744073709551615, "d": "\" {0}"}}"#, long[0], long[1]);
    let written = format!(r#"<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>"#);
    let read = Value::Object(Asked::built_in("chatml", &tools()).reply(&written).tool_calls.remove(0).arguments);
    assert_eq!([&read["a"], &read["b"][0]].map(|number| number.to_string().replace('"', "")), long);
    assert_eq!([&read["c"], &read["d"]], [&json!(u64::MAX), &json!(format!("\" {}", long[0]))]);
}

#[test]
fn nothing_is_a_call_without_tools_or_inside_reasoning() {
    let (_, form) = FORMS[0];
    let tokenizer = with_controls("").tokenizer();
    let template = ChatTemplate::built_in("qwen3", &tokenizer).unwrap();
    Asked::new(&tokenizer, &template, &[]).check(form, form, &[]);
    let reply = Asked::new(&tokenizer, &template, &tools()).reply(&format!("<think>{form}</think>C"));
    assert_eq!((&*reply.reasoning, &*reply.answer, reply.tool_calls.len()), (form, "C", 0));
}

#[test]
fn a_stop_is_not_sought_in_a_call_and_drops_the_calls_after_it() {
    for (name, form) in FORMS {
        let mut asked = Asked::answering(name, &tools());
        asked.splitter = asked.splitter.with_stops(&["Oslo".into()]);
        asked.check(&format!("{form} In Oslo {form}"), "In ", &[oslo()]);
    }
}

#[test]
fn text_before_a_call_streams_and_the_call_comes_at_its_last_bracket() {
    let Asked { tokenizer, mut splitter } = Asked::built_in("qwen3", &tools());
    let parts = ["So", "\n", "<tool_call>", "{\"name\": \"now\"", "}", "</tool_call>"].map(|text| {
        let mut part = Reply::default();
        tokenizer.encode(text).into_iter().for_each(|token| part.push(&splitter.push(token)));
        format!("{}{}", part.answer, part.tool_calls.len())
    });
    assert_eq!(parts, ["So0", "0", "0", "0", "1", "0"]);
}

#[test]
fn arguments_stream_as_they_are_written() {
    let harmony = ("harmony", r#"<|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}"#);
    let bare = ("llama3", r#"{"name": "weather", "parameters": {"city": "Oslo"}}"#);
    for (name, form) in FORMS.iter().chain([&harmony, &bare]) {
        let (asked, (cut, _)) = (Asked::answering(name, &tools()), form.split_once("lo").unwrap());
        assert_eq!(asked.streamed(cut), r#"{"city":"Os"#, "{form}");
        let reply = split(asked.splitter.with_call_deltas(), &asked.tokenizer.encode(cut));
        assert_eq!((&*reply.answer, reply.call_deltas.last()), ("", Some(&CallDelta::Broken)), "{form}");
    }
    let xml = "<tool_call><function=now><parameter=a>\n7\n</parameter>\n<parameter=b>\nsome <b>\"text\n</para";
    for (name, written, json) in [
        ("qwen35", xml, r#"{"a":7,"b":"some <b>\"text"#),
        (
            "qwen3",
            r#"<tool_call>{name: 'now', arguments: {a: [True, {},], 'b': "\u00e9\ud83d"#,
            r#"{"a":[true,{}],"b":"é"#,
        ),
        ("gemma4", r#"<|tool_call>call:now{a:x y,b:<|"|>f() {}"#, r#"{"a":"x y","b":"f() {"#),
        // With no opener it may be an example.
        ("qwen3", r#"{"name": "now", "arguments": {"a": 1, "#, ""),
    ] {
        assert_eq!(Asked::answering(name, &tools()).streamed(written), json);
    }
    let twice = r#"<tool_call>{"name": "weather", "arguments": {"city": "Rome", "city": "Oslo"}}"#;
    Asked::answering("qwen3", &tools()).check(twice, "", &[oslo()]);
}

#[test]
fn a_reply_may_end_with_its_first_call_and_may_be_one_of_json() {
    let json = r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#;
    for (name, form) in FORMS {
        let Asked { tokenizer, splitter } = Asked::answering(name, &tools());
        let one = split(splitter.clone().with_one_call(), &tokenizer.encode(&format!("So.{form}{form} Done.")));
        assert_eq!((&*one.answer, one.tool_calls), ("So.", vec![oslo()]));
        let rest = split(splitter.with_json_call(&json[..12]), &tokenizer.encode(&json[12..]));
        assert_eq!((&*rest.answer, rest.tool_calls), ("", vec![oslo()]));
    }
}

#[test]
fn the_reply_is_the_same_however_text_is_cut_and_without_calls_it_is_the_text() {
    let (mut dice, tools, mut with_calls) = (Dice(8), tools(), 0);
    for round in 0..400 {
        let (name, form) = FORMS[round % FORMS.len()];
        let (head, tail) = form.split_at(dice.below(form.len()));
        let pieces = [form, head, head, tail, " ", "\n", "é😀", "<", "[", "{", "}", "\"", "'", "\\", ";", "STOP", "ST"];
        let text = format!(".{}", dice.text(&pieces, 1, 6));
        let text = if name == "llama3" { &text[round % 16 / 8..] } else { &text };
        let stops = Vec::from_iter((round % 3 == 0).then(|| "STOP".to_owned()));
        let (tokenizer, tokens) = dice.cut(with_controls(MARKERS), text);
        let template = ChatTemplate::built_in(name, &tokenizer).unwrap();
        let splitter = ReplySplitter::raw(&tokenizer).with_tools(&template, &tools).with_stops(&stops);
        let reply = split(splitter.clone(), &tokens);
        for tokens in [in_bytes(&tokenizer, &tokens), tokenizer.encode(text)] {
            assert_eq!(split(splitter.clone(), &tokens), reply, "{text:?}");
        }
        if stops.is_empty() {
            check_deltas(splitter, &tokens);
        }
        if reply.tool_calls.is_empty() && stops.is_empty() {
            assert_eq!(reply.answer, text);
        }
        with_calls += usize::from(!reply.tool_calls.is_empty());
    }
    assert!((50..350).contains(&with_calls), "{with_calls}");
}

#[test]
fn marks_in_any_order_lose_no_text_unless_they_make_a_call() {
    let pieces = r#"<tool_call> </tool_call> <function=now> <function= </function> <parameter=a> </parameter> {"name" :"now"
        ,"arguments": {} { } [ ] " ' é call: now <|"|> <|tool_call> <tool_call|> [TOOL_CALLS] functools < > ``` </a>"#;
    let pieces = Vec::from_iter(pieces.split_whitespace().chain(["\n"]));
    let (mut dice, mut with_calls) = (Dice(9), 0);
    for (name, form) in FORMS {
        let (asked, pieces) = (Asked::built_in(name, &tools()), [&pieces[..], &[form]].concat());
        let end = asked.tokenizer.end_tokens()[0];
        for _ in 0..300 {
            let text = format!("<think>.{}.</think>.{}", dice.text(&pieces, 0, 9), dice.text(&pieces, 0, 9));
            let text = if dice.below(2) == 0 { &text } else { text.split("</think>").next().unwrap() };
            let tokens = [asked.tokenizer.encode_plain(text), vec![end]].concat();
            let reply = split(asked.splitter.clone(), &tokens);
            check_deltas(asked.splitter.clone(), &tokens);
            with_calls += usize::from(!reply.tool_calls.is_empty());
            let kept = reply.reasoning + &reply.answer;
            assert!(!reply.tool_calls.is_empty() || kept == text[7..].replace("</think>", ""), "{name}: {text}");
        }
    }
    assert!((100..2000).contains(&with_calls), "{with_calls}");
}

/// Reading each of these again for every token would take many minutes.
#[test]
fn a_long_call_is_read_once() {
    for (name, form) in FORMS {
        let (asked, (head, tail)) = (Asked::answering(name, &tools()), form.split_once("Oslo").unwrap());
        let long = "</function> {[ ".repeat(20_000);
        let [head, middle, tail] = [head, &long, tail].map(|text| asked.tokenizer.encode(text));
        let reply = split(asked.splitter.with_call_deltas(), &[head, middle, tail].concat());
        assert!(reply.tool_calls == [call("weather", json!({"city": long}))], "{name}");
    }
}

#[test]
fn the_rest_of_its_json_ends_an_open_call_in_every_convention() {
    const CALL: &str = r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#;
    for (name, opening) in [
        ("qwen3", "Well.\n<tool_call>\n"),
        ("qwen35", "<tool_call>"),
        ("glm", "<tool_call>"),
        ("gemma4", "<|tool_call>"),
        ("mistral", "[TOOL_CALLS]"),
        ("llama3", r#"{"name": "weather", "parameters":"#),
        ("harmony", "<|channel|>commentary to=functions.weather<|message|>"),
    ] {
        let Asked { tokenizer, mut splitter } = Asked::answering(name, &tools());
        assert_eq!(splitter.open_call(), None);
        tokenizer.encode(opening).into_iter().for_each(|token| _ = splitter.push(token));
        let rest = CALL.strip_prefix(&splitter.open_call().unwrap()).unwrap();
        assert_eq!(split(splitter, &tokenizer.encode_plain(rest)).tool_calls, [oslo()], "{name}");
    }
}
