//! `tokenizer.json`, which is the pipeline of Hugging Face's `tokenizers`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Number, Value};

use super::vocabulary::Added;

#[derive(Deserialize)]
pub struct TokenizerJson {
    #[serde(default)]
    pub added_tokens: Vec<Added>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    pub model: Model,
}

#[derive(Deserialize)]
pub struct Model {
    /// Old files leave this out.
    pub r#type: Option<String>,
    pub vocab: Vocab,
    #[serde(default)]
    pub merges: Vec<Merge>,
    #[serde(default)]
    pub ignore_merges: bool,
    #[serde(default)]
    pub byte_fallback: bool,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
    pub max_input_chars_per_word: Option<u32>,
    pub unk_token: Option<String>,
    pub unk_id: Option<u32>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Vocab {
    Ids(BTreeMap<String, u32>),
    /// Unigram's pieces and their scores.
    Scored(Vec<(String, Number)>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Merge {
    Joined(String),
    Pair(String, String),
}

/// The special tokens that are put around a text, and around a pair of texts.
#[derive(Default)]
pub struct Frame {
    pub opening: Option<String>,
    pub closing: Option<String>,
    /// A pair's tokens and texts, each with its type unless that is 0: `[CLS] A [SEP] B:1 [SEP]:1`.
    pub pair: String,
}

impl TokenizerJson {
    pub fn normalizers(&self) -> &[Value] {
        steps(&self.normalizer, "normalizers")
    }

    pub fn pre_tokenizers(&self) -> &[Value] {
        steps(&self.pre_tokenizer, "pretokenizers")
    }

    pub fn is_byte_level(&self) -> bool {
        self.pre_tokenizers().iter().any(|step| step["type"] == "ByteLevel")
    }

    pub fn frame(&self) -> Frame {
        steps(&self.post_processor, "processors").iter().find_map(Frame::of).unwrap_or_default()
    }
}

impl Frame {
    fn of(processor: &Value) -> Option<Self> {
        if let (Some(cls), Some(sep)) = (processor["cls"][0].as_str(), processor["sep"][0].as_str()) {
            let pair = match processor["type"] == "RobertaProcessing" {
                true => Self::robertas_pair(cls, sep),
                false => Self::berts_pair(cls, sep),
            };
            return Some(Self { opening: Some(cls.into()), closing: Some(sep.into()), pair });
        }
        let single = processor["single"].as_array()?;
        let special =
            |piece: Option<&Value>| Some(piece?.get("SpecialToken")?["id"].as_str().unwrap_or_default().into());
        let pair = processor["pair"].as_array().into_iter().flatten().map(|piece| {
            let piece = piece.get("SpecialToken").unwrap_or(&piece["Sequence"]);
            let name = piece["id"].as_str().unwrap_or_default();
            piece["type_id"].as_u64().filter(|&kind| kind > 0).map_or(name.into(), |kind| format!("{name}:{kind}"))
        });
        Some(Self {
            opening: special(single.first()),
            closing: special(single.last()),
            pair: Vec::from_iter(pair).join(" "),
        })
    }

    pub fn berts_pair(cls: &str, sep: &str) -> String {
        format!("{cls} A {sep} B:1 {sep}:1")
    }

    pub fn robertas_pair(cls: &str, sep: &str) -> String {
        format!("{cls} A {sep} {sep} B {sep}")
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
