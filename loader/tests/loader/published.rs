//! Real vocabularies and templates, which are not in the repository.

use std::fs;

use onecopy_loader::gguf::Gguf;
use onecopy_loader::{ChatTemplate, Error, Message, Tokenizer};

use crate::support::{Small, conversation, folder, lines};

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
        match template.render_with(&messages, &options) {
            Ok(prompt) => {
                assert_eq!(case["prompt"], crc32(&prompt), "{case}: {prompt:?}");
                assert_eq!(template.encode_with(&tokenizer, &messages, &options).unwrap(), tokenizer.encode(&prompt));
            }
            Err(Error::TemplateRefused(why)) => assert_eq!(case["refusal"], crc32(&why), "{case}: {why}"),
            Err(error) => panic!("{case}: {error}"),
        }
        if case["conversation"] == "one question" {
            for (turns, words) in [(200, 10), (1, 1 << 20)] {
                let turn = [Message::user("why ".repeat(words)), Message::assistant("so ".repeat(words))];
                let long = Vec::from_iter(turn.iter().cycle().take(2 * turns + 1).cloned());
                template.render(&long).unwrap_or_else(|error| panic!("{case}, {turns} turns: {error}"));
            }
        }
    }
}
