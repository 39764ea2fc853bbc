//! Conversations, on the CPU.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use super::tests::ON_CPU;
use crate::{Chat, Ending, Error, Loading, Message, Model, ReplySplitter, Role, Scheduler, Session, Tokenizer};

fn chat(limit: usize) -> Chat {
    let mut chat = ON_CPU.chat().unwrap();
    chat.limit = limit;
    chat
}

/// Makes the next reply be `text`, and then end.
fn dictate(chat: &mut Chat, text: &'static str) {
    chat.mask_next(|written: &[u32], logits: &mut [f32]| {
        logits.fill(f32::NEG_INFINITY);
        logits[text.as_bytes().get(written.len()).map_or(2, |&byte| 3 + usize::from(byte))] = 0.0;
    });
}

fn ask(chat: &mut Chat, text: &str) -> String {
    chat.ask(text).unwrap().map(|part| part.unwrap().answer).collect()
}

// Game engines ask `Send` and `Sync` of whatever an app keeps.
const _: () = {
    const fn shared<T: Send + Sync>() {}
    shared::<(Model, Error, Session, Chat, Scheduler, Loading)>();
};

// A program may catch panics around its work with text.
const _: () = {
    const fn caught<T: UnwindSafe + RefUnwindSafe>() {}
    caught::<(Tokenizer, ReplySplitter, Message)>();
};

#[test]
fn a_second_turn_prefills_only_what_is_new() {
    let mut chat = chat(50);
    dictate(&mut chat, "Héllo");
    assert_eq!(ask(&mut chat, "Hi"), "Héllo");
    let first = chat.summary().unwrap().clone();
    assert_eq!((first.ending, first.reused_tokens, first.written.len()), (Ending::Complete, 0, 7));

    chat.stops = vec!["two".into()];
    dictate(&mut chat, "one,two,three");
    assert_eq!(ask(&mut chat, "Count"), "one,");
    assert_eq!(chat.summary().unwrap().reused_tokens, first.prompt_tokens + 6);
    let expected =
        [Message::user("Hi"), Message::assistant("Héllo"), Message::user("Count"), Message::assistant("one,")];
    assert_eq!(chat.messages, expected);
}

#[test]
fn the_reply_so_far_is_all_its_parts_until_it_joins_the_messages() {
    let mut chat = chat(50);
    dictate(&mut chat, "Hello there");
    chat.send(Message::user("Hi")).unwrap();
    let mut shown = String::new();
    while shown.len() < 5 {
        shown += &chat.poll(Duration::from_nanos(1)).unwrap().answer;
        assert_eq!((&chat.reply_so_far().unwrap().answer, chat.messages.len()), (&shown, 1));
    }
    chat.stop();
    assert!(chat.reply_so_far().is_none());
    assert_eq!(chat.messages[1], Message::assistant(shown));
}

#[test]
fn a_summary_displays_the_tokens_that_were_not_reused() {
    let mut chat = chat(50);
    dictate(&mut chat, "Hello");
    ask(&mut chat, "Hi");
    let mut summary = chat.summary().unwrap().clone();
    (summary.prompt_tokens, summary.reused_tokens) = (300, 16);
    (summary.prefill, summary.decode) = (Duration::from_millis(1500), Duration::from_millis(250));
    assert_eq!(summary.to_string(), "Prefilled 284 tokens in 1.50 s, and decoded 6 in 0.25 s");
}

#[test]
fn a_reply_can_follow_several_messages_or_be_generated_again() {
    let mut chat = chat(50);
    chat.messages = vec![Message::system("Be brief"), Message::user("Hi")];
    for text in ["first", "second"] {
        chat.messages.truncate(2);
        dictate(&mut chat, text);
        chat.start().unwrap();
        assert_eq!(chat.reply().map(|part| part.unwrap().answer).collect::<String>(), text);
        assert_eq!(chat.messages[2..], [Message::assistant(text)]);
    }
    let summary = chat.summary().unwrap();
    assert_eq!(summary.reused_tokens, summary.prompt_tokens - 1);
}

#[test]
fn polling_gives_what_waiting_does() {
    let (mut polled, mut text) = (chat(30), String::new());
    polled.send(Message::user("Hi")).unwrap();
    while polled.is_writing() {
        text += &polled.poll(Duration::from_micros(50)).unwrap().answer;
    }
    assert!(text.len() >= 30);
    assert_eq!(text, ask(&mut chat(30), "Hi"));
    assert_eq!(polled.messages[1].content, text);
}

