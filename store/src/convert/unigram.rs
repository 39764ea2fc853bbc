//! Unigram vocabularies, from `tokenizer.json`.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use onecopy_loader::gguf::Metadata;
use serde_json::{Number, Value};

use super::files::unsupported;
use super::tokenizer_json::TokenizerJson;
use super::vocabulary::{Kind, Token, Vocabulary};

pub fn describe(
    json: &TokenizerJson,
    pieces: &[(String, Number)],
    vocabulary: &mut Vocabulary,
    metadata: &mut Metadata,
) -> Result<()> {
    if json.model.byte_fallback {
        return Err(unsupported("a Unigram tokenizer with byte fallback"));
    }
    let (charsmap, others) = match json.normalizers() {
        [first, others @ ..] if first["type"] == "Precompiled" => (first["precompiled_charsmap"].as_str(), others),
        others => (None, others),
    };
    // Each version of `transformers` has spelt SentencePiece's removal of extra spaces in its own way.
    let collapses =
        |step: &Value| step["pattern"]["Regex"] == " {2,}" && matches!(step["content"].as_str(), Some(" " | "▁"));
    let removes_spaces = match others {
        [] => false,
        [step] if collapses(step) => true,
        [strip, step] if strip["type"] == "Strip" && collapses(step) => true,
        _ => return Err(unsupported(format_args!("a Unigram tokenizer with the normalizers {}", Value::from(others)))),
    };
    let marks = |step: &Value| step["type"] == "Metaspace" && step["replacement"] == "▁" && step["split"] != false;
    let adds_space = |step: &Value| step["add_prefix_space"] != false && step["prepend_scheme"] != "never";
    let (adds_space, removes_spaces) = match json.pre_tokenizers() {
        [step] if marks(step) => (adds_space(step), removes_spaces),
        [split, step] if split["type"] == "WhitespaceSplit" && marks(step) && adds_space(step) => (true, true),
        _ => return Err(unsupported(format_args!("a tokenizer with the pre_tokenizer {}", json.pre_tokenizer))),
    };

    let unknown = json.model.unk_id.filter(|&id| (id as usize) < pieces.len());
    let unknown = unknown.context("tokenizer.json is damaged: it has no unk_id")?;
    for (id, (text, score)) in (0..).zip(pieces) {
        let score = score.as_f64().with_context(|| format!("tokenizer.json is damaged at the score of token {id}"))?;
        let kind = if id == unknown { Kind::Unknown } else { Kind::Normal };
        vocabulary.insert(id, Token { text: text.clone(), kind, score: score as f32 })?;
    }
    if let Some(charsmap) = charsmap.filter(|digits| !digits.is_empty()) {
        let bytes = BASE64_STANDARD.decode(charsmap).ok().context("tokenizer.json is damaged at its charsmap")?;
        metadata.set("tokenizer.ggml.precompiled_charsmap", bytes);
    }
    metadata
        .set("tokenizer.ggml.model", "t5")
        .set("tokenizer.ggml.pre", "default")
        .set("tokenizer.ggml.unknown_token_id", unknown)
        .set("tokenizer.ggml.scores", vocabulary.scores())
        .set("tokenizer.ggml.add_space_prefix", adds_space)
        .set("tokenizer.ggml.remove_extra_whitespaces", removes_spaces);
    Ok(())
}
