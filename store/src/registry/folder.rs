//! Our folder of models from the registry.
//!
//! `manifests/` and `blobs/` are laid out as in Ollama's store. `pending/` has the manifest of each pull that has not
//! finished, so every blob that is wanted, whole or in part, is listed somewhere, and the rest can go. A name's lock
//! is held for all of its pull or removal, and the folder's while any manifest comes or goes.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::disk::{self, cannot_write, children, create_parent, read_small};
use crate::fetch::sha256;
use crate::hub::HubSettings;
use crate::model::{LocalModel, StoreKind};
use crate::names::OllamaName;
use crate::ollama::Index;
use crate::ollama::manifest::{self, Manifest};
use crate::progress::Observer;

/// Raise this when the layout changes.
const VERSION: &str = "v1";

pub fn root(settings: &HubSettings) -> PathBuf {
    settings.home.join("onecopy").join("registry").join(VERSION)
}

pub struct Folder(PathBuf);

impl Folder {
    pub fn new(settings: &HubSettings) -> Self {
        Self(root(settings))
    }

    pub(super) fn blob(&self, name: &str) -> PathBuf {
        self.0.join("blobs").join(name)
    }

    pub(super) fn lock_of(&self, what: &str) -> PathBuf {
        self.0.join("locks").join(what)
    }

    /// The model of this name, if it is whole, it has this manifest and no pull of it is unfinished.
    pub(super) fn holding(&self, name: &OllamaName, manifest: &[u8]) -> Option<LocalModel> {
        let path = self.index().manifest_of(name)?.to_owned();
        let is_same = read_small(&path).ok()? == manifest && !self.pending(name).exists();
        is_same
            .then(|| manifest::read(&path, &self.0.join("blobs"), StoreKind::Cache).ok().filter(LocalModel::is_whole))?
    }

    /// Waits for any other pull of this name, and records which blobs it needs.
    pub(super) fn begin<'a>(
        &'a self,
        name: &'a OllamaName,
        manifest: &[u8],
        observer: &Observer,
    ) -> Result<Pending<'a>> {
        let lock = disk::lock(&self.lock_of(&file_name(name)), &format!("pulling {name}"), observer)?;
        let _folder = self.lock(observer)?;
        disk::write_whole(&self.pending(name), &self.temporary(), manifest)?;
        Ok(Pending { folder: self, name, _lock: lock })
    }

    /// Deletes a model, or what has arrived of it. Gives the bytes freed, or `None` if it is not here.
    pub fn remove(&self, name: &OllamaName, observer: &Observer) -> Result<Option<u64>> {
        if self.index().manifest_of(name).is_none() && !self.pending(name).exists() {
            return Ok(None);
        }
        let lock = disk::try_lock(&self.lock_of(&file_name(name)))?;
        let _locks = (lock.context("it is being pulled; stop that first")?, self.lock(observer)?);
        self.index().manifest_of(name).map(disk::delete).transpose()?;
        disk::delete(&self.pending(name))?;
        disk::prune(&self.0.join("manifests"));
        self.sweep().map(Some)
    }

    /// Deletes the blobs that no manifest lists. The caller holds the folder's lock.
    fn sweep(&self) -> Result<u64> {
        disk::delete(&self.temporary())?;
        let (index, pending) = (self.index(), files_in(&self.0.join("pending"))?);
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
        let mut unwanted = files_in(&self.0.join("blobs"))?;
        unwanted.retain(|(name, _)| !wanted.contains(name.split_once('.').map_or(name.as_str(), |(stem, _)| stem)));
        unwanted.iter().map(|(_, path)| Ok(disk::delete(path)?.unwrap_or(0))).sum()
    }

    fn lock(&self, observer: &Observer) -> Result<File> {
        disk::lock(&self.lock_of("manifests"), "changing the list of models", observer)
    }

    fn index(&self) -> Index {
        Index::of(StoreKind::Cache, vec![self.0.clone()])
    }

    /// Where a pending manifest is written first. The folder's lock covers it, so any file there is what a kill left.
    fn temporary(&self) -> PathBuf {
        self.0.join("pending").join("manifest.draft")
    }

    fn pending(&self, name: &OllamaName) -> PathBuf {
        self.0.join("pending").join(file_name(name))
    }
}

/// A pull under way. If it is dropped, the next one takes over what has arrived.
pub struct Pending<'a> {
    folder: &'a Folder,
    name: &'a OllamaName,
    _lock: File,
}

impl Pending<'_> {
    /// Gives the model its name, in the spelling that it already has, if any.
    pub fn finish(self, observer: &Observer) -> Result<LocalModel> {
        let Self { folder, name, .. } = self;
        let _folder = folder.lock(observer)?;
        let fresh = || folder.0.join("manifests").join(name.parts().iter().collect::<PathBuf>());
        let path = folder.index().manifest_of(name).map_or_else(fresh, Path::to_owned);
        create_parent(&path).and_then(|()| fs::rename(folder.pending(name), &path)).map_err(cannot_write(&path))?;
        // The tag may have moved since an earlier pull, or an earlier try.
        observer.tidied(folder.sweep())?;
        manifest::read(&path, &folder.0.join("blobs"), StoreKind::Cache)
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
