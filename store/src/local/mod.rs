//! The places on this machine where models are kept: our cache, what was created here, Ollama's store and LM Studio's folder.
//!
//! Nothing here prints, writes or makes a request.

pub mod downloads;
mod folder;
mod lm_studio;

use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::environment::Environment;
use crate::error::Error;
use crate::hub::HubSettings;
use crate::model::{Listing, Named, StoreKind};
use crate::names::HubName;
use crate::ollama::{self, Folder};

/// The stores on this machine.
pub struct Stores {
    pub(crate) ollama: ollama::Index,
    /// What we pulled from Ollama's registry.
    pulled: ollama::Index,
    created: ollama::Index,
    /// `None` where there is no home folder.
    hub: Option<HubSettings>,
    lm_studio: Vec<PathBuf>,
}

impl Stores {
    /// Finds the stores, and reads the names in those that have Ollama's layout.
    pub fn scan(environment: &Environment) -> Self {
        let hub = HubSettings::of(environment).ok();
        let ours = |folder: fn(&HubSettings) -> Folder| match &hub {
            Some(settings) => folder(settings).index(),
            None => ollama::Index::of(StoreKind::Cache, Vec::new()),
        };
        let (pulled, created) = (ours(Folder::of_registry), ours(Folder::of_created));
        let ollama = ollama::Index::of(StoreKind::Ollama, ollama::roots(environment));
        Self { ollama, pulled, created, hub, lm_studio: environment.home().map(lm_studio::roots).unwrap_or_default() }
    }

    /// A line for each folder of Ollama's that may hold models and cannot be read.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.ollama.problems()
    }

    /// The model that was created under this name, or else the one in Ollama's store, our cache or LM Studio's folder. The
    /// `https://` address of a repository names only what we download.
    pub fn find(&self, name: &str) -> Result<Option<Named>, Error> {
        if let Some(model) = self.created.find(name) {
            return Ok(Some(model.with_context(|| format!("cannot use {name:?}"))?));
        }
        if let Some(model) = self.ollama.find(name) {
            return Ok(Some(model.with_context(|| format!("cannot use {name:?} from Ollama's store"))?));
        }
        // One of ours that has lost a file is not here yet, so that a pull mends it.
        if let Some(Ok(model)) = self.pulled.find(name) {
            return Ok(Some(model));
        }
        let Ok(Some(on_hub)) = HubName::parse(name) else { return Ok(None) };
        let downloaded = self.hub.as_ref().and_then(|hub| downloads::find(hub, &on_hub));
        let theirs = || lm_studio::find(&self.lm_studio, &on_hub).filter(|_| !name.contains("://"));
        let found = downloaded.map(|file| (StoreKind::Cache, file)).or_else(|| Some((StoreKind::LmStudio, theirs()?)));
        Ok(found.and_then(|(store, file)| {
            Some(Named { name: file.full_name()?, store, model: file.model(), manifest: None })
        }))
    }

    /// Each model's [`Named::name`]. Where two stores have a name, it comes twice.
    pub(crate) fn names(&self) -> impl Iterator<Item = String> {
        [&self.created, &self.ollama, &self.pulled]
            .into_iter()
            .flat_map(ollama::Index::names)
            .chain(self.files().filter_map(|(_, file)| file.full_name()))
    }

    /// Every model, by store and then by name. No weights or headers are read.
    pub fn listings(&self) -> Vec<Listing> {
        let files = self.files().map(|(store, file)| {
            let (model, folder::Found { name, path, is_whole, .. }) = (file.model(), file);
            // A name that leads to another copy is no use. One that leads nowhere yet gets the missing shards.
            let leads_here = |name: &String| match self.find(name) {
                Ok(Some(found)) => found.model.path() == path,
                Ok(None) => !is_whole && store == StoreKind::Cache,
                Err(_) => false,
            };
            let name = name.filter(leads_here).unwrap_or_else(|| path.display().to_string());
            Listing { name, store, model: Ok(model) }
        });
        // The first of these that has a name hides the others' models, which can still be given by their paths.
        let indices = [&self.created, &self.ollama, &self.pulled];
        let named = (0..indices.len()).flat_map(|rank| {
            indices[rank].listings().map(move |listing| match &listing.model {
                Ok(model) if indices[..rank].iter().any(|earlier| earlier.find(&listing.name).is_some()) => {
                    Listing { name: model.path().display().to_string(), ..listing }
                }
                _ => listing,
            })
        });
        let mut listings: Vec<_> = files.chain(named).collect();
        listings.sort_by_cached_key(|listing| (listing.store, listing.name.to_lowercase()));
        listings
    }

    /// The models that are kept as a repository's files.
    fn files(&self) -> impl Iterator<Item = (StoreKind, folder::Found)> {
        let downloaded = self.hub.iter().flat_map(downloads::all).map(|file| (StoreKind::Cache, file));
        downloaded.chain(lm_studio::all(&self.lm_studio).into_iter().map(|file| (StoreKind::LmStudio, file)))
    }

    /// The folders that are searched, whether or not they exist.
    pub fn folders(&self) -> Vec<(StoreKind, &Path)> {
        let ours = self.hub.iter().map(|hub| (StoreKind::Cache, hub.hub_cache.as_path()));
        let ours = ours.chain(self.pulled.roots().map(|root| (StoreKind::Cache, root)));
        let ours = ours.chain(self.created.roots().map(|root| (StoreKind::Created, root)));
        let ollama = self.ollama.roots().map(|root| (StoreKind::Ollama, root));
        ours.chain(ollama).chain(self.lm_studio.iter().map(|root| (StoreKind::LmStudio, root.as_path()))).collect()
    }
}
