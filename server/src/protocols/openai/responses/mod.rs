//! `/v1/responses`. Nothing is stored, so each request has its whole conversation.

mod input;
mod output;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use self::output::Items;
use self::tools::Toolbox;
use super::completions::options;
use crate::conversation::{Conversation, Prompt};
use crate::failure::{Failure, Outcome};
use crate::http::body::Illustrated;
use crate::http::fields::Fields;
use crate::http::response::joined;
use crate::protocols::images::read_with;
use crate::protocols::sampling;
use crate::protocols::tools::ToolChoice;
use crate::protocols::translation::respond;
use crate::service::Service;

const STATELESS: &str = "nothing is stored, so send the whole conversation in input";
/// The fields that a response repeats from its request.
const REPEATED: [&str; 12] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
];

pub async fn create(State(service): State<Arc<Service>>, mut request: Illustrated) -> Outcome<Response> {
    let fields = request.fields();
    for name in ["previous_response_id", "conversation", "prompt", "context_management"] {
        fields.refuse(name, STATELESS)?;
    }
    fields.refuse("background", "nothing is stored, so wait for the answer or stream it")?;
    fields.refuse("moderation", "there is no model to moderate with")?;
    fields.refuse("response_format", "on this route it is text.format")?;
    let given =
        REPEATED.iter().filter_map(|&name| Some((name, fields.0.get(name).filter(|own| !own.is_null())?.clone())));
    let repeated = joined(json!({ "parallel_tool_calls": true, "tool_choice": "auto", "tools": [] }), given.collect());

    let mut toolbox = Toolbox::default();
    toolbox.add(fields.or_default("tools")?)?;
    let read = |fields: &mut _, tally: &mut _| Ok((input::messages(fields, &mut toolbox, tally)?, toolbox));
    let (mut posted, (messages, mut toolbox)) = read_with(request, read).await?;
    let fields = &mut posted.fields;
    let mut options = options(fields)?;
    options.tools = std::mem::take(&mut toolbox.functions);
    let format = sampling::format(fields.or_default::<Fields>("text")?.or_default("format")?, "text.format")?;
    let format = sampling::form(fields, format)?;
    let choice: Value = fields.or_default("tool_choice")?;
    let form = ToolChoice::openai(&choice, &choice, |tool| toolbox.chosen(tool))?.answer(&mut options.tools, format)?;

    let mut conversation = sampling::conversation(&service, fields, vec![Prompt::Chat(messages, options)]).await?;
    conversation.overrides.limit = sampling::limit(fields, &["max_tokens", "max_output_tokens"], false)?;
    conversation.truncates |= match fields.text("truncation")?.as_deref() {
        None | Some("disabled") => false,
        Some("auto") => true,
        Some(_) => return Err(Failure::bad_request("truncation should be auto or disabled")),
    };
    let included: Vec<String> = fields.or_default("include")?;
    let includes = |name| included.iter().any(|own| own == name);
    let top = fields.or_default("top_logprobs")?;
    let logprobs = (top > 0 || includes("message.output_text.logprobs")).then_some(top);
    let (streams, calls_once) = (fields.or_default("stream")?, fields.take("parallel_tool_calls")? == Some(false));
    let items = Items::new(&conversation.target.name, repeated, toolbox, includes("reasoning.encrypted_content"));
    let conversation = Conversation { form, logprobs, calls_once, streams_calls: streams, ..conversation };
    respond(service, posted, conversation, items, streams).await
}
