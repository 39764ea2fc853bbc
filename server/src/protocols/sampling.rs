//! The fields that say how to sample, which every protocol but Ollama's has at the top of a request. Most are OpenAI's or
//! llama-server's. One that would change the answer is obeyed or refused.

use std::time::Duration;

use onecopy::frontend::Form;
use onecopy_loader::LineLimits;
use onecopy_loader::overrides::{Overrides, Unusable};
use serde_json::{Map, Value};

use super::nulls::without_nulls;
use crate::admission::Target;
use crate::conversation::{Bias, Biased, Conversation, Prompt};
use crate::failure::{Failure, Outcome};
use crate::http::fields::Fields;
use crate::protocols::images;
use crate::service::Service;

/// These fields are spelt as Ollama's options are.
const OPTIONS: [&str; 10] = [
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    "top_k",
    "min_p",
    "repeat_penalty",
    "repeat_last_n",
];
/// Anthropic's and vLLM's names for two of them.
const ALIASES: [(&str, &str); 2] = [("stop_sequences", "stop"), ("repetition_penalty", "repeat_penalty")];

/// What llama-server, Ollama and vLLM can sample with and onecopy cannot. Each is off if it is empty or 0, or has the value
/// here, or is negative where that is.
const OTHER_SAMPLERS: &[(&str, f64)] = &[
    ("mirostat", 0.0),
    ("mirostat_mode", 0.0),
    ("typical_p", 1.0),
    ("tfs_z", 1.0),
    ("top_a", 0.0),
    ("top_n_sigma", -1.0),
    ("xtc_probability", 0.0),
    ("dynatemp_range", 0.0),
    ("dry_multiplier", 0.0),
    ("adaptive_target", -1.0),
    ("min_keep", 1.0),
    ("post_sampling_probs", 0.0),
    ("grammar_lazy", 0.0),
    ("lora", 0.0),
    ("reasoning_budget_tokens", -1.0),
    ("thinking_budget_tokens", -1.0),
    ("min_tokens", 0.0),
    ("include_stop_str_in_output", 0.0),
    ("use_beam_search", 0.0),
    ("stop_token_ids", 0.0),
    ("allowed_token_ids", 0.0),
    ("bad_words", 0.0),
    ("structured_outputs", 0.0),
    ("guided_json", 0.0),
    ("guided_choice", 0.0),
    ("guided_regex", 0.0),
    ("guided_grammar", 0.0),
];

/// The samplers that onecopy has, in the order in which it applies them, by llama-server's names.
const ORDER: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];
/// Of two tokens, llama.cpp's `infill` sampler keeps the second if it is at least half as likely.
const INFILL_MIN_P: f32 = 0.5;

pub async fn target(service: &Service, fields: &mut Fields) -> Outcome<Target> {
    images::refuse_unread(fields)?;
    let name = service.catalog.name_or_only(fields.text("model")?).await?;
    Ok(Target { name, keep_alive: fields.take("keep_alive")?, ..Target::default() })
}

/// The conversation with `prompts`, as far as these fields describe it.
pub async fn conversation(service: &Service, fields: &mut Fields, prompts: Vec<Prompt>) -> Outcome<Conversation> {
    refuse_other_samplers(fields)?;
    let mut overrides = Overrides::default();
    for (name, option) in ALIASES.into_iter().chain(OPTIONS.map(|name| (name, name))) {
        if let Some(value) = fields.take(name)?
            && let Err(Unusable::ShouldBe(kind)) = overrides.set(option, &value)
        {
            return Err(Failure::bad_request(format!("{name} should be {kind}")));
        }
    }
    if let Some(samplers) = fields.take::<Vec<String>>("samplers")? {
        keep_samplers(&samplers, &mut overrides)?;
    }
    let milliseconds = fields.take::<f64>("t_max_predict_ms")?.filter(|&limit| limit > 0.0);
    let time = milliseconds.and_then(|limit| Duration::try_from_secs_f64(limit / 1000.0).ok());
    Ok(Conversation {
        overrides,
        bias: Bias { entries: biases(fields.or_default("logit_bias")?)?, never_ends: fields.or_default("ignore_eos")? },
        lines: LineLimits { indent: fields.or_default("n_indent")?, time },
        cache_salt: fields.text("cache_salt")?,
        truncates: fields.or_default("truncate")?,
        ..Conversation::new(target(service, fields).await?, prompts)
    })
}

pub fn refuse_other_samplers(fields: &mut Fields) -> Outcome<()> {
    for &(name, off) in OTHER_SAMPLERS {
        let value: Value = fields.or_default(name)?;
        if !value.as_f64().is_some_and(|number| number == off || number < 0.0 && off < 0.0) {
            Fields(Map::from_iter([(name.into(), value)])).refuse(name, "leave it out, or turn it off")?;
        }
    }
    Ok(())
}

