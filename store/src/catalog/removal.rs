//! Deleting a model that we downloaded or created, and refusing to delete anybody else's.

use anyhow::{Context, Result};

use crate::convert::{Conversion, Precision};
use crate::environment::Environment;
use crate::error::Error;
use crate::hub::{Cache, HubSettings};
use crate::local::Stores;
use crate::model::{Named, StoreKind};
use crate::names::{HubName, OllamaName};
use crate::ollama::Folder;
use crate::progress::Observer;

pub fn remove(environment: &Environment, name: &str) -> Result<u64, Error> {
    if let Some(freed) = ours(environment, name).with_context(|| format!("cannot remove {name:?}"))? {
        return Ok(freed);
    }
    let keeper = match Stores::scan(environment).find(name) {
        Ok(None) => return Err(Error::NotFound(format!("model {name:?} not found"))),
        // Only a model in Ollama's store can be found and yet be an error.
        Ok(Some(Named { store: StoreKind::Ollama, .. })) | Err(_) => "is in Ollama's store; use `ollama rm`".to_owned(),
        Ok(Some(Named { store: StoreKind::LmStudio, .. })) => "is in LM Studio's folder; delete it in LM Studio".into(),
        Ok(Some(Named { store: StoreKind::Cache | StoreKind::Created, .. })) => {
            "was put in the Hugging Face cache by another program; use `hf cache rm`".into()
        }
    };
    Err(Error::NotOurs(format!("onecopy deletes only what it downloaded or created, and {name:?} {keeper}")))
}

/// Deletes the first copy of ours, in the order in which a name is looked for.
fn ours(environment: &Environment, name: &str) -> Result<Option<u64>> {
    let settings = HubSettings::of(environment)?;
    for folder in [Folder::of_created(&settings), Folder::of_registry(&settings)] {
        if let Some(name) = OllamaName::parse(name)
            && let Some(freed) = folder.remove(&name, &Observer::silent())?
        {
            return Ok(Some(freed));
        }
    }
    let Ok(Some(name)) = HubName::parse(name) else { return Ok(None) };
    let mut caches = Cache::spellings(&settings, &name.repo).map(|repo| Cache::new(&settings, &repo));
    caches.find_map(|cache| from_hub(&cache, &name).transpose()).transpose()
}

/// Deletes the GGUF files of that quant, or its conversion. A drafter or a projector goes with the last model that uses
/// it, and a repository's checkpoint with its last conversion.
fn from_hub(cache: &Cache, name: &HubName) -> Result<Option<u64>> {
    let mut freed = cache.discard_named(name)?;
    if let Some(precision) = Precision::from_quant(name.quant.as_deref()) {
        freed.extend(Conversion::discard(&cache.converted(precision.name()))?);
        let needs_it = |other: &Precision| Conversion::is_done_or_running(&cache.converted(other.name()));
        if !Precision::ALL.iter().map(needs_it).collect::<Result<Vec<_>>>()?.contains(&true) {
            freed.extend(cache.discard_checkpoint(None)?);
        }
    }
    Ok(freed.into_iter().reduce(|sum, bytes| sum + bytes))
}
