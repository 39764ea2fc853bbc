//! Real vocabularies and templates, which are not in the repository.

use std::fs;

use onecopy_loader::gguf::Gguf;
use onecopy_loader::{ChatOptions, ChatTemplate, Message, Thinking, Tokenizer};
use serde_json::json;

use crate::adapting::check_nothing_is_lost;
use crate::calls::Asked;
use crate::exchanges::{check_pairing, check_shielding, exchange, offering, result};
use crate::support::{MARKERS, Small, conversation, folder, lines, tools, with_controls};

#[test]
#[ignore = "needs llama.cpp's vocabularies in ONECOPY_TEST_TOKENIZERS"]
fn ids_equal_the_published_ones() {
    let folder = folder("ONECOPY_TEST_TOKENIZERS");
    let cases = fs::read_to_string(folder.join("cases.inp")).unwrap();
    let cases: Vec<_> = cases.split_terminator("\n__ggml_vocab_test__\n").collect();
    for name in ["gpt-2", "llama-bpe", "llama-spm", "qwen2"] {
        let header = Gguf::read_header(folder.join(format!("{name}.gguf"))).unwrap();
        let tokenizer = Tokenizer::new(header.metadata()).unwrap();
        let expected = fs::read_to_string(folder.join(format!("{name}.out"))).unwrap();
        assert_eq!((cases.len(), expected.lines().count()), (46, 46));
        for (case, line) in cases.iter().zip(expected.lines()) {
            let ids: Vec<u32> = line.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode_plain(case), ids, "{name}: {case:?}");
        }
    }
}

/// zlib's CRC-32.
fn crc32(text: &str) -> u32 {
    let step = |crc: u32, _| crc >> 1 ^ (0xedb8_8320 * (crc & 1));
    !text.bytes().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(byte), step))
}

#[test]
#[ignore = "needs the models' templates in ONECOPY_TEST_TEMPLATES"]
fn templates_render_as_in_jinja2() {
    let (folder, tokenizer) = (folder("ONECOPY_TEST_TEMPLATES"), Small::new("bpe").tokenizer());
    for case in lines("published.jsonl") {
        let source = fs::read_to_string(folder.join(case["file"].as_str().unwrap())).unwrap();
        let template = ChatTemplate::from_source(&source, &tokenizer).unwrap();
        let (messages, options) = conversation(&case["conversation"]);
        let prompt = template.render_with(&messages, &options).unwrap_or_else(|error| panic!("{case}: {error}"));
        assert_eq!(template.encode_with(&tokenizer, &messages, &options).unwrap(), tokenizer.encode(&prompt));
        // In Jinja2, Nemo's template leaves the system message out when a result comes last.
        let is_lossy = case["file"] == "mistralai-Mistral-Nemo-Instruct-2407.jinja" && case["conversation"] == "a call";
        assert_eq!(case["prompt"] == crc32(&prompt), case["refusal"].is_null() && !is_lossy, "{case}: {prompt:?}");
        if case["conversation"] == "one question" {
            check_nothing_is_lost(&template, &case.to_string());
            for (turns, words) in [(200, 10), (1, 1 << 20)] {
                let turn = [Message::user("why ".repeat(words)), Message::assistant("so ".repeat(words))];
                let long = Vec::from_iter(turn.iter().cycle().take(2 * turns + 1).cloned());
                template.render(&long).unwrap_or_else(|error| panic!("{case}, {turns} turns: {error}"));
            }
        }
    }
}

