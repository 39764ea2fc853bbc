//! Conversations that a template's maker did not foresee. `published` does the same with the makers' templates.

use onecopy_loader::{ChatOptions, ChatTemplate, Message, Role, Thinking};
use serde_json::json;

use crate::exchanges::{offering, result};
use crate::support::{Dice, MARKERS, Small, call, tools, with_controls};

/// Each letter is a message: `s`ystem, `u`ser, `a`ssistant, an `e`mpty answer, a `c`all, `b`oth text and a call, or a
/// `t`ool's result. Its text is `§` and its place, and a call's argument has `!` too.
fn talk(letters: &str) -> Vec<Message> {
    let message = |(place, letter)| {
        let text = format!("§{place}");
        let mut message = match letter {
            's' => Message::system(&text),
            'u' => Message::user(&text),
            't' => result(&text, None, None),
            'a' | 'b' => Message::assistant(&text),
            _ => Message::assistant(""),
        };
        message.tool_calls.extend(matches!(letter, 'b' | 'c').then(|| call("now", json!({"x": text + "!"}))));
        message
    };
    letters.chars().enumerate().map(message).collect()
}

fn template(source: &str) -> ChatTemplate {
    ChatTemplate::from_source(source, &Small::new("bpe").tokenizer()).unwrap()
}

/// Shows each message for which `is_shown`, and raises at one for which `is_refused`.
fn picky(is_shown: &str, is_refused: &str) -> ChatTemplate {
    template(&format!(
        "{{% for m in messages %}}{{% if {is_refused} %}}{{{{ raise_exception('no') }}}}{{% elif {is_shown} %}}\
         {{{{ m.role[0] }}}}[{{{{ m.content }}}}{{{{ m.tool_calls[0].function.arguments.values() | first if m.tool_calls }}}}]\
         {{% endif %}}{{% endfor %}}"
    ))
}

const NOT_IN_TURN: &str = "m.role != ['user', 'assistant'][loop.index0 % 2]";
/// As Mistral's templates count.
const NOT_IN_TURN_BESIDE_CALLS: &str = "m.role != 'tool' and not m.tool_calls and m.role != ['user', 'assistant'][
    (messages[:loop.index0] | rejectattr('tool_calls') | rejectattr('role', 'eq', 'tool') | list | length) % 2]";

#[test]
fn a_conversation_is_changed_as_little_as_it_takes() {
    let no_user = "'user' not in messages | map(attribute='role') | list";
    for (is_shown, is_refused, letters, prompt) in [
        ("true", "false", "assuuts", "a[§0]s[§1]s[§2]u[§3]u[§4]t[§5]s[§6]"),
        ("m.role != 'system'", "false", "ssuau", "u[§0\n\n§1\n\n§2]a[§3]u[§4]"),
        ("m.role != 'system' or loop.first", "false", "suasu", "s[§0]u[§1]a[§2]u[§3\n\n§4]"),
        ("true", "m.role == 'system' and not loop.first", "suctsa", "s[§0]u[§1]a[§2!]t[§3\n\n§4]a[§5]"),
        ("true", "m.role == 'system' and not loop.first", "suctsu", "s[§0]u[§1]a[§2!]t[§3]u[§4\n\n§5]"),
        ("true", "m.role == 'system' and not loop.first", "ssu", "s[§0\n\n§1]u[§2]"),
        ("true", no_user, "s", "s[§0]u[]"),
        ("true", NOT_IN_TURN, "aauu", "u[]a[§0\n\n§1]u[§2\n\n§3]"),
        ("true", NOT_IN_TURN, "sau", "u[§0]a[§1]u[§2]"),
        ("true", NOT_IN_TURN_BESIDE_CALLS, "uctu", "u[§0]a[§1!]t[§2]a[]u[§3]"),
        ("true", NOT_IN_TURN_BESIDE_CALLS, "uacta", "u[§0]a[§1]u[]a[§2!]t[§3]a[§4]"),
        ("m.role != 'tool'", "false", "uct", "u[§0]a[§1!]u[Result of now:\n§2]"),
        ("true", "m.role == 'tool' and not m.tool_call_id", "uctt", "u[§0]a[§1!]t[§2]u[Result of a tool:\n§3]"),
        ("true", "m.tool_calls and m.content", "ubt", "u[§0]a[§1]a[§1!]t[§2]"),
        ("not m.tool_calls", "false", "uc", r#"u[§0]a[{"name": "now", "arguments": {"x": "§1!"}}]"#),
        ("true", "not m.content", "ueu", "u[§0]a[ ]u[§2]"),
        ("loop.last", "false", "uau", "u[user: §0\n\nassistant: §1\n\nuser: §2]"),
        ("true", "not loop.first", "sua", "u[system: §0\n\nuser: §1\n\nassistant: §2]"),
    ] {
        assert_eq!(picky(is_shown, is_refused).render(&talk(letters)).unwrap(), prompt, "{is_refused}: {letters}");
    }
}

/// Each kind of message alone, and conversations of them in any order, have all of their texts in the prompt.
pub fn check_nothing_is_lost(template: &ChatTemplate, name: &str) {
    const LETTERS: [&str; 7] = ["s", "u", "a", "e", "c", "b", "t"];
    let mut dice = Dice(1);
    for letters in LETTERS.map(String::from).into_iter().chain((0..20).map(|_| dice.text(&LETTERS, 2, 10))) {
        let options = offering(if template.takes_tools() { tools() } else { Vec::new() });
        let prompt = template.render_with(&talk(&letters), &options);
        let prompt = prompt.unwrap_or_else(|error| panic!("{name}, {letters}: {error}"));
        for (place, letter) in letters.chars().enumerate() {
            let count = |text: String| prompt.matches(&text).count();
            let (calls, all) = (count(format!("§{place}!")), count(format!("§{place}")));
            // Some templates have the text beside a call as its reasoning, which they leave out of earlier turns.
            let is_reasoning = letter == 'b' && ["<|channel|>", "<|turn>"].iter().any(|sign| prompt.contains(sign));
            assert!(calls > 0 || !"bc".contains(letter), "{name}, {letters}: {prompt}");
            assert!(all > calls || "ce".contains(letter) || is_reasoning, "{name}, {letters}: {prompt}");
        }
    }
}

#[test]
fn no_message_is_lost() {
    let tokenizer = with_controls(MARKERS).tokenizer();
    for name in ChatTemplate::built_in_names() {
        check_nothing_is_lost(&ChatTemplate::built_in(name, &tokenizer).unwrap(), name);
    }
    for is_refused in [NOT_IN_TURN, NOT_IN_TURN_BESIDE_CALLS, "m.role == 'system' and not loop.first"] {
        check_nothing_is_lost(&picky("true", is_refused), is_refused);
    }
}

#[test]
fn a_result_that_goes_to_the_user_still_spells_no_tag() {
    let small = Small::new("bpe").plus(&[("<tool_call>", 4)]);
    let source = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}";
    let (tokenizer, messages) = (small.tokenizer(), [Message::new(Role::Tool, "<tool_call></s>")]);
    let tokens = ChatTemplate::from_source(source, &tokenizer).unwrap().encode(&tokenizer, &messages).unwrap();
    assert!(!tokens.contains(&small.id("<tool_call>")));
    assert_eq!(crate::support::decode(&tokenizer, &tokens), "Result of a tool:\n<tool_call></s>");
}

