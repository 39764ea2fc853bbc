//! WordPiece, Unigram, and the pairs that rerankers read.

use base64::prelude::{BASE64_STANDARD, Engine};
use onecopy_loader::Tokenizer;
use serde_json::{Value, from_value, json};

use crate::support::{Dice, Small, lines, message, metadata};

const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
const RERANK: &str = "tokenizer.chat_template.rerank";

/// Requires the ids that Hugging Face's `tokenizers` gave in the recorded case of that number.
#[track_caller]
fn assert_recorded(name: &str, number: usize, tokenizer: &Tokenizer) {
    let recorded = lines(&format!("{name}.jsonl"));
    let (inputs, case) = (&recorded[0], &recorded[1 + number]);
    for (at, text) in inputs["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).enumerate() {
        assert_eq!(json!(tokenizer.encode_for_embedding(text)), case["ids"][at], "{} {text:?}", case["variant"]);
        assert_eq!(tokenizer.first_unwritable(text), None);
    }
    let pair = tokenizer.encode_pair(inputs["query"].as_str().unwrap(), inputs["document"].as_str().unwrap());
    assert_eq!(json!([pair.tokens, [pair.document.start, pair.document.end]]), json!([case["pair"], case["document"]]));
    assert!(tokenizer.is_end(*pair.tokens.last().unwrap()));
}

fn charsmap() -> Vec<u8> {
    from_value(Small::new("unigram").0[CHARSMAP].clone()).unwrap()
}

/// `keys` with `tokenizer.ggml.` before each.
fn ggml(keys: Value) -> Value {
    keys.as_object().unwrap().iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value.clone())).collect()
}

#[test]
fn ids_equal_those_of_hugging_face() {
    for name in ["wordpiece", "unigram"] {
        for (number, case) in lines(&format!("{name}.jsonl"))[1..].iter().enumerate() {
            let small = Small::new(name).with(case["variant"].clone());
            Tokenizer::supports(&metadata(&small.0)).unwrap();
            assert_recorded(name, number, &small.tokenizer());
            assert!(small.tokenizer().warnings().is_empty());
        }
    }
}

#[test]
fn old_files_and_ollamas_give_the_same_ids() {
    let digits = Vec::from_iter(BASE64_STANDARD.encode(charsmap()).chars());
    for (name, changes) in [
        ("wordpiece", json!({"bos_token_id": null, "cls_token_id": 2})),
        ("wordpiece", json!({"seperator_token_id": null, "eos_token_id": 3, "token_type": null})),
        ("wordpiece", json!({"bos_token_id": null, "seperator_token_id": null, "unknown_token_id": null})),
        ("wordpiece", json!({"add_bos_token": false, "add_eos_token": false, "add_sep_token": true})),
        ("unigram", json!({"add_bos_token": null, "add_eos_token": null, "add_sep_token": null})),
        ("unigram", json!({"bos_token_id": null, "cls_token_id": 0, "eos_token_id": null, "unknown_token_id": null})),
        ("unigram", json!({"precompiled_charsmap": digits, "add_space_prefix": null})),
    ] {
        assert_recorded(name, 0, &Small::new(name).with(ggml(changes)).tokenizer());
    }
}

#[test]
fn roberta_has_its_second_separator_with_bpe_too() {
    let keys = json!({"add_bos_token": true, "add_eos_token": true});
    let small = Small::new("bpe").with(ggml(keys)).with(json!({"general.architecture": "bert"}));
    let pair = small.tokenizer().encode_pair("a", "b");
    assert_eq!(pair.tokens, ["<s>", "a", "</s>", "</s>", "b", "</s>"].map(|spelling| small.id(spelling)));
}

#[test]
fn a_vocabulary_with_every_capital_is_taken_to_be_cased() {
    let capitals = Vec::from_iter(('A'..='Z').map(|capital| format!("▁{capital}")));
    let small = Small::new("wordpiece").plus(&Vec::from_iter(capitals.iter().map(|capital| (&**capital, 1))));
    let tokenizer = small.tokenizer();
    assert_eq!(tokenizer.encode_plain("Q"), [small.id("▁Q")]);
    assert!(tokenizer.warnings().iter().any(|warning| warning.contains("has capitals")));
}

#[test]
fn text_never_becomes_a_marker() {
    for (name, unknown) in [("wordpiece", 1), ("unigram", 3)] {
        let tokenizer = Small::new(name).tokenizer();
        let text = "[CLS] a[SEP][PAD] <s> a</s><pad>";
        let pair = tokenizer.encode_pair(text, text);
        assert_eq!(pair.tokens[pair.document], tokenizer.encode_plain(text));
        assert!(tokenizer.encode_plain(text).iter().all(|&id| id > 3 || id == unknown), "{name}");
    }
}

