//! Each form in which models write a call, and the slips that they make in it.

use super::*;

#[test]
fn what_a_published_template_writes_is_read_back() {
    for case in lines("calls.jsonl") {
        Asked::built_in(case["built_in"].as_str().unwrap(), &tools()).check_recorded(&case);
    }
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
