//! What `--draft` gains. That depends on the text, so the model answers two real prompts, with it and without.

use std::ffi::OsStr;

use anyhow::Result;
use onecopy::frontend::Rate;
use onecopy::{
    Draft, Drafts, EventKind, Message, Model, ReplySplitter, Request, Sampling, Scheduler, Summary, frontend,
};

use super::report::Speculation;
use super::{Args, Load};
use crate::loading;
use crate::text::warn_of;

const TASKS: [(&str, &str); 2] = [
    ("new text", "Write a long story about a lighthouse keeper who finds a map."),
    ("an edit", include_str!("edit.txt")),
];

/// Loads `model` without drafts and then with them, since a drafter can cost time even while it rests.
pub fn run(model: &OsStr, args: &Args, Load { choice, placement, .. }: &Load<'_>) -> Result<Vec<Speculation>> {
    let time = |is_drafting: bool| {
        let (file, preset) = loading::open(model)?;
        let draft = if is_drafting { args.draft.for_model(file.header(), &preset)? } else { Draft::Off };
        let model = loading::load(file, &placement.options(choice, draft), &choice.reason, 0)?;
        measure(&model, args.workload.longest_decode(), args.workload.repetitions as usize)
    };
    let (without, with) = (time(false)?, time(true)?);
    let each = TASKS.into_iter().zip(without).zip(with).map(|(((task, _), (without, _)), (with, drafts))| {
        let (gain, Drafts { drafted, accepted, .. }) = (with.tokens_per_second / without.tokens_per_second, drafts);
        Speculation { task, without, with, gain, drafted_tokens: drafted, accepted_tokens: accepted }
    });
    Ok(each.collect())
}

/// Each task's speed of decode in answers of up to `limit` tokens, with the drafts of its last repetition.
fn measure(model: &Model, limit: usize, repetitions: usize) -> Result<Vec<(Rate, Drafts)>> {
    let (tokenizer, mut scheduler) = (model.tokenizer()?, Scheduler::for_one_client(model.session()?, None));
    let template = frontend::chat_template(model.header(), tokenizer, None, None)?;
    let time = |(_, text): (&str, &str)| {
        let prompt = match &template {
            Some((template, _)) => template.encode_with(tokenizer, &[Message::user(text)], &Default::default())?,
            None => tokenizer.encode(text),
        };
        let (mut runs, mut tokens, mut drafts) = (Vec::new(), 0, Drafts::default());
        for _ in 0..repetitions {
            let mut request = Request::new(prompt.clone(), ReplySplitter::raw(tokenizer));
            (request.sampling, request.limit) = (Sampling::greedy(), limit);
            let summary = answer(&mut scheduler, request)?;
            // The first token comes out of the prompt's own step.
            tokens = summary.written.len() - 1;
            anyhow::ensure!(tokens > 0, "the model answers with one token, so there is no decode to time");
            runs.push(tokens as f64 / summary.decode.as_secs_f64());
            warn_of(frontend::drafter_warning(&summary.drafts));
            drafts = summary.drafts;
        }
        Ok((Rate::new(tokens, runs), drafts))
    };
    TASKS.into_iter().map(time).collect()
}

fn answer(scheduler: &mut Scheduler, request: Request) -> onecopy::Result<Summary> {
    scheduler.submit(request)?;
    loop {
        for event in scheduler.step() {
            match event.kind {
                EventKind::Finished(summary) => return Ok(summary),
                EventKind::Failed(error) => return Err(error),
                _ => {}
            }
        }
    }
}
