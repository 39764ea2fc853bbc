//! WordPiece vocabularies, from `tokenizer.json`.

use anyhow::{Context, Result};
use onecopy_loader::gguf::Metadata;
use serde_json::{Value, json};

use super::family::refuse_unusual;
use super::files::unsupported;
use super::tokenizer_json::{TokenizerJson, Vocab};
use super::vocabulary::{Kind, Token, Vocabulary};

/// `settings` is `tokenizer_config.json`, with which `transformers` overrides the normalizer.
pub fn describe(
    json: &TokenizerJson,
    settings: &Value,
    vocabulary: &mut Vocabulary,
    metadata: &mut Metadata,
) -> Result<()> {
    let model = &json.model;
    let (None | Some("WordPiece"), Vocab::Ids(ids), []) = (model.r#type.as_deref(), &model.vocab, &model.merges[..])
    else {
        return Err(unsupported(format_args!(
            "an encoder with a {} tokenizer",
            model.r#type.as_deref().unwrap_or("BPE")
        )));
    };
    let ([normalizer], [splitter]) = (json.normalizers(), json.pre_tokenizers()) else {
        return Err(unsupported("a WordPiece tokenizer with other steps than BertNormalizer and BertPreTokenizer"));
    };
    let found = json!({
        "normalizer": normalizer, "pre_tokenizer": splitter,
        "tokenize_chinese_chars": settings["tokenize_chinese_chars"],
        "continuing_subword_prefix": model.continuing_subword_prefix,
        "max_input_chars_per_word": model.max_input_chars_per_word,
    });
    let usual = json!({
        "normalizer/type": "BertNormalizer", "normalizer/clean_text": true, "normalizer/handle_chinese_chars": true,
        "pre_tokenizer/type": "BertPreTokenizer", "tokenize_chinese_chars": true, "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    });
    refuse_unusual(&found, &usual, "a WordPiece tokenizer")?;

    for (piece, &id) in ids {
        // GGUF marks a word's first piece, where BERT marks the others.
        let text = piece.strip_prefix("##").map_or_else(|| format!("▁{piece}"), str::to_owned);
        vocabulary.insert(id, Token { text, kind: Kind::Normal, score: 0.0 })?;
    }
    let unknown = model.unk_token.as_ref().and_then(|token| ids.get(token));
    let lowercases = settings["do_lower_case"].as_bool().or(normalizer["lowercase"].as_bool()).unwrap_or(true);
    metadata
        .set("tokenizer.ggml.model", "bert")
        .set("tokenizer.ggml.pre", "default")
        .set("tokenizer.ggml.unknown_token_id", *unknown.context("tokenizer.json is damaged: it has no unk_token")?)
        .set("tokenizer.ggml.normalizer.lowercase", lowercases);
    if let Some(strips) = settings["strip_accents"].as_bool().or(normalizer["strip_accents"].as_bool()) {
        metadata.set("tokenizer.ggml.normalizer.strip_accents", strips);
    }
    Ok(())
}