#[test]
#[ignore = "needs the models' templates in ONECOPY_TEST_TEMPLATES"]
fn built_in_templates_give_the_prompts_of_the_published_ones() {
    let tokenizer = Small::new("bpe").tokenizer();
    let mut answer = Message::assistant("Scattering.");
    answer.reasoning = "Hm.".into();
    let talk = [Message::system("Be brief."), Message::user("Why?"), answer, Message::user("And at dusk?")];
    // The range is where a conversation may start. Qwen2.5 has a system message of its own, and Gemma 2 takes none.
    for (name, file, starts) in [
        ("chatml", "Qwen-Qwen2.5-7B-Instruct", 0..1),
        ("qwen3", "Qwen-Qwen3-0.6B", 0..2),
        ("qwen35", "Qwen3.5-4B", 0..2),
        ("gemma", "google-gemma-2-2b-it", 1..2),
        ("gemma4", "google-gemma-4-31B-it", 0..2),
        ("llama3", "meta-llama-Llama-3.2-3B-Instruct", 0..1),
        ("mistral", "mistralai-Mistral-Nemo-Instruct-2407", 0..2),
        ("harmony", "openai-gpt-oss-120b", 0..2),
    ] {
        let published = published(file, &tokenizer);
        let built_in = ChatTemplate::built_in(name, &tokenizer).unwrap();
        let mut options = ChatOptions::default();
        options.time = Some(std::time::UNIX_EPOCH);
        options.variables.insert("date_string".into(), "today".into());
        for thinking in [None, Some(Thinking::Off), Some(Thinking::On), Some(Thinking::High)] {
            options.thinking = thinking;
            assert_eq!(thinking.map(|level| built_in.obeys(level)), thinking.map(|level| published.obeys(level)));
            for messages in starts.clone().flat_map(|start| [&talk[start..2], &talk[start..]]) {
                let expected = published.render_with(messages, &options).unwrap();
                // Llama 3.0 has no dates, and shares the format.
                let expected = expected.replace("Cutting Knowledge Date: December 2023\nToday Date: today\n\n", "");
                assert_eq!(built_in.render_with(messages, &options).unwrap(), expected, "{name}, {thinking:?}");
            }
        }
    }
}

fn published(file: &str, tokenizer: &Tokenizer) -> ChatTemplate {
    let source = fs::read_to_string(folder("ONECOPY_TEST_TEMPLATES").join(format!("{file}.jinja"))).unwrap();
    ChatTemplate::from_source(&source, tokenizer).unwrap()
}

#[test]
#[ignore = "needs the models' templates in ONECOPY_TEST_TEMPLATES"]
fn each_template_chooses_the_reader_of_the_calls_that_it_writes() {
    let tokenizer = with_controls(MARKERS).tokenizer();
    for case in lines("calls.jsonl") {
        Asked::new(&tokenizer, &published(case["file"].as_str().unwrap(), &tokenizer), &tools()).check_recorded(&case);
    }
    assert!(!published("google-gemma-2-2b-it", &tokenizer).takes_tools());
}

#[test]
#[ignore = "needs the models' templates in ONECOPY_TEST_TEMPLATES"]
fn published_and_built_in_templates_write_calls_and_results_alike() {
    let tokenizer = with_controls(MARKERS).tokenizer();
    let mut cases = lines("calls.jsonl");
    cases.dedup_by_key(|case| case["file"].clone());
    for case in cases {
        let name = case["built_in"].as_str().unwrap();
        let published = published(case["file"].as_str().unwrap(), &tokenizer);
        check_pairing(&published);
        check_shielding(&tokenizer, &published);
        let undescribed = offering(vec![json!({"type": "function", "function": {"name": "§f"}})]);
        assert!(published.render_with(&[Message::user("Q")], &undescribed).unwrap().contains("§f"), "{name}");

        let mut talk = vec![Message::system("Be brief.")];
        talk.extend(exchange("Oslo", [None; 2], [result("{\"a\": 1}", None, None), result("noon", None, None)]));
        (talk[2].reasoning, talk[2].content) = ("Hm.".into(), "Looking.".into());
        if name == "mistral" {
            // It becomes a turn of its own, after which only Nemo's template demands one of the user's.
            talk[2].content.clear();
        }
        talk[2].tool_calls[0]
            .arguments
            .extend(json!({"at": [1.5, {"b": 2}], "exact": true}).as_object().unwrap().clone());
        talk.extend([Message::assistant("Rain."), Message::user("And at dusk?")]);
        let mut options = offering(tools());
        options.variables.insert("date_string".into(), "today".into());
        for end in [2, 5, 7] {
            // Nemo's template has no place for the system message when a result comes last.
            let talk = &talk[usize::from(name == "mistral" && end == 5)..end];
            let expected = published.render_with(talk, &options).unwrap();
            let expected = expected.replace("Cutting Knowledge Date: December 2023\nToday Date: today\n\n", "");
            // Nemo's does not escape a description.
            let expected = expected.replace(r#""dry" in °C","#, r#"\"dry\" in °C","#);
            // gpt-oss's writes its own indentation into a nested object.
            let expected = expected.replace("b?: \n                number}", "b?: number,\n}");
            let built_in = ChatTemplate::built_in(name, &tokenizer).unwrap();
            assert_eq!(built_in.render_with(talk, &options).unwrap(), expected, "{name}");
        }
    }
}
