//! Reads the requests of `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use onecopy::frontend::Form;
use onecopy::{ChatOptions, Thinking};
use onecopy_loader::overrides::{Overrides, Unusable};
use serde_json::{Map, Value, json};

use super::chunks::{Chunks, Route};
use super::target;
use crate::conversation::{Answer, Conversation, Prompt, schema};
use crate::failure::{Failure, Outcome};
use crate::http::body::Posted;
use crate::http::fields::Fields;
use crate::protocols::messages;
use crate::protocols::nulls::without_nulls;
use crate::protocols::translation::respond;
use crate::service::Service;

/// These fields are spelt as Ollama's options are. The last four are not OpenAI's, but other local servers take them.
const SAMPLING_FIELDS: [&str; 10] = [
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

pub async fn chat(State(service): State<Arc<Service>>, mut posted: Posted) -> Outcome<Response> {
    let fields = &mut posted.fields;
    let route = if rename_functions(fields)? { Route::Functions } else { Route::Chat };
    fields.refuse("audio", "only text can be written")?;
    let messages = messages::messages(fields)?;
    if messages.is_empty() {
        return Err(Failure::bad_request("messages is required, with at least one message"));
    }
    let mut options = ChatOptions::default();
    let nested = messages::thinking(&mut fields.or_default("reasoning")?, "effort")?;
    options.thinking = messages::thinking(fields, "reasoning_effort")?.or(nested);
    options.tools = messages::tools(fields)?;
    add_variables(fields.or_default("chat_template_kwargs")?, &mut options);
    let form = match (tool_choice(fields.or_default("tool_choice")?, &mut options.tools)?, form(fields)?) {
        (Some(_), Answer::Text(Form::Grammar(_))) => {
            return Err(Failure::bad_request(
                "an answer cannot both follow a grammar and be the call that tool_choice requires",
            ));
        }
        (call, form) => call.unwrap_or(form),
    };
    answer(&service, posted, route, Prompt::Chat(messages, options), form).await
}

/// Puts the older `functions` and `function_call` in the place of `tools` and `tool_choice`, if there are any.
fn rename_functions(fields: &mut Fields) -> Outcome<bool> {
    let functions: Vec<Value> = fields.or_default("functions")?;
    if functions.is_empty() {
        return Ok(false);
    }
    fields.refuse("tools", "send either tools or functions")?;
    let wrap = |function| json!({ "type": "function", "function": function });
    let choice: Value = fields.or_default("function_call")?;
    fields.0.insert("tools".into(), functions.into_iter().map(wrap).collect());
    fields.0.insert("tool_choice".into(), if choice.is_object() { wrap(choice) } else { choice });
    Ok(true)
}

/// `enable_thinking` also sets the option, which is where Go's templates find it.
fn add_variables(mut variables: Map<String, Value>, options: &mut ChatOptions) {
    variables.retain(|_, value| !value.is_null());
    options.thinking = match variables.get("enable_thinking").and_then(Value::as_bool) {
        Some(true) => options.thinking.filter(|&level| level != Thinking::Off).or(Some(Thinking::On)),
        Some(false) => Some(Thinking::Off),
        None => options.thinking,
    };
    options.variables = variables;
}

pub async fn complete(State(service): State<Arc<Service>>, mut posted: Posted) -> Outcome<Response> {
    let fields = &mut posted.fields;
    fields.refuse("echo", "the prompt is not sent back")?;
    let prompt = match fields.or_default("prompt")? {
        Value::Array(mut one) if one.len() == 1 && !one[0].is_number() => one.remove(0),
        prompt => prompt,
    };
    let wrong = |_| Failure::bad_request("one prompt is required, as text or token ids; send each in its own request");
    let prompt = match (prompt, fields.text("suffix")?) {
        (Value::String(prefix), Some(suffix)) => Prompt::Infill([prefix, suffix]),
        (_, Some(_)) => return Err(Failure::bad_request("a suffix needs one prompt, as text")),
        (Value::String(text), None) => Prompt::Raw(text),
        (tokens, None) => Prompt::Tokens(serde_json::from_value(tokens).map_err(wrong)?),
    };
    let form = form(fields)?;
    answer(&service, posted, Route::Text, prompt, form).await
}

async fn answer(service: &Service, posted: Posted, route: Route, prompt: Prompt, form: Answer) -> Outcome<Response> {
    let Posted { mut fields, arrival } = posted;
    fields.refuse("logprobs", "probabilities are not reported")?;
    fields.refuse("logit_bias", "use response_format to constrain an answer")?;
    for name in ["n", "best_of"] {
        if fields.take::<u64>(name)?.is_some_and(|count| count != 1) {
            return Err(Failure::bad_request(format!("{name} must be 1; send several requests, which run together")));
        }
    }
    let (target, overrides) = (target(service, &mut fields).await?, overrides(&mut fields, route)?);
    let reports_usage = fields.or_default::<Fields>("stream_options")?.or_default("include_usage")?;
    let chunks = Chunks::new(route, target.name.clone(), reports_usage);
    let (cache_salt, streams) = (fields.text("cache_salt")?, fields.or_default("stream")?);
    let truncates = fields.or_default("truncate")?;
    let (template, thinks_by_default) = (None, false);
    let conversation =
        Conversation { target, prompt, overrides, form, cache_salt, truncates, template, thinks_by_default };
    let events = conversation.start(service, arrival).await?;
    respond(events, chunks, streams).await
}

fn overrides(fields: &mut Fields, route: Route) -> Outcome<Overrides> {
    let mut overrides = Overrides::default();
    for name in SAMPLING_FIELDS {
        if let Some(value) = fields.take(name)?
            && let Err(Unusable::ShouldBe(kind)) = overrides.set(name, &value)
        {
            return Err(Failure::bad_request(format!("{name} should be {kind}")));
        }
    }
    // As in llama-server, its own name has the last word.
    for name in ["max_tokens", "max_completion_tokens", "n_predict"] {
        // A completion may have no tokens. In a chat, 0 is how OpenAI's clients leave the limit out.
        let limit =
            fields.take::<i64>(name)?.filter(|&limit| limit != 0 || route == Route::Text || name == "n_predict");
        let limit = limit.map(|limit| limit.try_into().ok());
        overrides.limit = limit.or(overrides.limit);
    }
    Ok(overrides)
}

/// Reads OpenAI's `response_format`, and llama-server's `json_schema` and `grammar`.
fn form(fields: &mut Fields) -> Outcome<Answer> {
    let schema = fields.take::<Map<_, _>>("json_schema")?.map(|schema| Form::Json(without_nulls(schema.into())));
    let forms =
        [response_format(fields.or_default("response_format")?)?, schema, fields.text("grammar")?.map(Form::Grammar)];
    let mut given = forms.into_iter().flatten();
    match (given.next(), given.next()) {
        (only, None) => Ok(only.map_or(Answer::Anything, Answer::Text)),
        _ => Err(Failure::bad_request("send only one of response_format, json_schema and grammar")),
    }
}

fn response_format(mut format: Fields) -> Outcome<Option<Form>> {
    match format.text("type")?.as_deref() {
        None | Some("text") => Ok(None),
        Some("json_object") => {
            let schema = format.take::<Map<_, _>>("schema")?.filter(|schema| !schema.is_empty());
            Ok(Some(schema.map_or_else(Form::any_object, |schema| Form::Json(without_nulls(schema.into())))))
        }
        Some("json_schema") => match format.or_default::<Fields>("json_schema")?.take::<Map<_, _>>("schema")? {
            Some(schema) => Ok(Some(Form::Json(without_nulls(schema.into())))),
            None => Err(Failure::bad_request("response_format.json_schema.schema is required")),
        },
        Some(_) => Err(Failure::bad_request("response_format.type should be text, json_object or json_schema")),
    }
}

/// Leaves the tools that may be called, and gives the form of the call if there must be one.
fn tool_choice(choice: Value, tools: &mut Vec<Value>) -> Outcome<Option<Answer>> {
    match (choice.as_str(), &choice["function"]["name"]) {
        _ if choice.is_null() => return Ok(None),
        (Some("auto"), _) => return Ok(None),
        (Some("none"), _) => {
            tools.clear();
            return Ok(None);
        }
        (Some("required"), _) => {}
        (_, name @ Value::String(_)) => tools.retain(|tool| tool["function"]["name"] == *name),
        _ if let Some(allowed) = choice["allowed_tools"]["tools"].as_array() => {
            tools.retain(|tool| allowed.iter().any(|own| own["function"]["name"] == tool["function"]["name"]));
            if choice["allowed_tools"]["mode"] != "required" {
                return Ok(None);
            }
        }
        _ => {
            return Err(Failure::bad_request(
                "tool_choice should be auto, none, required, a function or allowed_tools",
            ));
        }
    }
    if tools.is_empty() {
        return Err(Failure::bad_request("tool_choice asks for a tool that is not in tools"));
    }
    Ok(Some(Answer::Call(schema::of_call(tools))))
}
