//! What every tokenizer has: added tokens, the special tokens' roles and the chat template.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use onecopy_loader::Tokenizer;
use onecopy_loader::gguf::Metadata;
use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use super::files::{read_json, read_optional_json, unsupported};
use super::head::Head;
use super::tokenizer_json::{Frame, TokenizerJson, Vocab};
use super::vocabulary::{Added, Kind, Vocabulary};
use super::{bpe, sentencepiece, unigram, wordpiece};
use crate::hub::Repo;
use crate::text::decode_text;

pub const TOKEN_TYPES_KEY: &str = "tokenizer.ggml.token_type_count";

/// Each chat template's key, its name in `tokenizer_config.json`, and the file that takes its place there.
const TEMPLATES: [(&str, &str, &str); 2] = [
    ("tokenizer.chat_template", "default", "chat_template.jinja"),
    ("tokenizer.chat_template.tool_use", "tool_use", "additional_chat_templates/tool_use.jinja"),
];

/// Sets the `tokenizer.*` keys.
pub fn describe(repo: &Repo, config: &Config, head: &Head, metadata: &mut Metadata) -> Result<Vocabulary> {
    let mut settings: Value = read_json(repo, "tokenizer_config.json")?;
    // A model that sees is prompted through its processor, whose template may differ from its tokenizer's.
    if config.tower.is_some()
        && let Some(Value::Object(mut processor)) = read_optional_json(repo, "chat_template.json")?
        && let (Some(template), Some(settings)) = (processor.remove("chat_template"), settings.as_object_mut())
    {
        settings.insert("chat_template".into(), template);
    }
    let mut json: Option<TokenizerJson> = read_optional_json(repo, "tokenizer.json")?;
    let added = added_tokens(repo, &settings, json.as_mut())?;
    let frame = json.as_ref().map(TokenizerJson::frame);
    let add =
        |vocabulary: &mut Vocabulary| added.into_values().try_for_each(|token| vocabulary.add(token, &repo.observer));

    let mut vocabulary = Vocabulary::unused(config.vocab_size);
    match json {
        Some(json) if config.model_type.is_bert() => {
            match &json.model.vocab {
                Vocab::Scored(pieces) => unigram::describe(&json, pieces, &mut vocabulary, metadata)?,
                Vocab::Ids(_) => wordpiece::describe(&json, &settings, &mut vocabulary, metadata)?,
            }
            add(&mut vocabulary)?;
            describe_encoder(config, head, &json, &vocabulary, metadata)?;
        }
        None if config.model_type.is_bert() => return Err(unsupported("an encoder with no tokenizer.json")),
        Some(json) if json.is_byte_level() => {
            bpe::describe(json, &mut vocabulary, metadata)?;
            add(&mut vocabulary)?;
        }
        _ if repo.has("tokenizer.model") => {
            sentencepiece::describe(&repo.read("tokenizer.model")?, &mut vocabulary, metadata)?;
            add(&mut vocabulary)?;
            // These are matched against the text as it was typed.
            for token in vocabulary.0.iter_mut().filter(|token| token.kind == Kind::UserDefined) {
                token.text = token.text.replace('▁', " ");
            }
            metadata.set("tokenizer.ggml.scores", vocabulary.scores());
            if let Some(adds_space) = settings["add_prefix_space"].as_bool() {
                metadata.set("tokenizer.ggml.add_space_prefix", adds_space);
            }
        }
        _ => return Err(unsupported("a model with neither a byte-level tokenizer.json nor a tokenizer.model")),
    }

    describe_roles(repo, config, &settings, &vocabulary, metadata)?;
    let usual = frame.as_ref().map_or([true, false], |frame| [frame.opening.is_some(), frame.closing.is_some()]);
    metadata
        .set("tokenizer.ggml.tokens", Vec::from_iter(vocabulary.0.iter().map(|token| token.text.as_str())))
        .set("tokenizer.ggml.token_type", Vec::from_iter(vocabulary.0.iter().map(|token| token.kind as i32)))
        .set("tokenizer.ggml.add_bos_token", settings["add_bos_token"].as_bool().unwrap_or(usual[0]))
        .set("tokenizer.ggml.add_eos_token", settings["add_eos_token"].as_bool().unwrap_or(usual[1]));
    if let Head::Embedding { .. } | Head::Classifier { .. } = head {
        refuse_lowercasing(repo, metadata)?;
        frame.into_iter().try_for_each(|frame| describe_frame(frame, &vocabulary, metadata))?;
    }
    if config.model_type.is_bert() {
        // Only the loader knows the limits on pieces, and what a sound charsmap is.
        Tokenizer::new(metadata).context("its tokenizer cannot be used")?;
    }
    for (key, name, file) in TEMPLATES {
        if let Some(template) = chat_template(repo, &settings, name, file)? {
            metadata.set(key, template);
        }
    }
    Ok(vocabulary)
}

