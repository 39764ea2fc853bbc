//! `tokenizer.json`, for byte-level BPE vocabularies.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use onecopy_loader::gguf::Metadata;
use serde::Deserialize;
use serde_json::Value;

use super::files::unsupported;
use super::vocabulary::{Added, Kind, Token, Vocabulary};

const LLAMA_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
pub struct TokenizerJson {
    #[serde(default)]
    pub added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Model,
}

#[derive(Deserialize)]
struct Model {
    r#type: Option<String>,
    vocab: Vocab,
    #[serde(default)]
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocab {
    Ids(BTreeMap<String, u32>),
    /// Unigram's list of pieces and scores.
    Other(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl TokenizerJson {
    pub fn is_byte_level(&self) -> bool {
        steps(&self.pre_tokenizer, "pretokenizers").iter().any(|step| step["type"] == "ByteLevel")
    }

    /// Whether a special token is put before the text, and whether one is put after it.
    pub fn adds_bos_and_eos(&self) -> (bool, bool) {
        let template = steps(&self.post_processor, "processors").iter().find_map(|step| step["single"].as_array());
        let is_special = |piece: Option<&Value>| piece.is_some_and(|piece| piece.get("SpecialToken").is_some());
        template.map_or((false, false), |pieces| (is_special(pieces.first()), is_special(pieces.last())))
    }

    pub fn describe(self, vocabulary: &mut Vocabulary, metadata: &mut Metadata) -> Result<()> {
        let splitter = self.splitter()?;
        let normalizers = steps(&self.normalizer, "normalizers");
        if let Some(step) = normalizers.iter().find(|step| step["type"] != "NFC") {
            return Err(unsupported(format_args!("a tokenizer with the normalizer {step}")));
        }
        // No standard key records NFC. A reader takes it to go with Qwen's splitter.
        if normalizers.is_empty() == (splitter == "qwen2") {
            metadata.set("onecopy.tokenizer.nfc", !normalizers.is_empty());
        }
        let model = self.model;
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
    fn splitter(&self) -> Result<&'static str> {
        let is_bytes = |step: &Value, splits: bool| {
            step["type"] == "ByteLevel"
                && step["add_prefix_space"] == false
                && step["use_regex"].as_bool().unwrap_or(true) == splits
        };
        let is_digits = |step: &Value| step["type"] == "Digits" && step["individual_digits"] == true;
        let is_split = |step: &Value, pattern: &str| {
            step["pattern"]["Regex"] == pattern && step["behavior"] == "Isolated" && step["invert"] != true
        };
        Ok(match steps(&self.pre_tokenizer, "pretokenizers") {
            [bytes] if is_bytes(bytes, true) => "gpt-2",
            [digits, bytes] if is_digits(digits) && is_bytes(bytes, true) => "smollm",
            [split, bytes] if is_split(split, QWEN2_PATTERN) && is_bytes(bytes, false) => "qwen2",
            [split, bytes] if is_split(split, LLAMA_PATTERN) && is_bytes(bytes, false) => "llama-bpe",
            _ => return Err(unsupported(format_args!("a tokenizer with the pre_tokenizer {}", self.pre_tokenizer))),
        })
    }
}

/// A stage is absent, one step, or a sequence with its steps under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match (stage, stage[key].as_array()) {
        (Value::Null, _) => &[],
        (_, Some(steps)) => steps,
        (step, None) => std::slice::from_ref(step),
    }
}
