//! What is given out of a call while it is being written.

use super::*;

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
