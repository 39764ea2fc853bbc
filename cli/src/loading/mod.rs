//! Opening and loading a model, and what the user is told meanwhile.

mod flags;
mod wording;

use std::ffi::OsStr;
use std::fmt::Display;
use std::ops::ControlFlow;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use onecopy::{ChatTemplate, Gguf, Header, LoadEvent, Model, Options, Plan, Sampling, Tokenizer};

pub use self::flags::{ModelArgs, cache_folder};
use self::wording::summary;
pub use self::wording::{context_reason, experts_are_apart, label, limit, share};
use crate::ctrl_c::{self, Catch};
use crate::source;
use crate::stores::{Preset, Preview};
use crate::text::{self, mib, note};

/// Finds the file that `model` names, downloading it if need be, and the settings that are stored with it.
pub fn open(model: &OsStr) -> Result<(Gguf, Preset)> {
    let (file, preset) = source::resolve(model)?.open().with_context(|| format!("cannot load {model:?}"))?;
    warn_of(&preset.warnings);
    Ok((file, preset))
}

/// As [`open`], but with the header alone, and only a warning if a local file lacks some of the rest.
pub fn preview(model: &OsStr) -> Result<(Header, Preset)> {
    let Preview { header, preset, damage } = source::preview(model)?;
    warn_of(damage);
    warn_of(&preset.warnings);
    Ok((header, preset))
}

pub fn header(model: &OsStr) -> Result<Header> {
    Ok(preview(model)?.0)
}

pub fn warn_of(warnings: impl IntoIterator<Item: Display>) {
    warnings.into_iter().for_each(|warning| note(format_args!("warning: {warning:#}")));
}

/// The tokenizer of a model that can be run. Otherwise the error has everything that stands in the way.
pub fn runnable(header: &Header) -> Result<Tokenizer> {
    match (onecopy::supports(header), text::tokenizer(header)) {
        (Ok(()), tokenizer) => tokenizer,
        (Err(model), Ok(_)) => Err(model.into()),
        (Err(model), Err(tokenizer)) => anyhow::bail!("{model}; {tokenizer}"),
    }
}

/// The rules that the file sets. A warning names each of its keys that is left out.
pub fn sampling(header: &Header) -> Sampling {
    let (rules, warnings) = Sampling::of_file(header.metadata());
    warn_of(warnings);
    rules
}

/// The file's own template, or else the built-in one of its family and that one's name.
pub fn chat_template(header: &Header, tokenizer: &Tokenizer) -> Result<Option<(ChatTemplate, Option<&'static str>)>> {
    if let Some(template) = ChatTemplate::new(header.metadata(), tokenizer)? {
        return Ok(Some((template, None)));
    }
    let name = ChatTemplate::built_in_name_for(header.metadata(), tokenizer)?;
    Ok(name.and_then(|name| Some((ChatTemplate::built_in(name, tokenizer)?, Some(name)))))
}

/// Loads with a progress bar, and says where the model goes and why.
pub fn load(file: Gguf, options: &Options, reason: &str, tokens: usize) -> Result<Model> {
    // A kernel that is being tried when the program ends is avoided for a day, so Ctrl-C waits for the end of the try.
    let catch = OnceLock::new();
    let is_pressed = || catch.get().and_then(Option::as_ref).is_some_and(Catch::is_pressed);
    let is_cancelled = |event: &LoadEvent<'_>| {
        if let LoadEvent::Tuning { .. } = event {
            catch.get_or_init(|| Catch::new().ok());
        }
        is_pressed()
    };
    let loaded = load_unless(is_cancelled, file, options, reason, tokens);
    if is_pressed() { ctrl_c::exit() } else { loaded }
}

/// As [`load`], but gives up at the first event for which `is_cancelled` holds.
pub fn load_unless(
    is_cancelled: impl Fn(&LoadEvent<'_>) -> bool + Sync,
    file: Gguf,
    options: &Options,
    reason: &str,
    tokens: usize,
) -> Result<Model> {
    let style = ProgressStyle::with_template("loading {wide_bar} {bytes}/{total_bytes}")?;
    let (bar, tuning_bar, too_long) = (OnceLock::new(), OnceLock::new(), OnceLock::new());
    let loaded = Model::load(file, options, |event| {
        match event {
            _ if is_cancelled(&event) => return ControlFlow::Break(()),
            LoadEvent::Planned(plan) if tokens > plan.context => {
                too_long.get_or_init(|| plan.context);
                return ControlFlow::Break(());
            }
            LoadEvent::Planned(plan) => {
                note(summary(plan, options, reason));
                warn_if_untrained(plan);
            }
            LoadEvent::Refused { device, granted, .. } => {
                note(format_args!("warning: {device} refused memory after {}; planning again with less", mib(granted)));
            }
            LoadEvent::Progress { done, total, .. } => {
                bar.get_or_init(|| ProgressBar::new(total).with_style(style.clone())).set_position(done);
            }
            LoadEvent::Tuning { device, done, total, .. } => {
                let start = || {
                    bar.get().inspect(|bar| bar.finish_and_clear());
                    note(format_args!("checking and timing kernels on {device}; this is remembered"));
                    ProgressBar::new(total as u64)
                };
                tuning_bar.get_or_init(start).set_position(done as u64);
            }
            LoadEvent::KernelDropped { device, check, .. } => {
                note(format_args!("warning: {device} failed a check ({}), so that variant is not used", check.kernel));
            }
            LoadEvent::TuningNotSaved(cause) => note(format_args!(
                "warning: cannot save the tuning ({cause}); set ONECOPY_CACHE to a folder that can be written"
            )),
            _ => {}
        }
        ControlFlow::Continue(())
    });
    [bar.get(), tuning_bar.get()].into_iter().flatten().for_each(ProgressBar::finish_and_clear);
    if let Some(context) = too_long.get() {
        anyhow::bail!("the prompt has {tokens} tokens and the context holds {context}; raise --ctx or shorten it");
    }
    loaded.map_err(|error| explain(error, options, reason))
}

pub fn warn_if_untrained(plan: &Plan) {
    if plan.context > plan.model_context {
        note(format_args!("warning: the model was trained for a context of {} at most", plan.model_context));
    }
}

/// Where a plan failed with no GPU to use, adds why there is none.
pub fn explain(error: onecopy::Error, options: &Options, reason: &str) -> anyhow::Error {
    match error {
        onecopy::Error::DoesNotFit(cause) if options.gpus.is_empty() => {
            onecopy::Error::DoesNotFit(format!("{cause} (only the CPU is in use, because {reason})")).into()
        }
        onecopy::Error::NoSuchDevice(_) if options.gpus.is_empty() => {
            anyhow::anyhow!("{error} (only the CPU is in use, because {reason})")
        }
        other => other.into(),
    }
}
