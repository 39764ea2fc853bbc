//! Brings a model that is here up to date. The copy that is here keeps its name until all of the new one is checked.

use std::ffi::OsStr;

use anyhow::{Context, Result, bail};

use crate::environment::Environment;
use crate::error::Error;
use crate::hub::HubSettings;
use crate::model::{LocalModel, Named, StoreKind};
use crate::names::{HubName, OllamaName};
use crate::progress::Observer;
use crate::source::{Source, locate};

/// As [`resolve`](crate::resolve), but a model in our cache is updated if it has changed, and gets what it lacks.
pub fn pull(environment: &Environment, model: &OsStr, observer: Observer) -> Result<LocalModel, Error> {
    Ok(match locate(environment, model, observer.clone())? {
        Source::Stored(found) => update(environment, &model.to_string_lossy(), *found, &observer)?,
        source => source.fetch(environment)?,
    })
}

/// `found` is what `name` leads to. If it is whole and its server cannot be asked, that is only a warning, since scripts
/// and containers pull each time that they start.
pub fn update(environment: &Environment, name: &str, found: Named, observer: &Observer) -> Result<LocalModel> {
    let keeper = match found.store {
        StoreKind::Cache => None,
        StoreKind::Created => Some("the models that were created here, where only `create`"),
        StoreKind::Ollama => Some("Ollama's store, where only `ollama pull`"),
        StoreKind::LmStudio => Some("LM Studio's folder, where only LM Studio"),
    };
    if let Some(keeper) = keeper {
        observer.say(format_args!("{name} is in {keeper} can update it"))?;
        return Ok(found.model);
    }
    let is_whole = found.model.is_whole();
    let is_unanswered =
        |error: &anyhow::Error| !matches!(error.downcast_ref(), Some(Error::Cancelled | Error::Unsupported(_)));
    match origin(&environment.asking_once(is_whole), name, &found, observer.clone()) {
        Err(error) if is_whole && is_unanswered(&error) => {
            observer.warn(format_args!("{name} is here, and was not checked for a newer version: {error:#}"))?;
            Ok(found.model)
        }
        source if is_whole => {
            let model = source.and_then(|source| source.replace(environment, Some(&found.model)));
            let model = model.with_context(|| format!("cannot update {name}, so the copy that is here is kept"))?;
            let old = found.model.path();
            if found.manifest.is_none() && old.file_name() != model.path().file_name() && old.exists() {
                observer.say(format_args!("{name} leads to another file, and {old:?} stays; see `onecopy list`"))?;
            }
            Ok(model)
        }
        source => source?.fetch(environment),
    }
}

/// What the server that `found` came from has under `name` today.
fn origin(environment: &Environment, name: &str, found: &Named, observer: Observer) -> Result<Source> {
    if let Some(variable) = HubSettings::of(environment)?.offline {
        bail!("{variable} is set");
    }
    // The stored name has the letter case under which the model was fetched.
    match (&found.manifest, OllamaName::parse(&found.name), HubName::parse(&found.name), HubName::parse(name)) {
        (Some(_), Some(stored), ..) if stored.is_in_registry() => Source::in_registry(environment, stored, observer),
        (None, _, Ok(Some(stored)), Ok(Some(asked))) => {
            Source::on_hub(environment, &HubName { repo: stored.repo, ..asked }, observer)
        }
        _ => bail!("it is from neither Ollama's registry nor Hugging Face"),
    }
}
