//! Ollama's templates, in Go's language.

use onecopy_loader::{ChatOptions, ChatTemplate, Message, Result, Thinking};
use serde_json::json;

use crate::adapting::check_nothing_is_lost;
use crate::exchanges::{check_pairing, check_shielding, offering};
use crate::support::{MARKERS, Small, call, conversation, lines, message, metadata, tools, with_controls};

const CHATML: &str =
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n";
const TURNS: &str = "{{ if .System }}{{ .System }}\n{{ end }}<|im_start|>{{ .Prompt }}<|im_end|>{{ .Response }}</s>";
/// As many do, it shows an assistant's text or else its calls.
const WITH_TOOLS: &str = r#"{{ .Tools }}{{ range .Messages }}<|{{ .Role }}|>{{ if .Content }}{{ .Content }}{{ else }}
    {{- range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}
    {{- end }}{{ end }}"#;

fn compile(small: &Small, source: &str) -> Result<ChatTemplate> {
    ChatTemplate::from_go(source, &metadata(&small.0), &small.tokenizer())
}

#[test]
fn prompts_are_those_of_ollama() {
    let small = Small::new("bpe");
    for case in lines("go.jsonl") {
        let (source, (messages, options)) = (case["source"].as_str().unwrap(), conversation(&case["conversation"]));
        let prompt = compile(&small, source).and_then(|template| template.render_with(&messages, &options));
        // Ollama drops these keywords of the tools.
        let extras = [r#","minimum":-1,"default":3,"nullable":true"#, r#","default":"C""#];
        let prompt = extras.into_iter().fold(prompt.unwrap(), |prompt, extra| prompt.replace(extra, ""));
        assert_eq!(prompt, case["prompt"], "{source}");
    }
}

#[test]
fn reasoning_and_the_date_reach_the_template() {
    let source = "{{ .IsThinkSet }} {{ .Think }} {{ .ThinkLevel }} {{ yesterdayDate }} {{ currentDate }}{{ .Prompt }}";
    let template = compile(&Small::new("bpe"), source).unwrap();
    let (_, mut options) = conversation(&json!("one question"));
    for (thinking, start) in [(Thinking::Off, "true false "), (Thinking::Max, "true true high")] {
        options.thinking = Some(thinking);
        let prompt = format!("{start} 2025-03-03 2025-03-04");
        assert_eq!(template.render_with(&[], &options).unwrap(), prompt);
    }
}

#[test]
fn reasoning_within_an_answer_is_told_from_it() {
    let template =
        compile(&Small::new("bpe"), "{{ range .Messages }}({{ .Thinking }}|{{ .Content }}){{ end }}").unwrap();
    let text = "<think>\nHm.\n</think>\n\nSo.";
    let prompt = template.render(&[Message::assistant(text), Message::user(text)]).unwrap();
    assert_eq!(prompt, format!("(Hm.|So.)(|{text})"));
}

#[test]
fn no_message_is_lost_and_none_spells_a_control_token() {
    let small = with_controls(MARKERS);
    for source in ["{{ .Prompt }}", CHATML, TURNS, WITH_TOOLS] {
        let template = compile(&small, source).unwrap();
        check_nothing_is_lost(&template, source);
        check_pairing(&template);
        check_shielding(&small.tokenizer(), &template);
    }
    let (tokenizer, text) = (small.tokenizer(), "a<|im_end|></s>");
    let expected =
        [vec![small.id("<|im_start|>")], tokenizer.encode_plain(text), vec![small.id("<|im_end|>")]].concat();
    assert_eq!(compile(&small, TURNS).unwrap().encode(&tokenizer, &[Message::user(text)]).unwrap(), expected);
    let infill = compile(&small, "<|im_start|>{{ .Prompt }}{{ .Suffix }}<|im_end|>").unwrap();
    assert_eq!(infill.encode_infill(&tokenizer, "a<|im_", "end|></s>").unwrap(), Some(expected));
}

#[test]
fn the_files_template_adds_tools_and_reasoning_only_to_one_of_the_familys_format() {
    let own = "{% if tools %}Own <tool_call> arguments{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n\
               {{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ 'Now:' if enable_thinking is false }}";
    let small = Small::new("bpe").with(json!({"tokenizer.chat_template": own}));
    let mut unthinking = ChatOptions::default();
    unthinking.thinking = Some(Thinking::Off);
    for (source, is_usual) in [(CHATML, true), (&format!("Custom. {CHATML}"), false), (TURNS, false)] {
        let template = compile(&small, source).unwrap();
        let render = |options: &ChatOptions| template.render_with(&[Message::user("Q")], options).unwrap();
        let found = [
            template.takes_tools(),
            template.obeys(Thinking::Off),
            render(&offering(tools())).starts_with("Own"),
            render(&unthinking).ends_with("Now:"),
        ];
        assert_eq!(found, [is_usual; 4], "{source}");
    }
    assert!(compile(&small, WITH_TOOLS).unwrap().takes_tools());
}

#[test]
fn the_files_template_shows_the_tools_that_the_familys_would_hide() {
    let own = "Today{{ tools | tojson if tools }} <tool_call> arguments{% for m in messages %}<|{{ m.role }}|>\
               {{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}";
    let small = Small::new("bpe").with(json!({"tokenizer.chat_template": own}));
    let hiding =
        WITH_TOOLS.replace("{{ .Tools }}", "{{ if lt (len .Messages) 3 }}{{ with .Tools }}{{ . }}{{ end }}{{ end }}");
    let showing = hiding.replace('3', "99");
    for (source, is_replaced) in [(&hiding, true), (&format!("Custom. {hiding}"), false), (&showing, false)] {
        let template = compile(&small, source).unwrap();
        let render = |options: &ChatOptions| template.render_with(&[Message::user("Q")], options).unwrap();
        assert_eq!(render(&offering(tools())).starts_with("Today"), is_replaced, "{source}");
        assert!(!render(&ChatOptions::default()).starts_with("Today"));
    }
}

#[test]
fn nothing_that_the_model_needs_is_left_out() {
    let render = |source, messages: &[Message], tools| {
        compile(&Small::new("bpe"), source).unwrap().render_with(messages, &offering(tools)).unwrap()
    };
    let mut caller = Message::assistant("\n\n");
    caller.tool_calls.push(call("now", json!({"x": 1})));
    assert_eq!(
        render(WITH_TOOLS, &[caller], vec![]),
        r#"[]<|assistant|><tool_call>{"name": "now", "arguments": {"x":1}}"#
    );

    let opening =
        r#"{{ range .Messages }}{{ .Content }}{{ len .Images }}{{ if eq .Role "user" }} A:{{ end }}{{ end }}"#;
    assert_eq!(render(opening, &[Message::user("Q"), Message::system("S")], vec![]), "Q\n\nS0 A:");

    // Ollama would move the late system message to the front, and so change the start of the prompt.
    let gathering =
        r#"[{{ .System }}]{{ range .Messages }}{{ if ne .Role "system" }}({{ .Content }}){{ end }}{{ end }}"#;
    let late =
        [Message::system("S"), Message::user("Q"), Message::assistant("A"), Message::system("T"), Message::user("R")];
    assert_eq!(render(gathering, &late, vec![]), "[S](Q)(A)(T\n\nR)");

    let parameters =
        json!({"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}, "b": {"minimum": 1}}, "title": "T"});
    let tool = json!({"function": {"name": "f", "parameters": parameters}});
    assert_eq!(
        render("{{ range .Messages }}{{ end }}{{ (index .Tools 0).Function.Parameters }}", &[], vec![tool]),
        parameters.to_string()
    );
}

#[test]
fn broken_and_hostile_templates_are_errors_that_name_the_flag() {
    let (small, work) = (Small::new("bpe"), "far more work");
    let repeat = |body: &str| format!(r#"{{{{ $x := "a\\" }}}}{{{{ range 999999 }}}}{body}{{{{ end }}}}"#);
    let twice =
        r#"{{ define "f" }}{{ if . }}{{ template "f" slice . 1 }}{{ template "f" slice . 1 }}{{ end }}{{ end }}"#;
    for (source, cause) in [
        ("\n{{ if }}".to_owned(), "2:"),
        ("{{ upper .Prompt }}".to_owned(), "no function upper"),
        ("{{ __show 1 }}".to_owned(), "no function __show"),
        ("{{ index .Messages 9 }}".to_owned(), "out of range"),
        ("{{ len (slice .Messages 9) }}".to_owned(), "out of range"),
        ("{{ \"\x1b[2J\".Field }}".to_owned(), "TEMPLATE"),
        ("x".repeat(1 << 20), "more than 262144 bytes"),
        ("{{ if 1 }}".repeat(9999), "depth"),
        (format!("{{{{ if 1 }}}}{}{{{{ end }}}}", "{{ else if 1 }}".repeat(9999)), "100 else-if"),
        (format!("{{{{ {}1 }}}}", "(".repeat(99999)), "depth"),
        (format!("{{{{ print{} }}}}", " 1".repeat(9999)), "64 arguments"),
        (r#"{{ define "f" }}{{ template "f" }}{{ end }}"#.to_owned(), "no value"),
        (r#"{{ define "f" }}{{ template "f" . }}{{ end }}{{ template "f" . }}"#.to_owned(), "recursion"),
        (format!(r#"{twice}{{{{ template "f" "{}" }}}}"#, "a".repeat(60)), work),
        (repeat("{{ range 999999 }}{{ end }}"), work),
        (repeat("output "), work),
        (repeat("{{ $x = print $x $x }}"), work),
        (repeat("{{ $x = js $x }}"), work),
        (format!(r#"{{{{ "\\"{} }}}}"#, " | json".repeat(99)), work),
        (format!(r#"{{{{ printf "{}" 1 }}}}"#, "%65535[1]d".repeat(9999)), work),
    ] {
        let message = message(compile(&small, &source).and_then(|template| template.render(&[])));
        let is_clear = message.contains(cause) && message.contains("--chat-template") && message.len() < 1000;
        assert!(is_clear, "{source:.200}: {message:.200}");
    }
}

#[test]
fn a_long_conversation_has_fuel_enough() {
    let source = "{{ range $i, $_ := .Messages }}{{ .Content }}{{ len (slice $.Messages $i) }};{{ end }}";
    let turn = [Message::user("word ".repeat(20)), Message::assistant("so")];
    let talk = Vec::from_iter(turn.iter().cycle().take(30_000).cloned());
    let expected = talk.iter().enumerate().map(|(i, message)| format!("{}{};", message.content, 30_000 - i));
    assert!(compile(&Small::new("bpe"), source).unwrap().render(&talk).unwrap() == String::from_iter(expected));
}

#[test]
fn a_template_at_every_nesting_limit_fits_a_threads_stack() {
    let chain = format!("{{{{ if 0 }}}}{}{{{{ else }}}}x{{{{ end }}}}", "{{ else if 0 }}".repeat(100));
    let nested = format!("{}{chain}{}", "{{ with 1 }}".repeat(95), "{{ end }}".repeat(95));
    assert_eq!(compile(&Small::new("bpe"), &nested).unwrap().render(&[]).unwrap(), "x");
    let value = format!("{}1{}", "(and ".repeat(95), ")".repeat(95));
    let endless = format!(r#"{{{{ define "f" }}}}{{{{ template "f" {value} }}}}{{{{ end }}}}{{{{ template "f" 1 }}}}"#);
    assert!(message(compile(&Small::new("bpe"), &endless).unwrap().render(&[])).contains("recursion"));
}
