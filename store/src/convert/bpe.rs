//! Byte-level BPE vocabularies, from `tokenizer.json`.

use anyhow::{Result, ensure};
use onecopy_loader::gguf::Metadata;
use serde_json::Value;

use super::files::unsupported;
use super::tokenizer_json::{Merge, TokenizerJson, Vocab};
use super::vocabulary::{Kind, Token, Vocabulary};

const LLAMA_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub fn describe(json: TokenizerJson, vocabulary: &mut Vocabulary, metadata: &mut Metadata) -> Result<()> {
    let splitter = splitter(&json)?;
    let normalizers = json.normalizers();
    if let Some(step) = normalizers.iter().find(|step| step["type"] != "NFC") {
        return Err(unsupported(format_args!("a tokenizer with the normalizer {step}")));
    }
    // No standard key records NFC. A reader takes it to go with Qwen's splitter.
    if normalizers.is_empty() == (splitter == "qwen2") {
        metadata.set("onecopy.tokenizer.nfc", !normalizers.is_empty());
    }
    let model = json.model;
    let (None | Some("BPE"), Vocab::Ids(ids)) = (model.r#type.as_deref(), model.vocab) else {
        return Err(unsupported(format_args!("a tokenizer of type {:?}", model.r#type.unwrap_or_default())));
    };
    if [model.continuing_subword_prefix, model.end_of_word_suffix].iter().flatten().any(|mark| !mark.is_empty()) {
        return Err(unsupported("a tokenizer with continuing_subword_prefix or end_of_word_suffix"));
    }
    // GGUF has no key for this: it goes with the llama-bpe splitter.
    if model.ignore_merges && splitter != "llama-bpe" {
        return Err(unsupported(format_args!("a tokenizer with ignore_merges and the {splitter} splitter")));
    }

    for (text, id) in ids {
        vocabulary.insert(id, Token { text, kind: Kind::Normal, score: 0.0 })?;
    }
    let joined = |merge| {
        let merge = match merge {
            Merge::Joined(merge) => merge,
            Merge::Pair(left, right) => format!("{left} {right}"),
        };
        ensure!(merge.matches(' ').count() == 1, "tokenizer.json is damaged: {merge:?} is not a pair of tokens");
        Ok(merge)
    };
    metadata
        .set("tokenizer.ggml.model", "gpt2")
        .set("tokenizer.ggml.pre", splitter)
        .set("tokenizer.ggml.merges", model.merges.into_iter().map(joined).collect::<Result<Vec<_>>>()?);
    Ok(())
}

/// GGUF's name for the way that text is split before merging.
fn splitter(json: &TokenizerJson) -> Result<&'static str> {
    let is_bytes = |step: &Value, splits: bool| {
        step["type"] == "ByteLevel"
            && step["add_prefix_space"] == false
            && step["use_regex"].as_bool().unwrap_or(true) == splits
    };
    let is_digits = |step: &Value| step["type"] == "Digits" && step["individual_digits"] == true;
    let is_split = |step: &Value, pattern: &str| {
        step["pattern"]["Regex"] == pattern && step["behavior"] == "Isolated" && step["invert"] != true
    };
    Ok(match json.pre_tokenizers() {
        [bytes] if is_bytes(bytes, true) => "gpt-2",
        [digits, bytes] if is_digits(digits) && is_bytes(bytes, true) => "smollm",
        [split, bytes] if is_split(split, QWEN2_PATTERN) && is_bytes(bytes, false) => "qwen2",
        [split, bytes] if is_split(split, LLAMA_PATTERN) && is_bytes(bytes, false) => "llama-bpe",
        _ => return Err(unsupported(format_args!("a tokenizer with the pre_tokenizer {}", json.pre_tokenizer))),
    })
}
