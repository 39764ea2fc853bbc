//! Either a GGUF header with a vocabulary and a text, or a byte that chooses a sound vocabulary and then a text.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use onecopy_fuzz::header::EditableHeader;
use onecopy_fuzz::{Dice, accepted, assert_printable, mutate, recorded, sow, words_in};
use onecopy_loader::gguf::{Header, Metadata};
use onecopy_loader::{ChatTemplate, TokenId, Tokenizer, Utf8Stream};
use serde_json::{Value, from_value};
use unicode_normalization::UnicodeNormalization;

const TEXT_KEY: &str = "text";
const TEXT: &str = "<s>Hello  world, it's 12345 café\r\n\n 你好😀<|endoftext|> aaaa</s>";
const SPLITTERS: [&str; 9] = ["gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "dbrx", "tekken", "gpt-4o", "default"];
/// These normalize their text, and so cannot spell it again.
const ENCODERS: [&str; 2] = ["wordpiece", "unigram"];

static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| words_in(&["loader/src/tokenizer"]));
static SOUND: LazyLock<Vec<Tokenizer>> = LazyLock::new(|| {
    let bpe = SPLITTERS.map(|name| keys("bpe", usize::MAX).set("tokenizer.ggml.pre", name).clone());
    let others = ["sentencepiece", "gemma4"]
        .map(|name| keys(name, usize::MAX).set("tokenizer.ggml.add_space_prefix", false).clone());
    let encoders = ENCODERS.map(|name| keys(name, usize::MAX));
    bpe.iter().chain(&others).chain(&encoders).map(|keys| Tokenizer::new(keys).unwrap()).collect()
});

fuzz_target!(init: sow("tokenizer", seeds()), |bytes: &[u8]| match bytes {
    [b'G', b'G', b'U', b'F', ..] => _ = check_vocabulary(bytes),
    [choice, text @ ..] => check_text(usize::from(*choice) % SOUND.len(), text),
    [] => {}
});
fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| { mutate(buffer, size, most, seed, change) });

fn check_vocabulary(bytes: &[u8]) -> Option<()> {
    let header = accepted(Header::parse(bytes))?;
    let keys = header.metadata();
    let tokenizer = accepted(Tokenizer::new(keys))?;
    Tokenizer::supports(keys).expect("what can be built is supported");
    tokenizer.warnings().iter().for_each(|warning| assert_printable(warning));
    accepted(ChatTemplate::built_in_name_for(keys, &tokenizer));

    // Some of its own spellings, since those are what it treats specially.
    let spellings: Vec<&str> = keys.require("tokenizer.ggml.tokens").unwrap();
    let text = keys.get(TEXT_KEY).ok().flatten().unwrap_or(TEXT).to_owned();
    let text = text + &String::from_iter(spellings.iter().rev().take(40).copied());
    tokenizer.first_unwritable(&text);
    let (plain, ends) = (tokenizer.encode_plain(&text), tokenizer.end_tokens().to_vec());
    let pair = tokenizer.encode_pair(TEXT, &text);
    assert!(pair.tokens.get(pair.document).is_some(), "the document is outside its pair");
    let all = [tokenizer.encode(&text), tokenizer.encode_for_embedding(&text), plain.clone(), ends, pair.tokens];
    for &id in all.iter().flatten() {
        assert!((id as usize) < tokenizer.len(), "token {id} of {}", tokenizer.len());
    }
    // The unknown token is a control token, and stands for what cannot be written.
    let named = keys.get::<TokenId>("tokenizer.ggml.unknown_token_id").ok().flatten();
    let unknown = [named, tokenizer.control("<unk>"), tokenizer.control("[UNK]")];
    for id in plain.into_iter().filter(|&id| !unknown.contains(&Some(id))) {
        assert_ne!(tokenizer.control(spellings[id as usize]), Some(id), "plain text made a control token");
    }
    Some(())
}