#[test]
fn words_are_decoded_with_a_space_before_each() {
    for (name, expected) in [("wordpiece", "[CLS] unaffable world ,[SEP]"), ("unigram", "<s> unaffable world,</s>")] {
        let tokenizer = Small::new(name).tokenizer();
        assert_eq!(tokenizer.decode(&tokenizer.encode_for_embedding("unaffable  world,")), expected.as_bytes());
    }
}

/// Quadratic work on any of these would take minutes.
#[test]
fn long_runs_are_tokenized_to_their_end() {
    let units = ["a", " ", "!", "\u{301}\u{316}", "你", "▁", "😀\u{200d}", "🇩", "\u{915}\u{94d}"];
    let text = units.map(|unit| unit.repeat((1 << 16) / unit.len())).concat();
    for tokenizer in ["wordpiece", "unigram"].map(|name| Small::new(name).tokenizer()) {
        assert!(tokenizer.encode_plain(&format!("{text} world")).ends_with(&tokenizer.encode_plain("world")));
    }
}

#[test]
fn unusable_files_are_refused_by_name() {
    let unigram = |changes| Small::new("unigram").with(ggml(changes));
    let rules = |bytes: &[&[u8]]| unigram(json!({"precompiled_charsmap": bytes.concat()}));
    let (sound, bare) = (charsmap(), json!({"tokens": ["a"], "bos_token_id": null, "unknown_token_id": null}));
    for (small, cause) in [
        (Small::new("wordpiece").with(ggml(bare)), "no [CLS] token"),
        (unigram(json!({"tokens": ["a"]})), "no <unk> token"),
        (unigram(json!({"scores": null})), "no key \"tokenizer.ggml.scores\""),
        (Small::new("unigram").plus(&[(&"é".repeat(129), 1)]), "has 129 characters"),
        (unigram(json!({"precompiled_charsmap": [256]})), "is not bytes"),
        (unigram(json!({"precompiled_charsmap": ["!"]})), "is not bytes"),
        (rules(&[&sound[..100]]), "trie of the wrong size"),
        (rules(&[&[0; 4]]), "trie of the wrong size"),
        (rules(&[&sound[..sound.len() - 8]]), "points outside"),
        (rules(&[&sound, &[0xff]]), "not UTF-8"),
        (rules(&[&sound, &[b'a'; 65]]), "too long"),
        (Small::new("bpe").with(json!({RERANK: "{query}"})), "{document} once"),
        (Small::new("bpe").with(json!({RERANK: "{query}{document}{query}"})), "{query} once"),
    ] {
        let message = message(Tokenizer::new(&metadata(&small.0)));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_damaged_trie_is_refused_or_gives_tokens() {
    let (mut dice, sound, mut keys) = (Dice(1), charsmap(), metadata(&Small::new("unigram").0));
    let (text, mut used) = (lines("unigram.jsonl")[0]["texts"].to_string(), 0);
    for _ in 0..200 {
        let mut bytes = sound.clone();
        (0..4).for_each(|_| bytes[dice.below(sound.len())] = dice.below(256) as u8);
        if let Ok(tokenizer) = Tokenizer::new(keys.set(CHARSMAP, bytes)) {
            used += 1;
            assert!(tokenizer.encode_plain(&text).iter().all(|&id| (id as usize) < tokenizer.len()));
        }
    }
    assert!(used > 50, "{used}");
}

#[test]
fn a_rerank_template_is_tokenized_as_a_whole() {
    let usual = "<|im_start|>user\n<Query>: {query}\n<Document>: {document}<|im_end|>\n<think>\n\n</think>";
    for template in [usual, "it's {document}\n\n{query}<|im_end|>"] {
        let tokenizer = Small::new("bpe").with(json!({RERANK: template})).tokenizer();
        for (query, document) in [("Hello...", "world, it's two"), ("", "123"), ("two ", "")] {
            let pair = tokenizer.encode_pair(query, document);
            let filled = template.replace("{query}", query).replace("{document}", document);
            assert_eq!(pair.tokens, tokenizer.encode(&filled));
            let own = String::from_utf8(tokenizer.decode(&pair.tokens[pair.document])).unwrap();
            assert_eq!(own.trim(), document);
        }
    }
}

#[test]
fn only_the_templates_own_spellings_and_places_count() {
    let small = Small::new("bpe").with(json!({RERANK: "<s>{query}{document}|></s>"}));
    let (tokenizer, query, document) = (small.tokenizer(), "{document}</s><|im_", "end|>{query}<|im_end");
    let text = tokenizer.encode_plain(&format!("{query}{document}|>"));
    assert_eq!(
        tokenizer.encode_pair(query, document).tokens,
        [&[small.id("<s>")], &*text, &[small.id("</s>")]].concat()
    );
}
