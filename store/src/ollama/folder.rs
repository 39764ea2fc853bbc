//! One of our folders of models: those from the registry, or those that were created here.
//!
//! `manifests/` and `blobs/` are laid out as in Ollama's store. `pending/` has the manifest of each model that is not
//! finished, so every blob that is wanted, whole or in part, is listed somewhere, and the rest can go. A name's lock
//! is held for all of its making or removal, and the folder's while any manifest comes or goes.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Index;
use super::manifest::{self, Manifest};
use crate::disk::{self, cannot_write, children, create_parent, read_small};
use crate::fetch::sha256;
use crate::hub::HubSettings;
use crate::model::{LocalModel, StoreKind};
use crate::names::OllamaName;
use crate::progress::Observer;

/// Raise this when the layout changes.
const VERSION: &str = "v1";

pub struct Folder {
    root: PathBuf,
    store: StoreKind,
    /// Whether a model that is replaced leaves its blobs, until the next removal.
    keeps_blobs: bool,
}

impl Folder {
    pub fn of_registry(settings: &HubSettings) -> Self {
        Self::new(settings, "registry", StoreKind::Cache)
    }

    pub fn of_created(settings: &HubSettings) -> Self {
        Self::new(settings, "created", StoreKind::Created)
    }

    fn new(settings: &HubSettings, name: &str, store: StoreKind) -> Self {
        let root = settings.home.join("onecopy").join(name).join(VERSION);
        Self { root, store, keeps_blobs: settings.environment.is_on_in_ollama("OLLAMA_NOPRUNE") }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.root.join("blobs").join(name)
    }

    pub fn lock_of(&self, what: &str) -> PathBuf {
        self.root.join("locks").join(what)
    }

    /// The model of this name, if it is whole, it has this manifest and no pull of it is unfinished.
    pub fn holding(&self, name: &OllamaName, manifest: &[u8]) -> Option<LocalModel> {
        let path = self.index().manifest_of(name)?.to_owned();
        let is_same = read_small(&path).ok()? == manifest && !self.pending(name).exists();
        is_same
            .then(|| manifest::read(&path, &self.root.join("blobs"), self.store).ok().filter(LocalModel::is_whole))?
    }

    /// Waits for anybody else who is making this name, and records which blobs it needs.
    pub fn begin<'a>(&'a self, name: &'a OllamaName, manifest: &[u8], observer: &Observer) -> Result<Pending<'a>> {
        let job = if self.store == StoreKind::Created { "creating" } else { "pulling" };
        let lock = disk::lock(&self.lock_of(&file_name(name)), &format!("{job} {name}"), observer)?;
        let pending = Pending { folder: self, name, _lock: lock };
        pending.record(manifest, observer).map(|()| pending)
    }

    /// Deletes a model, or what has arrived of it. Gives the bytes freed, or `None` if it is not here.
    pub fn remove(&self, name: &OllamaName, observer: &Observer) -> Result<Option<u64>> {
        if self.index().manifest_of(name).is_none() && !self.pending(name).exists() {
            return Ok(None);
        }
        let lock = disk::try_lock(&self.lock_of(&file_name(name)))?;
        let _locks = (lock.context("it is being pulled or created; stop that first")?, self.lock(observer)?);
        self.index().manifest_of(name).map(disk::delete).transpose()?;
        disk::delete(&self.pending(name))?;
        disk::prune(&self.root.join("manifests"));
        self.sweep().map(Some)
    }

    /// Deletes the blobs that no manifest lists. The caller holds the folder's lock.
    fn sweep(&self) -> Result<u64> {
        disk::delete(&self.temporary())?;
        let (index, pending) = (self.index(), files_in(&self.root.join("pending"))?);
        if let Some(problem) = index.problems().next() {
            bail!("{problem}");
        }
        let mut wanted = HashSet::new();
        for path in index.manifests().chain(pending.iter().map(|(_, path)| path.as_path())) {
            let bytes = read_small(path).with_context(|| format!("cannot read {}", path.display()))?;
            let layers = serde_json::from_slice::<Manifest>(&bytes).ok().map(Manifest::into_layers);
            let digits = layers.iter().flatten().filter_map(|layer| manifest::digits(&layer.digest).ok());
            wanted.extend(digits.map(manifest::blob_name));
        }
        // A part has the name of its blob, and an extension.
        let mut unwanted = files_in(&self.root.join("blobs"))?;
        unwanted.retain(|(name, _)| !wanted.contains(name.split_once('.').map_or(name.as_str(), |(stem, _)| stem)));
        unwanted.iter().map(|(_, path)| Ok(disk::delete(path)?.unwrap_or(0))).sum()
    }

    fn lock(&self, observer: &Observer) -> Result<File> {
        disk::lock(&self.lock_of("manifests"), "changing the list of models", observer)
    }

    pub fn index(&self) -> Index {
        Index::of(self.store, vec![self.root.clone()])
    }

    /// Where a pending manifest is written first. The folder's lock covers it, so any file there is what a kill left.
    fn temporary(&self) -> PathBuf {
        self.root.join("pending").join("manifest.draft")
    }

    fn pending(&self, name: &OllamaName) -> PathBuf {
        self.root.join("pending").join(file_name(name))
    }
}

/// A model under way. If it is dropped, the next one takes over what has arrived.
pub struct Pending<'a> {
    folder: &'a Folder,
    name: &'a OllamaName,
    _lock: File,
}

impl Pending<'_> {
    /// Sets the manifest that the model will have.
    pub fn record(&self, manifest: &[u8], observer: &Observer) -> Result<()> {
        let _folder = self.folder.lock(observer)?;
        disk::write_whole(&self.folder.pending(self.name), &self.folder.temporary(), manifest)
    }

    /// Deletes what has arrived.
    pub fn abandon(self, observer: &Observer) -> Result<()> {
        let _folder = self.folder.lock(observer)?;
        disk::delete(&self.folder.pending(self.name)).and_then(|_| self.folder.sweep()).map(drop)
    }

    /// Gives the model its name, in the spelling that it already has, if any.
    pub fn finish(self, observer: &Observer) -> Result<LocalModel> {
        let Self { folder, name, .. } = self;
        let _folder = folder.lock(observer)?;
        let fresh = || folder.root.join("manifests").join(name.parts().iter().collect::<PathBuf>());
        let path = folder.index().manifest_of(name).map_or_else(fresh, Path::to_owned);
        create_parent(&path).and_then(|()| fs::rename(folder.pending(name), &path)).map_err(cannot_write(&path))?;
        // The tag may have moved since an earlier pull, or an earlier try.
        if !folder.keeps_blobs {
            observer.tidied(folder.sweep())?;
        }
        manifest::read(&path, &folder.root.join("blobs"), folder.store)
    }
}

/// A file name that is the same for every spelling of the model's, and that every system allows.
fn file_name(name: &OllamaName) -> String {
    sha256(name.key())
}

fn files_in(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let none_yet = |error: io::Error| if error.kind() == ErrorKind::NotFound { Ok(Vec::new()) } else { Err(error) };
    children(folder).or_else(none_yet).with_context(|| format!("cannot read {}", folder.display()))
}
