//! Reads the requests of `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use onecopy::frontend::Form;
use onecopy::{ChatOptions, Thinking};
use onecopy_loader::infill::Gap;
use serde_json::{Map, Value, json};

use super::chunks::{Chunks, Route};
use crate::conversation::{Answer, Conversation, Prompt};
use crate::failure::{Failure, Outcome};
use crate::http::body::{Illustrated, Posted};
use crate::http::fields::Fields;
use crate::protocols::images::read_with;
use crate::protocols::tools::{self, ToolChoice};
use crate::protocols::translation::respond;
use crate::protocols::{logprobs, messages, sampling};
use crate::service::Service;

pub async fn chat(State(service): State<Arc<Service>>, request: Illustrated) -> Outcome<Response> {
    let (mut posted, messages) = read_with(request, messages::messages).await?;
    let fields = &mut posted.fields;
    let route = if rename_functions(fields)? { Route::Functions } else { Route::Chat };
    fields.refuse("audio", "only text can be written")?;
    fields.refuse("moderation", "there is no model to moderate with")?;
    fields.refuse("echo", "only /v1/completions sends the prompt back")?;
    if fields.or_default::<Vec<String>>("modalities")?.iter().any(|modality| modality != "text") {
        return Err(Failure::bad_request("modalities may have only text"));
    }
    if fields.take::<Value>("web_search_options")?.is_some() {
        return Err(Failure::bad_request("web_search_options is not supported: offer a search as one of the tools"));
    }
    if messages.is_empty() {
        return Err(Failure::bad_request("messages is required, with at least one message"));
    }
    let mut options = options(fields)?;
    options.tools = tools::functions(fields)?;
    let choice: Value = fields.or_default("tool_choice")?;
    let name = |tool: &Value| Some(tool["function"]["name"].as_str()?.to_owned());
    let form =
        ToolChoice::openai(&choice, &choice["allowed_tools"], name)?.answer(&mut options.tools, form(fields)?)?;
    let calls_once = fields.take("parallel_tool_calls")? == Some(false);
    let conversation = sampling::conversation(&service, fields, vec![Prompt::Chat(messages, options)]).await?;
    answer(service, posted, route, Conversation { form, calls_once, ..conversation }).await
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

/// Reads what shapes the prompt, but for its tools.
pub fn options(fields: &mut Fields) -> Outcome<ChatOptions> {
    let mut options = ChatOptions::default();
    let nested = messages::thinking(&mut fields.or_default("reasoning")?, "effort")?;
    let effort = messages::thinking(fields, "reasoning_effort")?.or(nested);
    options.generation_prompt = fields.take("add_generation_prompt")?.unwrap_or(true);
    options.variables = fields.or_default::<Map<_, _>>("chat_template_kwargs")?;
    options.variables.retain(|_, value| !value.is_null());
    // `enable_thinking` also sets the option, which is where Go's templates find it.
    options.thinking = match options.variables.get("enable_thinking").and_then(Value::as_bool) {
        Some(true) => effort.filter(|&level| level != Thinking::Off).or(Some(Thinking::On)),
        Some(false) => Some(Thinking::Off),
        None => effort,
    };
    Ok(options)
}

pub async fn complete(State(service): State<Arc<Service>>, mut posted: Posted) -> Outcome<Response> {
    let fields = &mut posted.fields;
    let prompt = |prompt| match prompt {
        Value::String(text) => Ok(Prompt::Raw(text, Vec::new())),
        tokens => serde_json::from_value(tokens)
            .map(Prompt::Tokens)
            .map_err(|_| Failure::bad_request("prompt is required, as text or token ids, or as a list of those")),
    };
    let mut prompts = match fields.or_default("prompt")? {
        Value::Array(several) if several.first().is_some_and(|first| !first.is_number()) => several,
        one => vec![one],
    }
    .into_iter()
    .map(prompt)
    .collect::<Outcome<Vec<_>>>()?;
    let echoes: bool = fields.or_default("echo")?;
    match (&mut prompts[..], fields.text("suffix")?) {
        (_, None) => {}
        ([Prompt::Raw(prefix, _)], Some(suffix)) if !echoes => {
            prompts[0] = Prompt::Infill(Gap { prefix: std::mem::take(prefix), suffix, files: Vec::new() });
        }
        _ => return Err(Failure::bad_request("a suffix needs one prompt, as text, and no echo")),
    }
    let form = form(fields)?.map_or(Answer::Anything, Answer::Text);
    let conversation = sampling::conversation(&service, fields, prompts).await?;
    answer(service, posted, Route::Text, Conversation { form, echoes, ..conversation }).await
}

fn form(fields: &mut Fields) -> Outcome<Option<Form>> {
    let own = sampling::format(fields.or_default("response_format")?, "response_format")?;
    sampling::form(fields, own)
}

async fn answer(
    service: Arc<Service>,
    mut posted: Posted,
    route: Route,
    mut conversation: Conversation,
) -> Outcome<Response> {
    let fields = &mut posted.fields;
    // A completion may have no tokens. In a chat, 0 is how OpenAI's clients leave the limit out.
    conversation.overrides.limit =
        sampling::limit(fields, &["max_tokens", "max_completion_tokens"], route == Route::Text)?;
    let (streams, logprobs) = (fields.or_default("stream")?, logprobs::asked(fields, route == Route::Text)?);
    let kept = fields.take("n")?.or(fields.take("n_cmpl")?).unwrap_or(1);
    // Clients send a `best_of` of 1 whatever `n` is.
    let sampled = fields.take("best_of")?.filter(|&count| count != 1 && kept > 0).unwrap_or(kept);
    if sampled < kept || streams && sampled > kept {
        return Err(Failure::bad_request("best_of must be at least n, and in a stream no more than n"));
    }
    (conversation.choices, conversation.streams_calls) = (sampled, streams);
    conversation.logprobs = logprobs.or((sampled > kept).then_some(0));
    let mut chunks = Chunks::new(route, &conversation, kept);
    chunks.reports_logprobs = logprobs.is_some();
    chunks.reports_usage = fields.or_default::<Fields>("stream_options")?.or_default("include_usage")?;
    respond(service, posted, conversation, chunks, streams).await
}
