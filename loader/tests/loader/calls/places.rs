//! Where in a reply a call counts, and what ends it.

use super::*;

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