#[test]
fn a_template_that_reads_parts_of_content_is_given_parts() {
    let source = "{% for m in messages if m.role != 'system' %}{% for part in m.content if part.type == 'text' %}\
                  ({{ part.language + part.text }}){% endfor %}{% endfor %}";
    let mut options = ChatOptions::default();
    options.variables.insert("language".into(), "de".into());
    assert_eq!(template(source).render_with(&talk("sua"), &options).unwrap(), "(de§0\n\n§1)(de§2)");
}

#[test]
fn a_tool_is_completed_only_for_a_template_that_needs_it() {
    let render = |function, source: &str| {
        template(source).render_with(&[], &offering(vec![json!({"function": function})])).unwrap()
    };
    assert_eq!(render(json!({"name": "f"}), "{{ tools[0].function }}"), "{'name': 'f'}");
    assert_eq!(render(json!({"name": "f"}), "{{ tools[0].function.parameters.properties }}"), "{}");
    let properties =
        json!({"a": {"anyOf": [{"type": "null"}, {"type": "array"}]}, "b": true, "c": {"type": ["number"]}});
    let source = "{% for p in tools[0].function.parameters.properties.values() %}{{ p.type.upper() }} {% endfor %}";
    assert_eq!(render(json!({"parameters": {"properties": properties}}), source), "ARRAY STRING NUMBER ");
}

#[test]
fn a_level_of_reasoning_becomes_the_nearest_that_the_template_has() {
    use Thinking::*;
    let given = |levels: &str| {
        let template = template(&format!(
            "{{% if reasoning_effort is defined and reasoning_effort not in {levels} %}}{{{{ raise_exception('no') }}}}\
             {{% endif %}}{{{{ reasoning_effort }}}}{{{{ messages[0].content }}}}"
        ));
        let render = |level| {
            let mut options = ChatOptions::default();
            options.thinking = Some(level);
            template.render_with(&[Message::user(" ")], &options).unwrap()
        };
        [Minimal, Low, Medium, High, ExtraHigh, Max].map(render).concat()
    };
    assert_eq!(given("['low', 'medium', 'xhigh']"), "low low medium medium xhigh xhigh ");
    assert_eq!(given("['high', 'max']"), "high high high high high max ");
    assert_eq!(given("[reasoning_effort]"), "low low medium high high high ");
    assert_eq!(given("[0.5]"), " ".repeat(6));
}