/// What BERT's family has besides: a separator and token types.
fn describe_encoder(
    config: &Config,
    head: &Head,
    json: &TokenizerJson,
    vocabulary: &Vocabulary,
    metadata: &mut Metadata,
) -> Result<()> {
    let Frame { opening: Some(cls), closing: Some(sep), pair } = json.frame() else {
        return Err(unsupported("an encoder that does not put a token before and after each text"));
    };
    let is_unigram = matches!(json.model.vocab, Vocab::Scored(_));
    if let Some(token) = vocabulary.0.iter().find(|token| token.kind == Kind::UserDefined && !is_unigram) {
        return Err(unsupported(format_args!("a WordPiece tokenizer with the added word {:?}", token.text)));
    }
    let mut types = config.token_types();
    if let Head::Classifier { .. } = head {
        match is_unigram {
            // A file with a second type gives it to the document, which RoBERTa's tokenizer does not.
            true if pair == Frame::robertas_pair(&cls, &sep) => types = 1,
            false if pair == Frame::berts_pair(&cls, &sep) => {}
            _ => return Err(unsupported(format_args!("a reranker that reads a pair as {pair:?}"))),
        }
    }
    if let Some(id) = vocabulary.id_of(&sep.into()) {
        metadata.set("tokenizer.ggml.seperator_token_id", id);
    }
    metadata.set("tokenizer.ggml.add_sep_token", is_unigram).set(TOKEN_TYPES_KEY, types);
    Ok(())
}

/// An encoder's BOS and EOS are the tokens around its text, whatever other tokens have those names.
fn describe_frame(frame: Frame, vocabulary: &Vocabulary, metadata: &mut Metadata) -> Result<()> {
    for (role, token) in [("bos", frame.opening), ("eos", frame.closing)] {
        metadata.set(format!("tokenizer.ggml.add_{role}_token"), token.is_some());
        if let Some(token) = token {
            let id = vocabulary.id_of(&token.as_str().into());
            let id =
                id.with_context(|| format!("tokenizer.json is damaged: {token:?} is not among its added tokens"))?;
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    Ok(())
}

/// sentence-transformers can lowercase a text itself, before the tokenizer sees it.
fn refuse_lowercasing(repo: &Repo, metadata: &Metadata) -> Result<()> {
    let settings: Value = read_optional_json(repo, "sentence_bert_config.json")?.unwrap_or_default();
    if settings["do_lower_case"] == true && metadata.get("tokenizer.ggml.normalizer.lowercase")? != Some(true) {
        return Err(unsupported("a cased tokenizer with do_lower_case in sentence_bert_config.json"));
    }
    Ok(())
}

/// From the three places that list them, the newest convention last so that it wins.
fn added_tokens(repo: &Repo, settings: &Value, json: Option<&mut TokenizerJson>) -> Result<BTreeMap<u32, Added>> {
    let oldest: BTreeMap<String, u32> = read_optional_json(repo, "added_tokens.json")?.unwrap_or_default();
    let mut added: Vec<_> = oldest.into_iter().map(|(content, id)| Added { id, content, special: false }).collect();
    added.extend(json.into_iter().flat_map(|json| json.added_tokens.drain(..)));
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let parsed = || Some(Added { id: id.parse().ok()?, ..Added::deserialize(token).ok()? });
        added.push(parsed().with_context(|| format!("tokenizer_config.json is damaged at added token {id:?}"))?);
    }
    Ok(added.into_iter().map(|token| (token.id, token)).collect())
}

fn describe_roles(
    repo: &Repo,
    config: &Config,
    settings: &Value,
    vocabulary: &Vocabulary,
    metadata: &mut Metadata,
) -> Result<()> {
    let older: Value = read_optional_json(repo, "special_tokens_map.json")?.unwrap_or_default();
    let generation: Value = read_optional_json(repo, "generation_config.json")?.unwrap_or_default();
    let named = |role: &str| vocabulary.id_of(&settings[role]).or_else(|| vocabulary.id_of(&older[role]));

    let mut ends = Vec::from_iter(named("eos_token"));
    let mut others = [&generation["eos_token_id"], &config.eos_token_id].map(|ids| vocabulary.ids(ids)).concat();
    others.sort_unstable();
    others.dedup();
    others.retain(|id| !ends.contains(id));
    ends.append(&mut others);

    for (role, id) in [
        ("bos", named("bos_token").or(vocabulary.ids(&config.bos_token_id).first().copied())),
        ("unknown", named("unk_token")),
        ("padding", named("pad_token")),
        ("mask", named("mask_token")),
        // llama.cpp stops at these three, and has no key for a longer list.
        ("eos", ends.first().copied()),
        ("eot", ends.get(1).copied()),
        ("eom", ends.get(2).copied()),
    ] {
        if let Some(id) = id {
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    let suppressed = vocabulary.ids(&generation["suppress_tokens"]);
    if !suppressed.is_empty() {
        metadata.set("tokenizer.ggml.suppress_tokens", Vec::from_iter(suppressed.into_iter().map(u32::cast_signed)));
    }
    if !config.model_type.is_bert() {
        // The whole set, under the key and with the type that Ollama uses.
        metadata.set("tokenizer.ggml.eos_token_ids", ends.into_iter().map(u32::cast_signed).collect::<Vec<_>>());
    }
    Ok(())
}

fn chat_template(repo: &Repo, settings: &Value, name: &str, file: &str) -> Result<Option<String>> {
    if repo.has(file) {
        let template = decode_text(&repo.read(file)?).map(String::from);
        return template.map(Some).map_err(|why| anyhow!("{file} is damaged: {why}"));
    }
    let template = match &settings["chat_template"] {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == name).map(|entry| &entry["template"]),
        only => Some(only).filter(|_| name == "default"),
    };
    Ok(template.and_then(Value::as_str).map(str::to_owned))
}
