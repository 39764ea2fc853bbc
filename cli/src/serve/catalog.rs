//! The models that clients can name: those of the stores, and those that the operator named on the command line.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use onecopy_loader::gguf::Stamp;
use onecopy_store::catalog::{self as stored, Entry};
use onecopy_store::model::LocalModel;

use super::blocking;
use super::failure::Outcome;
use crate::arguments::wrong_usage;
use crate::store;

/// A model's file as it is now, which many names may share.
#[derive(Debug, Clone, PartialEq)]
pub struct Weights {
    pub path: PathBuf,
    /// Of each shard.
    stamps: Vec<Stamp>,
}

impl Weights {
    fn of(model: &LocalModel) -> Result<Self> {
        let path = model.path().canonicalize().with_context(|| format!("cannot read {}", model.path().display()))?;
        Ok(Self { path, stamps: model.stamps()? })
    }
}

#[derive(Clone)]
pub struct Catalog {
    /// Each name has its tag.
    named: Arc<[(String, LocalModel)]>,
}

impl Catalog {
    /// Each of `models` is `[NAME=]MODEL`. One that is not on this machine is downloaded.
    pub fn new(models: &[OsString]) -> Result<Self> {
        let mut named = Vec::<(String, LocalModel)>::new();
        for argument in models {
            let (name, model) = split(argument)?;
            let local = store::resolve(model)?;
            local.open().with_context(|| format!("cannot load {model:?}"))?;
            let Some(name) = name.map(tagged) else { continue };
            if named.iter().any(|(other, _)| other.eq_ignore_ascii_case(&name)) {
                return Err(wrong_usage(format!("two models have the name {name}; give each its own, as NAME=MODEL")));
            }
            named.push((name, local));
        }
        Ok(Self { named: named.into() })
    }

    pub fn is_named_by_operator(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    fn position(&self, name: &str) -> Option<usize> {
        let name = tagged(name);
        self.named.iter().position(|(own, _)| own.eq_ignore_ascii_case(&name))
    }

    /// Made anew each time, since the file may have been replaced.
    fn own_entry(&self, index: usize) -> Result<Entry, onecopy_store::Error> {
        let (name, model) = self.named[index].clone();
        Entry::unlisted(name, model)
    }

    pub async fn find(&self, name: &str) -> Outcome<Entry> {
        Ok(self.find_weights(name).await?.0)
    }

    pub async fn find_weights(&self, name: &str) -> Outcome<(Entry, Weights)> {
        let (catalog, name) = (self.clone(), name.to_owned());
        blocking(move || {
            let entry = catalog
                .position(&name)
                .map_or_else(|| stored::find(&store::environment(), &name), |at| catalog.own_entry(at))?;
            let weights = Weights::of(&entry.model)?;
            Ok((entry, weights))
        })
        .await
    }

    /// Whether the operator named this file, under whatever name.
    pub fn is_operators(&self, weights: &Weights) -> bool {
        self.named.iter().any(|(_, model)| Weights::of(model).is_ok_and(|own| own.path == weights.path))
    }

    pub async fn entries(&self) -> Outcome<Vec<Entry>> {
        let catalog = self.clone();
        blocking(move || {
            let own = (0..catalog.named.len()).filter_map(|index| catalog.own_entry(index).ok());
            let stored = stored::entries(&store::environment())
                .into_iter()
                .filter(|entry| !catalog.is_named_by_operator(&entry.name));
            Ok(own.chain(stored).collect())
        })
        .await
    }
}

/// A file has the name of its stem unless it is given one. Any other model already has a name.
fn split(argument: &OsStr) -> Result<(Option<&str>, &OsStr)> {
    let path = Path::new(argument);
    let (name, model) = match argument.to_str().and_then(|text| text.split_once('=')) {
        _ if path.exists() => (path.file_stem().and_then(OsStr::to_str).unwrap_or_default(), argument),
        Some((name, model)) => (name, model.as_ref()),
        None => return Ok((None, argument)),
    };
    // The `ollama` command refuses other names.
    let is_part = |part: &str| {
        part.starts_with(|letter: char| letter.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-.".contains(letter))
    };
    if !name.splitn(2, ':').all(is_part) {
        return Err(wrong_usage(format!(
            "{name:?} cannot be a model's name; write NAME=MODEL or NAME:TAG=MODEL, with letters, digits, _, - and ."
        )));
    }
    Ok((Some(name), model))
}

pub fn tagged(name: &str) -> String {
    if name.contains(':') { name.to_owned() } else { format!("{name}:latest") }
}