#[test]
fn a_reply_that_is_stopped_keeps_what_was_seen() {
    let mut chat = chat(50);
    let canceller = chat.canceller();
    // This comes before the reply starts, so it does not cancel it.
    canceller.cancel();
    dictate(&mut chat, "abcdef");
    assert_eq!(chat.ask("1").unwrap().take(2).map(|part| part.unwrap().answer).collect::<String>(), "ab");
    dictate(&mut chat, "uvwxyz");
    let parts: Vec<_> = chat.ask("2").unwrap().inspect(|_| canceller.cancel()).collect();
    assert!(matches!(parts[..], [Ok(_), Err(Error::Cancelled)]) && !chat.is_writing());
    let said: Vec<_> = chat.messages.iter().map(|message| (message.role, message.content.as_str())).collect();
    assert_eq!(said, [(Role::User, "1"), (Role::Assistant, "ab"), (Role::User, "2"), (Role::Assistant, "u")]);
}

#[test]
fn a_full_context_is_an_error_and_loses_nothing() {
    let mut chat = chat(usize::MAX);
    dictate(&mut chat, "abcdefghijklmnopqrstuvwxyz");
    assert!(matches!(chat.ask("x".repeat(320)), Err(Error::ContextFull { context: 320, .. })));
    assert!(chat.messages.is_empty());

    let mut parts: Vec<_> = chat.ask("x".repeat(290)).unwrap().collect();
    assert!(matches!(parts.pop(), Some(Err(Error::ContextFull { needed: 321, context: 320 }))));
    let text: String = parts.into_iter().map(|part| part.unwrap().answer).collect();
    assert!(text.starts_with("abc") && chat.messages[1].content == text);
    assert_eq!(chat.summary().unwrap().prompt_tokens + text.len(), 321);
}

#[cfg(feature = "constraints")]
mod constraints {
    use serde_json::{Value, json};

    use super::*;
    use crate::Constraint;

    #[test]
    fn a_random_model_generates_what_a_schema_or_a_pattern_allows() {
        let pet =
            json!({"name": {"type": "string", "maxLength": 5}, "legs": {"enum": [2, 4]}, "tame": {"type": "boolean"}});
        let schema = json!({"properties": pet, "required": ["name", "legs", "tame"], "type": "object", "additionalProperties": false});
        let (json, date) =
            (Constraint::json_schema(&ON_CPU, &schema), Constraint::regex(&ON_CPU, r"[0-9]{4}-[01][0-9]é"));
        for seed in 0..5 {
            let mut chat = chat(250);
            chat.sampling.seed = seed;
            // White space is four of the few choices between values, so without this it would fill the context.
            chat.mask_next(Terse(json.clone().unwrap()));
            let pet: Value = serde_json::from_str(&ask(&mut chat, "A pet")).unwrap();
            assert!(pet["name"].as_str().unwrap().chars().count() <= 5 && pet["tame"].is_boolean(), "{pet}");
            assert!((pet["legs"] == 2 || pet["legs"] == 4) && chat.summary().unwrap().ending == Ending::Complete);

            chat.mask_next(date.clone().unwrap());
            let form: String =
                ask(&mut chat, "A month").chars().map(|c| if c.is_ascii_digit() { '9' } else { c }).collect();
            assert_eq!(form, "9999-99é");
        }
    }

    struct Terse(Constraint);

    impl crate::LogitMask for Terse {
        fn apply(&mut self, written: &[u32], logits: &mut [f32]) -> crate::Result<()> {
            [3 + 9, 3 + 10, 3 + 13, 3 + 32, 259].into_iter().for_each(|space| logits[space] -= 100.0);
            self.0.apply(written, logits)
        }
    }

    #[test]
    fn a_malformed_schema_is_refused_by_name() {
        for (schema, words) in [
            (json!({"type": "string", "pattern": "(a"}), "unclosed group"),
            (json!({"type": "col\x1bour"}), "col our"),
            (json!({"$ref": "https://example.com/schema.json"}), "example.com"),
            (json!({"type": "integer", "minimum": 3, "maximum": 2}), "minimum"),
            (json!([1]), "must be an object"),
        ] {
            let refusal = Constraint::json_schema(&ON_CPU, &schema).unwrap_err();
            assert!(matches!(&refusal, Error::InvalidOption(text) if text.contains(words)), "{refusal}");
        }
        assert!(matches!(Constraint::regex(&ON_CPU, "(a"), Err(Error::InvalidOption(_))));
    }
}
