//! The model store as this process sees it, and a download's progress on the terminal.

use std::env;
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::path::PathBuf;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use onecopy::{Message, Tokenizer, frontend};
use onecopy_store::model::{LocalModel, Preview};
use onecopy_store::{Environment, Error, Event, Observer};

use crate::text::{note, warn_of};

pub fn environment() -> Environment {
    Environment::new(env::home_dir(), |name| env::var_os(name)).checking(usable).checking_projectors(
        |model, projector| frontend::check_projector(model, projector).map_err(|why| why.to_string()),
    )
}

/// A drafter is pulled for `--draft`, and a model with a broken template for `--raw` or `--chat-template`. But neither may
/// replace a model that can do more.
fn usable(model: &Preview, replaced: Option<&Preview>) -> Result<(), String> {
    let why = if frontend::is_head(&model.header) {
        replaced.filter(|old| !frontend::is_head(&old.header)).map(|_| "it is only a drafter".to_owned())
    } else {
        let tokenizer = frontend::runnable(&model.header).map_err(|error| error.to_string())?;
        let could_chat = |old: &Preview| frontend::runnable(&old.header).is_ok_and(|own| try_chat(old, &own).is_ok());
        replaced.and_then(|old| try_chat(model, &tokenizer).err().filter(|_| could_chat(old)))
    };
    why.map_or(Ok(()), |why| Err(format!("{why}; to have it all the same, remove the model first")))
}

fn try_chat(model: &Preview, tokenizer: &Tokenizer) -> Result<(), String> {
    let found = frontend::chat_template(&model.header, tokenizer, None, model.preset.template.as_deref());
    let (template, _) = found.map_err(|error| error.to_string())?.ok_or("it has no chat template")?;
    template.render(&[Message::user("Hello")]).map(drop).map_err(|error| error.to_string())
}

/// The folder for tunings and the chat's history: `ONECOPY_CACHE`, or `onecopy` in the system's place for caches.
pub fn cache_folder() -> Option<PathBuf> {
    let variable = |name| environment().raw(name).map(PathBuf::from);
    let system = || {
        variable(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" })
            .or_else(|| Some(env::home_dir()?.join(".cache")))
    };
    variable("ONECOPY_CACHE").or_else(|| Some(system()?.join("onecopy")))
}

/// The model that `model` names, downloaded and converted first if need be.
pub fn resolve(model: &OsStr) -> Result<LocalModel, Error> {
    resolve_with(model, true)
}

/// As [`resolve`], where a download has the model's projector only if that is wanted.
pub fn resolve_with(model: &OsStr, wants_projector: bool) -> Result<LocalModel, Error> {
    onecopy_store::resolve(&environment().skipping_projectors(!wants_projector), model, terminal())
}

/// As [`resolve`], but a model that was downloaded earlier is brought up to date.
pub fn pull(model: &OsStr) -> Result<LocalModel, Error> {
    onecopy_store::pull(&environment(), model, terminal())
}

/// What [`resolve`] would give, without downloading any weights.
pub fn preview(model: &OsStr) -> Result<Preview, Error> {
    onecopy_store::preview(&environment(), model, terminal())
}

/// Prints notices on standard error, and a bar for each job if that is a terminal.
pub fn terminal() -> Observer {
    let mut bar = ProgressBar::hidden();
    Observer::new(move |event| {
        match event {
            Event::Notice(line) => bar.suspend(|| note(line)),
            Event::Warning(line) => bar.suspend(|| warn_of([line])),
            Event::Started { title, total } => {
                note(format_args!("{title} ({})", HumanBytes(total)));
                let style =
                    ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left");
                if !environment().is_on("HF_HUB_DISABLE_PROGRESS_BARS") {
                    bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
                }
            }
            Event::Advanced { completed, .. } => bar.set_position(completed),
            Event::Resumed { completed } => {
                bar.set_position(completed);
                bar.reset_eta();
            }
            Event::Ended => std::mem::replace(&mut bar, ProgressBar::hidden()).finish_and_clear(),
            Event::Status(_) => {}
        }
        ControlFlow::Continue(())
    })
}
