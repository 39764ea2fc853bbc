//! Models by name: what the server lists, finds, pulls and removes.
//!
//! A name is never taken for a path, so none reaches a file outside the stores.

mod entry;
mod removal;

use std::cmp::Reverse;
use std::collections::HashSet;

pub use self::entry::Entry;
use crate::environment::Environment;
use crate::error::Error;
use crate::local::Stores;
use crate::model::Named;
use crate::names::{HubName, OllamaName};
use crate::progress::{Event, Observer};
use crate::source::Source;
use crate::update::update;

/// The longest name that Ollama allows has 593 bytes.
const LONGEST_NAME: usize = 1024;
const PULLING_MANIFEST: Event<'_> = Event::Status("pulling manifest");

/// The model of this name on this machine. No request is made.
pub fn find(environment: &Environment, name: &str) -> Result<Entry, Error> {
    Entry::of(locate(&Stores::scan(environment), name)?)
}

/// Every model that [`find`] gives, newest first.
pub fn entries(environment: &Environment) -> Vec<Entry> {
    let (stores, mut seen) = (Stores::scan(environment), HashSet::new());
    let found = stores.names().filter_map(|name| locate(&stores, &name).ok());
    let distinct = found.filter(|found| seen.insert(found.name.clone()));
    let mut entries: Vec<_> = distinct.filter_map(|found| Entry::of(found).ok()).collect();
    entries.sort_by_key(|entry| Reverse(entry.modified));
    entries
}

/// Downloads the model, or updates our copy: from the hub if the name starts with `hf.co/`, and otherwise, as in Ollama,
/// from the registry.
pub fn pull(environment: &Environment, name: &str, observer: &Observer) -> Result<Entry, Error> {
    match locate(&Stores::scan(environment), name) {
        Ok(found) => {
            observer.tell(PULLING_MANIFEST)?;
            update(environment, name, found, observer)?;
        }
        Err(Error::NotFound(_)) => download(environment, name, observer)?,
        Err(error) => return Err(error),
    }
    find(environment, name)
}

/// Deletes our copy of a model, or what has arrived of it, and gives the bytes freed.
pub fn remove(environment: &Environment, name: &str) -> Result<u64, Error> {
    check(name).and_then(|()| removal::remove(environment, name))
}

fn download(environment: &Environment, name: &str, observer: &Observer) -> Result<(), Error> {
    let on_hub = HubName::parse(name).ok().flatten();
    let start = || observer.tell(PULLING_MANIFEST).map(|()| observer.clone());
    let source = match (&on_hub, OllamaName::parse(name).filter(OllamaName::is_in_registry)) {
        (_, Some(in_registry)) if HubName::after_host(name).is_none() => {
            Source::in_registry(environment, in_registry, start()?)
        }
        (Some(on_hub), _) => Source::on_hub(environment, on_hub, start()?),
        _ => {
            return Err(Error::InvalidName(format!(
                "cannot pull {name:?}: models come only from Ollama's registry, or from hf.co/OWNER/REPO[:QUANT]"
            )));
        }
    };
    match source.and_then(|source| source.fetch(environment)).map_err(Error::from) {
        Err(Error::NotFound(message)) if on_hub.is_some() && HubName::after_host(name).is_none() => {
            Err(Error::NotFound(format!("{message}; for a Hugging Face repository, write hf.co/{name}")))
        }
        fetched => fetched.map(drop),
    }
}

fn locate(stores: &Stores, name: &str) -> Result<Named, Error> {
    check(name)?;
    let not_found = || Error::NotFound(format!("model {name:?} not found, try pulling it first"));
    let mut found = stores.find(name)?.ok_or_else(not_found)?;
    // A copy in another store may have taken its usual name.
    let is_here = |name: &str| matches!(stores.find(name), Ok(Some(other)) if other.model.path() == found.model.path());
    if found.name != name && !is_here(&found.name) {
        found.name = name.to_owned();
    }
    Ok(found)
}

fn check(name: &str) -> Result<(), Error> {
    if name.len() <= LONGEST_NAME && (OllamaName::parse(name).is_some() || matches!(HubName::parse(name), Ok(Some(_))))
    {
        return Ok(());
    }
    Err(Error::InvalidName(format!(
        "invalid model name {:?}; write NAME[:TAG] or hf.co/OWNER/REPO[:QUANT], and not a path",
        format!("{name:.200}")
    )))
}
