//! Ollama's store, which is only read, and our folders that have its layout.
//!
//! `manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers by digest, and `blobs/sha256-HEX` holds each. Newer
//! versions write `manifests-v2/` instead. A name is compared with what is there, and never made into a path.

mod folder;
pub mod manifest;
mod parameters;
mod places;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Result;

pub use self::folder::Folder;
pub use self::places::roots;
use crate::disk::children;
use crate::error::Error;
use crate::model::{Listing, LocalModel, Named, StoreKind};
use crate::names::OllamaName;

/// The folders of manifests, in the order in which Ollama searches them.
const TREES: [&str; 2] = ["manifests-v2", "manifests"];
const MAX_SUGGESTIONS: usize = 12;

/// The names in every store on this machine. Where two stores have a name, the first's is used.
pub struct Index {
    store: StoreKind,
    roots: Vec<PathBuf>,
    /// The key of each is [`OllamaName::key`].
    models: BTreeMap<String, Tag>,
    unreadable: BTreeMap<PathBuf, io::Error>,
}

/// One name in a store, with where its files are.
struct Tag {
    name: OllamaName,
    blobs: PathBuf,
    manifest: PathBuf,
}

impl Tag {
    fn read(&self, store: StoreKind) -> Result<LocalModel> {
        manifest::read(&self.manifest, &self.blobs, store)
    }
}

impl Index {
    pub fn of(store: StoreKind, roots: Vec<PathBuf>) -> Self {
        let mut index = Self { store, roots: roots.clone(), models: BTreeMap::new(), unreadable: BTreeMap::new() };
        for root in &roots {
            TREES.iter().for_each(|tree| index.scan(root, &root.join(tree), &[]));
        }
        index
    }

    /// Adds what is at `path`, which is `parts` below a tree's top.
    fn scan(&mut self, root: &Path, path: &Path, parts: &[&str]) {
        if let [host, namespace, model, tag] = parts {
            if let Some(name) = OllamaName::new(host, namespace, model, tag).filter(|_| !path.is_dir()) {
                let tagged = Tag { name, blobs: root.join("blobs"), manifest: path.to_owned() };
                self.models.entry(tagged.name.key()).or_insert(tagged);
            }
            return;
        }
        match children(path) {
            Ok(found) => found.iter().for_each(|(part, path)| self.scan(root, path, &[parts, &[part]].concat())),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => {
                // The folder that is closed to us, rather than each place under it that we tried.
                let closed = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
                self.unreadable.insert(closed.to_owned(), error);
            }
        }
    }

    pub fn roots(&self) -> impl Iterator<Item = &Path> {
        self.roots.iter().map(PathBuf::as_path)
    }

    pub fn find(&self, name: &str) -> Option<Result<Named>> {
        let tagged = self.models.get(&OllamaName::parse(name)?.key())?;
        let (name, manifest) = (tagged.name.to_string(), Some(tagged.manifest.clone()));
        Some(tagged.read(self.store).map(|model| Named { name, store: self.store, model, manifest }))
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.models.values().map(|tagged| tagged.name.to_string())
    }

    pub fn manifest_of(&self, name: &OllamaName) -> Option<&Path> {
        Some(&self.models.get(&name.key())?.manifest)
    }

    pub fn manifests(&self) -> impl Iterator<Item = &Path> {
        self.models.values().map(|tagged| tagged.manifest.as_path())
    }

    pub fn listings(&self) -> impl Iterator<Item = Listing> {
        self.models.values().map(|tagged| Listing {
            name: tagged.name.to_string(),
            store: self.store,
            model: tagged.read(self.store).map_err(Error::from),
        })
    }

    /// A line for each folder that may hold models and cannot be read.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.unreadable.iter().map(|(folder, error)| {
            let is_denied = cfg!(target_os = "linux") && error.kind() == ErrorKind::PermissionDenied;
            let advice = if is_denied { "; join the group that owns it, which is usually `ollama`" } else { "" };
            format!("cannot read {}: {error}{advice}", folder.display())
        })
    }

    /// The other tags of the model that `name` asks for, or else the names that contain it.
    pub fn similar_to(&self, name: &str) -> Option<String> {
        let wanted = OllamaName::parse(name)?;
        let those = |relation: fn(&OllamaName, &OllamaName) -> bool| {
            let names = self.models.values().map(|tagged| &tagged.name).filter(|name| relation(name, &wanted));
            Some(names.map(OllamaName::to_string).collect::<Vec<_>>()).filter(|names| !names.is_empty())
        };
        let mut names = those(OllamaName::is_same_model).or_else(|| those(OllamaName::contains))?;
        if names.len() > MAX_SUGGESTIONS {
            names.splice(MAX_SUGGESTIONS.., [format!("and {} more", names.len() - MAX_SUGGESTIONS)]);
        }
        Some(names.join(", "))
    }

    /// What to tell someone who asked for a name that is not here. `None` if Ollama allows no such name.
    pub fn advice_for(&self, name: &str) -> Option<String> {
        OllamaName::parse(name)?;
        let is_store = |root: &&Path| TREES.iter().any(|tree| root.join(tree).is_dir());
        let joined = |roots: Vec<&Path>| Vec::from_iter(roots.iter().map(|root| root.to_string_lossy())).join(", ");
        let stores: Vec<_> = self.roots().filter(is_store).collect();
        let otherwise = "or give a GGUF file or a Hugging Face repository as owner/repo[:QUANT]";
        let advice = match self.similar_to(name) {
            _ if stores.is_empty() => {
                format!("found no Ollama store in {}; set OLLAMA_MODELS, {otherwise}", joined(self.roots().collect()))
            }
            Some(names) => format!("Ollama's store ({}) has {names}", joined(stores)),
            None => format!("it is not in Ollama's store ({}); see `onecopy list`, {otherwise}", joined(stores)),
        };
        Some(Vec::from_iter(self.problems().chain([advice])).join("; "))
    }
}
