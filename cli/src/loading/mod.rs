//! Opening and loading a model, and what the user is told meanwhile.

mod draft;
mod flags;
mod vision;
mod wording;

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use onecopy::{Draft, Gguf, Header, LoadEvent, Model, Options, Plan, Sampling, Tokenizer, frontend};
use onecopy_store::model::{Preset, Preview};

pub use self::draft::DraftArgs;
pub use self::flags::{ModelArgs, SWEPT_FLAGS};
pub use self::vision::{VisionArgs, own_vision};
use self::wording::summary;
pub use self::wording::{
    context_reason, drafter, experts_are_apart, label, limit, other_remedies, share, slow_gpus, tower,
};
use crate::ctrl_c::{self, Catch};
use crate::store;
use crate::text::{mib, note, warn_of};

/// Finds the file that `model` names, downloading it if need be, and the settings that are stored with it.
pub fn open(model: &OsStr) -> Result<(Gguf, Preset)> {
    let (file, preset) = store::resolve(model)?.open().with_context(|| format!("cannot load {model:?}"))?;
    warn_of(&preset.warnings);
    Ok((file, preset))
}

/// As [`open`], but with the header alone, and only a warning if a local file lacks some of the rest.
pub fn preview(model: &OsStr) -> Result<(Header, Preset)> {
    let Preview { header, preset, damage } = store::preview(model)?;
    warn_of(damage);
    warn_of(&preset.warnings);
    Ok((header, preset))
}

pub fn header(model: &OsStr) -> Result<Header> {
    Ok(preview(model)?.0)
}

/// The tokenizer of a model that can be run. Its warnings are passed on.
pub fn runnable(header: &Header) -> onecopy::Result<Tokenizer> {
    frontend::runnable(header).inspect(|tokenizer| warn_of(tokenizer.warnings()))
}

/// As [`runnable`], for a command that needs the model to write text.
pub fn writer(header: &Header) -> onecopy::Result<Tokenizer> {
    frontend::writer(header).inspect(|tokenizer| warn_of(tokenizer.warnings()))
}

/// The rules that the file sets. A warning names each of its keys that is left out.
pub fn sampling(header: &Header) -> Sampling {
    let (rules, warnings) = Sampling::of_file(header.metadata());
    warn_of(warnings);
    rules
}

impl ModelArgs {
    /// Chooses the devices and loads the model. A context shorter than `tokens` fails before anything is allocated.
    pub fn load(&self, file: Gguf, draft: Draft, tokens: usize) -> Result<Model> {
        let choice = self.devices.choose()?;
        load(file, &self.options(&choice, draft), &choice.reason, tokens)
    }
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
                too_long.get_or_init(|| (plan.context, other_remedies(plan, tokens, plan.context)));
                return ControlFlow::Break(());
            }
            LoadEvent::Planned(plan) => {
                note(summary(plan, options, reason));
                slow_gpus(plan).chain(drafter(plan)).for_each(note);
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
    if let Some((context, remedies)) = too_long.get() {
        anyhow::bail!("the prompt has {tokens} tokens and the context holds {context}; shorten it{remedies}");
    }
    Ok(loaded.map_err(|error| frontend::explain(error, options, reason))?)
}

pub fn warn_if_untrained(plan: &Plan) {
    if plan.context > plan.model_context {
        note(format_args!("warning: the model was trained for a context of {} at most", plan.model_context));
    }
}
