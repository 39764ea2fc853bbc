//! Each limit on a header and a vocabulary that docs/limits.md states. `template` has those on templates.

use onecopy_loader::gguf::{Header, Metadata};
use onecopy_loader::{Error, Tokenizer};
use serde_json::json;

use crate::support::{Draft, array, message};

const BYTE: u32 = 0;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

fn zeros(count: usize) -> Vec<u8> {
    [array(BYTE, count as u64), vec![0; count]].concat()
}

/// A file with `limit` of something is read, and one with more is refused.
#[track_caller]
fn check(limit: usize, what: &str, draft: impl Fn(usize) -> Draft) {
    Header::parse(&draft(limit).bytes(3)).unwrap();
    let message = message(Header::parse(&draft(limit + 1).bytes(3)));
    assert!(message.contains(&format!("more than {limit} {what}")), "{message}");
}

fn with_tensors(draft: Draft, prefix: &str, count: usize) -> Draft {
    (0..count).fold(draft, |draft, at| draft.tensor(&format!("{prefix}{at}"), &[8], 0, at as u64 * 32))
}

#[test]
fn a_header_is_read_up_to_each_limit_and_no_further() {
    let empty = Draft::default;
    check(65_536, "keys", |count| (0..count).fold(empty(), |draft, at| draft.raw_key(&at.to_string(), BYTE, &[0])));
    check(262_144, "tensors", |count| with_tensors(empty(), "", count));
    check(64, "levels", |count| empty().raw_key("a", ARRAY, &[array(ARRAY, 1).repeat(count - 1), zeros(0)].concat()));
    check(2_097_152, "items in one array", |count| empty().raw_key("tokenizer.a", ARRAY, &zeros(count)));
    check(6_291_456, "items in the tokenizer's", |count| {
        let parts = (0..4).map(|part| (format!("tokenizer.{part}"), zeros((count + part) / 4)));
        parts.fold(empty(), |draft, (key, bytes)| draft.raw_key(&key, ARRAY, &bytes))
    });
    check(262_144, "items in other arrays", |count| {
        empty().raw_key("a", ARRAY, &zeros(9)).raw_key(
            "tokenizer.b",
            ARRAY,
            &[array(ARRAY, 1), zeros(count - 10)].concat(),
        )
    });
}

#[test]
fn a_header_is_refused_for_its_length_before_that_much_is_read() {
    let claiming = |total: u64| {
        let before = Draft::default().raw_key("a", STRING, &[0; 8]).bytes(3).len() as u64;
        Header::parse(&Draft::default().raw_key("a", STRING, &(total - before).to_le_bytes()).bytes(3))
    };
    assert!(matches!(claiming(128 << 20), Err(Error::TruncatedHeader)));
    assert!(message(claiming((128 << 20) + 1)).contains("more than 134217728 bytes"));
}

#[test]
fn the_limit_on_tensors_is_for_all_shards_together() {
    let shard = |index: usize| {
        let keys = json!({"split.no": index, "split.count": 2, "split.tensors.count": 262_145});
        let draft = with_tensors(Draft::with_keys(&keys), &format!("{index}."), 131_072 + index);
        Ok((index.to_string(), Header::parse(&draft.bytes(3))?))
    };
    assert!(message(Header::join((0..2).map(shard))).contains("more than 262144 tensors in its shards"));
}

#[test]
fn a_vocabulary_with_too_much_text_is_refused() {
    let (mut metadata, token) = (Metadata::default(), "x".repeat(4096));
    metadata.set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.tokens", vec![token.as_str(); 8193]);
    assert!(message(Tokenizer::new(&metadata)).contains("the limit is 33554432"));
}
