//! What every tokenizer has: added tokens, the special tokens' roles and the chat template.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use onecopy_loader::gguf::Metadata;
use serde::Deserialize;
use serde_json::Value;

use super::bpe::TokenizerJson;
use super::config::Config;
use super::files::{read_json, read_optional_json, unsupported};
use super::sentencepiece;
use super::vocabulary::{Added, Kind, Vocabulary};
use crate::hub::Repo;
use crate::text::decode_text;

/// Each chat template's key, its name in `tokenizer_config.json`, and the file that takes its place there.
const TEMPLATES: [(&str, &str, &str); 2] = [
    ("tokenizer.chat_template", "default", "chat_template.jinja"),
    ("tokenizer.chat_template.tool_use", "tool_use", "additional_chat_templates/tool_use.jinja"),
];

/// Sets every `tokenizer.*` key.
pub fn describe(repo: &Repo, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let settings: Value = read_json(repo, "tokenizer_config.json")?;
    let mut json: Option<TokenizerJson> = read_optional_json(repo, "tokenizer.json")?;
    let added = added_tokens(repo, &settings, json.as_mut())?;
    let (adds_bos, adds_eos) = json.as_ref().map_or((true, false), TokenizerJson::adds_bos_and_eos);

    let mut vocabulary = Vocabulary::unused(config.vocab_size);
    match json {
        Some(json) if json.is_byte_level() => {
            json.describe(&mut vocabulary, metadata)?;
            added.into_values().try_for_each(|token| vocabulary.add(token, &repo.observer))?;
        }
        _ if repo.has("tokenizer.model") => {
            sentencepiece::describe(&repo.read("tokenizer.model")?, &mut vocabulary, metadata)?;
            added.into_values().try_for_each(|token| vocabulary.add(token, &repo.observer))?;
            // These are matched against the text as it was typed.
            for token in vocabulary.0.iter_mut().filter(|token| token.kind == Kind::UserDefined) {
                token.text = token.text.replace('▁', " ");
            }
            metadata.set("tokenizer.ggml.scores", vocabulary.0.iter().map(|token| token.score).collect::<Vec<_>>());
            if let Some(adds_space) = settings["add_prefix_space"].as_bool() {
                metadata.set("tokenizer.ggml.add_space_prefix", adds_space);
            }
        }
        _ => return Err(unsupported("a model with neither a byte-level tokenizer.json nor a tokenizer.model")),
    }

    describe_roles(repo, config, &settings, &vocabulary, metadata)?;
    let (texts, kinds): (Vec<_>, Vec<_>) =
        vocabulary.0.into_iter().map(|token| (token.text, token.kind as i32)).unzip();
    metadata
        .set("tokenizer.ggml.tokens", texts)
        .set("tokenizer.ggml.token_type", kinds)
        .set("tokenizer.ggml.add_bos_token", settings["add_bos_token"].as_bool().unwrap_or(adds_bos))
        .set("tokenizer.ggml.add_eos_token", settings["add_eos_token"].as_bool().unwrap_or(adds_eos));
    for (key, name, file) in TEMPLATES {
        if let Some(template) = chat_template(repo, &settings, name, file)? {
            metadata.set(key, template);
        }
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
    // The whole set, under the key and with the type that Ollama uses.
    metadata.set("tokenizer.ggml.eos_token_ids", ends.into_iter().map(u32::cast_signed).collect::<Vec<_>>());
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
