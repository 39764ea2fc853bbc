//! Deleting a model that we downloaded, and refusing to delete anybody else's.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::Error;
use crate::convert::{Conversion, Precision};
use crate::fetch::Observer;
use crate::hub::{Cache, ModelName, Settings, choice};
use crate::registry::Folder;
use crate::stores::ollama::Name;
use crate::stores::{Named, Store, Stores};

/// Deletes our copy of a model, or what has arrived of it, and gives the bytes freed.
pub fn remove(name: &str) -> Result<u64, Error> {
    super::check(name)?;
    if let Some(freed) = ours(name).with_context(|| format!("cannot remove {name:?}"))? {
        return Ok(freed);
    }
    let keeper = match Stores::from_env().find(name) {
        Ok(None) => return Err(Error::NotFound(format!("model {name:?} not found"))),
        // Only a model in Ollama's store can be found and yet be an error.
        Ok(Some(Named { store: Store::Ollama, .. })) | Err(_) => "is in Ollama's store; use `ollama rm`".to_owned(),
        Ok(Some(Named { store: Store::LmStudio, .. })) => "is in LM Studio's folder; delete it in LM Studio".into(),
        Ok(Some(Named { store: Store::Cache, .. })) => {
            "was put in the Hugging Face cache by another program; use `hf cache rm`".into()
        }
    };
    Err(Error::NotOurs(format!("onecopy deletes only what it downloaded, and {name:?} {keeper}")))
}

/// In the order in which a name is looked for.
fn ours(name: &str) -> Result<Option<u64>> {
    let settings = Settings::from_env()?;
    let silent = Observer::Caller(Rc::new(RefCell::new(|_| ControlFlow::Continue(()))));
    if let Some(name) = Name::parse(name)
        && let Some(freed) = Folder::new(&settings).remove(&name, &silent)?
    {
        return Ok(Some(freed));
    }
    let Ok(Some(name)) = ModelName::parse(name) else { return Ok(None) };
    let mut caches = Cache::spellings(&settings, &name.repo).map(|repo| Cache::new(&settings, &repo));
    caches.find_map(|cache| from_hub(&cache, &name).transpose()).transpose()
}

/// The GGUF files of that quant; or its conversion, and with a repository's last conversion, the checkpoint.
fn from_hub(cache: &Cache, name: &ModelName) -> Result<Option<u64>> {
    let (receipts, mut freed) = (cache.receipts(), Vec::new());
    for commit in BTreeSet::from_iter(receipts.iter().map(|receipt| &receipt.commit)) {
        let (present, ours) = (cache.files(commit), receipts.iter().filter(|receipt| receipt.commit == *commit));
        let variants = choice::variants(present.keys().chain(ours.clone().map(|one| &one.name)).map(String::as_str));
        let files = choice::named(&variants, name).map_or(&[][..], |variant| &variant.files);
        for receipt in ours.filter(|receipt| files.contains(&receipt.name.as_str())) {
            freed.extend(cache.discard(receipt)?);
        }
    }
    if let Some(precision) = Precision::from_quant(name.quant.as_deref()) {
        freed.extend(Conversion::discard(&cache.converted(precision.name()))?);
        let needs_it = |other: &Precision| Conversion::is_done_or_running(&cache.converted(other.name()));
        if !Precision::ALL.iter().map(needs_it).collect::<Result<Vec<_>>>()?.contains(&true) {
            for receipt in receipts.iter().filter(|receipt| !choice::is_model(&receipt.name)) {
                freed.extend(cache.discard(receipt)?);
            }
        }
    }
    Ok(freed.into_iter().reduce(|sum, bytes| sum + bytes))
}