fn check_text(choice: usize, bytes: &[u8]) {
    let (tokenizer, text) = (&SOUND[choice], String::from_utf8_lossy(bytes));
    let mut stream = Utf8Stream::new();
    assert_eq!(String::from_iter(bytes.chunks(1 + choice).map(|part| stream.push(part))) + &stream.finish(), text);

    let tokens = tokenizer.encode_plain(&text);
    if choice >= SOUND.len() - ENCODERS.len() {
        let is_text =
            |id| !tokenizer.piece(id).is_empty() || matches!(tokenizer.spelled_piece(id), b"[UNK]" | b"<unk>");
        assert!(tokens.iter().copied().all(is_text), "plain text made a control token");
        // A space ends a word, whatever came before it.
        return assert!(tokenizer.encode_plain(&format!("{text}\n world")).ends_with(&tokenizer.encode_plain("world")));
    }
    assert!(tokens.iter().all(|&id| !tokenizer.piece(id).is_empty()), "plain text made a control token");
    let decoded = String::from_iter(tokens.iter().map(|&id| stream.push(tokenizer.piece(id)))) + &stream.finish();
    match SPLITTERS.get(choice) {
        // Text is composed between user-defined tokens, and never with them.
        Some(&("qwen2" | "qwen35")) => assert!(decoded.nfc().eq(text.nfc()), "{decoded:?}"),
        Some(_) => assert_eq!(decoded, text),
        // SentencePiece cannot tell a space from its stand-in.
        None => assert_eq!(decoded, text.replace('▁', " ")),
    }
}

fn change(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let Ok(header) = Header::parse(bytes) else {
        let (&choice, text) = bytes.split_first()?;
        return Some([&[choice], dice.text(str::from_utf8(text).ok()?, &WORDS).as_bytes()].concat());
    };
    let mut edited = EditableHeader::of(&header);
    edited.change_key(dice, "tokenizer.ggml.", &WORDS);
    Some(edited.bytes())
}

/// A recorded vocabulary, with at most `most` items in each array.
fn keys(name: &str, most: usize) -> Metadata {
    let mut keys = Metadata::default();
    for (key, value) in recorded(&format!("{name}.jsonl"))[0]["keys"].as_object().unwrap() {
        // The first are markers and bytes, and the last are words.
        let kept = |items: &[Value]| match items.len().checked_sub(most) {
            Some(extra) => Value::from([&items[..most / 2], &items[most / 2 + extra..]].concat()),
            None => Value::from(items),
        };
        match value {
            Value::String(text) => keys.set(key, text.as_str()),
            Value::Bool(truth) => keys.set(key, *truth),
            Value::Array(_) if key.ends_with("charsmap") => keys.set(key, parsed::<Vec<u8>>(value.clone())),
            Value::Array(items) if items[0].is_string() => keys.set(key, parsed::<Vec<String>>(kept(items))),
            Value::Array(items) if items[0].is_f64() => keys.set(key, parsed::<Vec<f32>>(kept(items))),
            Value::Array(items) => keys.set(key, parsed::<Vec<i32>>(kept(items))),
            _ => keys.set(key, parsed::<u32>(value.clone())),
        };
    }
    keys
}

fn parsed<T: serde::de::DeserializeOwned>(value: Value) -> T {
    from_value(value).unwrap()
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let long = recorded("bpe.jsonl")[0]["text"].as_str().unwrap().to_owned();
    let texts =
        (0..SOUND.len() as u8).flat_map(move |choice| [&long, TEXT].map(|text| [&[choice], text.as_bytes()].concat()));
    let header = |name, most| EditableHeader::of_keys(keys(name, most).set(TEXT_KEY, TEXT)).bytes();
    let names = ["bpe", "sentencepiece", "gemma4"].into_iter().chain(ENCODERS);
    let headers = names.flat_map(move |name| [24, 80, usize::MAX].map(|most| header(name, most)));
    let mut reranker = keys("bpe", 80);
    reranker.set("tokenizer.chat_template.rerank", "<s>Query: {query}\nDocument: {document}</s>");
    texts.chain(headers).chain([EditableHeader::of_keys(&reranker).bytes()])
}