/// Turns off what llama-server's `samplers` leaves out. Its other samplers are off, or have been refused.
fn keep_samplers(samplers: &[String], overrides: &mut Overrides) -> Outcome<()> {
    let place = |name: &String| ORDER.iter().position(|own| own == name);
    if !samplers.iter().filter_map(place).is_sorted() {
        return Err(Failure::bad_request(format!("samplers must keep the order {}", ORDER.join(", "))));
    }
    let lacks = |name: &str| !samplers.iter().any(|own| own == name);
    overrides.repeat_last_n = if lacks("penalties") { Some(0) } else { overrides.repeat_last_n };
    overrides.top_k = if lacks("top_k") { Some(0) } else { overrides.top_k };
    overrides.top_p = if lacks("top_p") { Some(1.0) } else { overrides.top_p };
    overrides.min_p = if lacks("min_p") { Some(0.0) } else { overrides.min_p };
    if lacks("temperature") && overrides.temperature != Some(0.0) {
        overrides.temperature = Some(1.0);
    }
    if !lacks("infill") {
        overrides.min_p = Some(overrides.min_p.unwrap_or(0.0).max(INFILL_MIN_P));
    }
    Ok(())
}

/// Reads OpenAI's map, or llama-server's list of pairs. There a token may be a text, and a bias of `false` forbids it.
pub fn biases(given: Value) -> Outcome<Vec<(Biased, f32)>> {
    let entry = |token: &Value, bias: &Value| {
        let bias = if bias == false {
            f32::NEG_INFINITY
        } else {
            Some(bias.as_f64()? as f32).filter(|bias| bias.is_finite())?
        };
        let id = || Some(Biased::Token(token.as_u64()?.try_into().ok()?));
        Some((token.as_str().map(|text| Biased::Text(text.into())).or_else(id)?, bias))
    };
    let entries: Option<_> = match &given {
        Value::Null => Some(Vec::new()),
        Value::Object(map) => {
            let token = |key: &String| key.parse::<i64>().map_or_else(|_| key.as_str().into(), Value::from);
            map.iter().map(|(key, bias)| entry(&token(key), bias)).collect()
        }
        Value::Array(pairs) => {
            pairs.iter().map(|pair| entry(&pair[0], &pair[1]).filter(|_| pair[2].is_null())).collect()
        }
        _ => None,
    };
    entries.ok_or_else(|| {
        Failure::bad_request("logit_bias should give each token id or text a number, or false to forbid it")
    })
}

/// The limit that the last of `names` sets, where a negative one is none. As a limit, 0 counts only if `zero_counts`.
pub fn limit(fields: &mut Fields, names: &[&str], zero_counts: bool) -> Outcome<Option<Option<usize>>> {
    // As in llama-server, its own name has the last word.
    names.iter().chain(&["n_predict"]).try_fold(None, |earlier, &name| {
        let limit = fields.take::<i64>(name)?.filter(|&limit| limit != 0 || zero_counts || name == "n_predict");
        Ok(limit.map(|limit| limit.try_into().ok()).or(earlier))
    })
}

/// The protocol's `own` format, or llama-server's `json_schema` or `grammar`.
pub fn form(fields: &mut Fields, own: Option<Form>) -> Outcome<Option<Form>> {
    let forms = [own, fields.take("json_schema")?.map(json_form), fields.text("grammar")?.map(Form::Grammar)];
    let mut given = forms.into_iter().flatten();
    match (given.next(), given.next()) {
        (only, None) => Ok(only),
        _ => Err(Failure::bad_request("send only one of response_format, json_schema and grammar")),
    }
}

/// Reads a format that has a `type`, and its `schema` beside that or under `json_schema`. `name` is the field that it was in.
pub fn format(mut format: Fields, name: &str) -> Outcome<Option<Form>> {
    let schema = format.or_default::<Fields>("json_schema")?.take("schema")?.or(format.take::<Map<_, _>>("schema")?);
    match format.text("type")?.as_deref() {
        None | Some("text") => Ok(None),
        Some("json_object") => {
            Ok(Some(schema.filter(|schema| !schema.is_empty()).map_or_else(Form::any_object, json_form)))
        }
        Some("json_schema") => match schema {
            Some(schema) => Ok(Some(json_form(schema))),
            None => Err(Failure::bad_request(format!("a schema is required in {name}"))),
        },
        Some(_) => Err(Failure::bad_request(format!("{name}.type should be text, json_object or json_schema"))),
    }
}

fn json_form(schema: Map<String, Value>) -> Form {
    Form::Json(without_nulls(schema.into()))
}
