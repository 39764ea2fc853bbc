//! `/infill`, which llama.vim and llama.vscode call.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use onecopy_loader::infill::Gap;
use serde_json::{Value, json};

use super::error_body;
use crate::conversation::{Answer, Delta, End, Event, Prompt, Scored};
use crate::failure::{Failure, Outcome};
use crate::http::body::Posted;
use crate::http::fields::Fields;
use crate::http::response::joined;
use crate::protocols::translation::{Encoder, Whole, data_event, respond};
use crate::protocols::{logprobs, sampling};
use crate::service::Service;

/// An answer has fewer fields than this.
const MAX_PATHS: usize = 64;

pub async fn infill(State(service): State<Arc<Service>>, mut posted: Posted) -> Outcome<Response> {
    let fields = &mut posted.fields;
    let prompts = vec![Prompt::Infill(gap(fields)?)];
    let mut conversation = sampling::conversation(&service, fields, prompts).await?;
    let limit = sampling::limit(fields, &["max_tokens"], true)?;
    // Editors ask for no tokens to have their other files cached, and only a prompt that is answered gets prefilled.
    let only_prefills = limit == Some(Some(0));
    conversation.overrides.limit = if only_prefills { Some(Some(1)) } else { limit };
    conversation.choices = fields.take("n_cmpl")?.or(fields.take("n")?).unwrap_or(1);
    conversation.logprobs = logprobs::asked(fields, false)?.filter(|_| !only_prefills);
    conversation.form = sampling::form(fields, None)?.map_or(Answer::Anything, Answer::Text);
    let completions = Completions {
        model: conversation.target.name.clone(),
        only_prefills,
        returns_tokens: fields.or_default("return_tokens")?,
        paths: fields.or_default("response_fields")?,
    };
    if completions.paths.len() > MAX_PATHS {
        return Err(Failure::bad_request(format!("response_fields may have {MAX_PATHS} paths")));
    }
    let streams = fields.or_default("stream")?;
    respond(service, posted, conversation, completions, streams).await
}

fn gap(fields: &mut Fields) -> Outcome<Gap> {
    let required = |fields: &mut Fields, name| {
        fields.take::<String>(name)?.ok_or_else(|| Failure::bad_request(format!("{name} is required")))
    };
    let file =
        |mut file: Fields| Ok((file.text("filename")?.unwrap_or("untitled".into()), required(&mut file, "text")?));
    let files = fields.or_default::<Vec<Fields>>("input_extra")?.into_iter().map(file).enumerate();
    Ok(Gap {
        files: files
            .map(|(index, file): (_, Outcome<_>)| file.map_err(|failure| failure.within("input_extra", index)))
            .collect::<Outcome<_>>()?,
        // The prompt is the start of the line with the gap.
        prefix: required(fields, "input_prefix")? + &fields.or_default::<String>("prompt")?,
        suffix: required(fields, "input_suffix")?,
    })
}

struct Completions {
    model: String,
    only_prefills: bool,
    returns_tokens: bool,
    /// The only fields that are wanted, if there are any. Each is a path such as `timings/prompt_n`, and gets that name.
    paths: Vec<String>,
}

impl Completions {
    fn object(&self, index: usize, content: &str, tokens: &[Scored], stop: bool) -> Value {
        let mut object =
            json!({ "index": index, "content": if self.only_prefills { "" } else { content }, "stop": stop });
        if !tokens.is_empty() {
            object["completion_probabilities"] = logprobs::entries(tokens, |token| json!({ "id": token.id })).into();
        }
        object
    }

    fn last(&self, index: usize, content: &str, tokens: &[Scored], End { summary, tokenizer, .. }: &End) -> Value {
        let written = if self.only_prefills { &[] } else { &summary.written[..] };
        let stop = summary.stop.as_deref().filter(|_| !self.only_prefills);
        let has_ended = written.last().is_some_and(|&last| tokenizer.is_end(last));
        let timing = |name: &str, count: usize, time: Duration| {
            let milliseconds = time.as_secs_f64() * 1000.0;
            json!({
                format!("{name}_n"): count,
                format!("{name}_ms"): milliseconds,
                format!("{name}_per_token_ms"): milliseconds / count.max(1) as f64,
                format!("{name}_per_second"): if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() },
            })
        };
        let prefill = timing("prompt", summary.prompt_tokens.saturating_sub(summary.reused_tokens), summary.prefill);
        let timings = [prefill, timing("predicted", written.len(), summary.decode)];
        let figures = json!({
            "model": self.model,
            "tokens": if self.returns_tokens { written } else { &[] },
            "tokens_predicted": written.len(),
            "tokens_evaluated": summary.prompt_tokens,
            "tokens_cached": summary.prompt_tokens + written.len().saturating_sub(1),
            "truncated": false,
            "stop_type": if stop.is_some() { "word" } else if has_ended { "eos" } else { "limit" },
            "stopping_word": stop.unwrap_or_default(),
            "timings": timings.into_iter().fold(json!({ "cache_n": summary.reused_tokens }), joined),
        });
        let all = joined(self.object(index, content, tokens, true), figures);
        let wanted = |path: &String| Some((path.clone(), all.pointer(&format!("/{path}"))?.clone()));
        if self.paths.is_empty() { all } else { self.paths.iter().filter_map(wanted).collect() }
    }
}

impl Encoder for Completions {
    fn whole(self, choices: Vec<Whole>) -> Value {
        let last = |(index, whole): (_, &Whole)| self.last(index, &whole.reply.answer, &whole.tokens, &whole.end);
        let mut all = Vec::from_iter(choices.iter().enumerate().map(last));
        if all.len() == 1 { all.remove(0) } else { all.into() }
    }

    fn part(&mut self, Event { choice, tokens, delta, .. }: Event) -> String {
        match delta {
            Delta::Answer(text) => data_event(&self.object(choice, &text, &tokens, false)),
            Delta::End(end) => data_event(&self.last(choice, "", &tokens, &end)),
            _ => String::new(),
        }
    }

    fn failed_part(&mut self, failure: &Failure) -> String {
        data_event(&error_body(failure))
    }
}
