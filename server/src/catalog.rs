//! The models that clients can name: those of the stores, and those that the operator named on the command line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use onecopy_loader::gguf::{Gguf, Stamp};
use onecopy_store::catalog::{self as stored, Entry};
use onecopy_store::model::LocalModel;
use onecopy_store::{Environment, OllamaName};

use crate::failure::{Failure, Outcome, blocking};

/// A model's file as it is now, which many names may share.
#[derive(Debug, Clone)]
pub struct Weights {
    pub path: PathBuf,
    /// The file system, within which stamps tell files apart.
    volume: Option<u64>,
    /// Each shard has a stamp.
    stamps: Vec<Stamp>,
    /// The stamp of any projector, which is loaded with it.
    projector: Vec<Stamp>,
}

impl Weights {
    fn of(model: &LocalModel) -> Result<Self> {
        let path = model.path().canonicalize().with_context(|| format!("cannot read {}", model.path().display()))?;
        #[cfg(unix)]
        let volume = path.metadata().ok().as_ref().map(std::os::unix::fs::MetadataExt::dev);
        #[cfg(not(unix))]
        let volume = None;
        let projector = Gguf::stamps(model.preset().projector.as_slice()).unwrap_or_default();
        Ok(Self { path, volume, stamps: model.stamps()?, projector })
    }

    /// Whether both are the same bytes of one file, with one projector. A model that was created here has them under
    /// other paths.
    pub fn matches(&self, other: &Self) -> bool {
        self.volume == other.volume
            && all_match(&self.stamps, &other.stamps)
            && all_match(&self.projector, &other.projector)
    }

    /// Whether `other` is what this path had before a change.
    pub fn replaces(&self, other: &Self) -> bool {
        self.path == other.path && !all_match(&self.stamps, &other.stamps)
    }
}

fn all_match(own: &[Stamp], others: &[Stamp]) -> bool {
    own.len() == others.len() && own.iter().zip(others).all(|(own, other)| own.matches(*other))
}

/// A model that the operator named.
#[derive(Clone)]
struct Offered {
    /// This has its tag.
    name: String,
    model: LocalModel,
    /// Its name in a store, unless it was given as a path.
    stored: Option<String>,
}

#[derive(Clone)]
pub struct Catalog {
    pub environment: Environment,
    named: Arc<Vec<Offered>>,
    /// The names that the operator gave for each file, be they a store's or not.
    featured: Arc<BTreeMap<PathBuf, Vec<String>>>,
    /// The projector that the operator gave a stored model, by the name of that model's entry.
    projectors: Arc<BTreeMap<String, PathBuf>>,
}

impl Catalog {
    pub fn new(environment: Environment) -> Self {
        Self { environment, named: Arc::default(), featured: Arc::default(), projectors: Arc::default() }
    }

    pub fn add(&mut self, name: &str, model: LocalModel, stored: Option<&str>) -> Result<()> {
        let name = tagged(name);
        if self.is_named_by_operator(&name) {
            let problem = format!("two models have the name {name}; give each its own, as NAME=MODEL");
            bail!(onecopy::Error::InvalidOption(problem));
        }
        [name.as_str()].into_iter().chain(stored).for_each(|name| self.feature(name, &model));
        Arc::make_mut(&mut self.named).push(Offered { name, model, stored: stored.map(str::to_owned) });
        Ok(())
    }

    pub fn feature(&mut self, name: &str, model: &LocalModel) {
        Arc::make_mut(&mut self.featured).entry(model.path().to_owned()).or_default().push(name.to_owned());
    }

    pub fn pair(&mut self, stored: &str, projector: &Path) -> Result<()> {
        let name = stored::find(&self.environment, stored)?.name;
        Arc::make_mut(&mut self.projectors).insert(name, projector.to_owned());
        Ok(())
    }

    /// A store's `entry`, with any projector that the operator gave it.
    fn paired(&self, entry: Entry) -> Entry {
        self.projectors.get(&entry.name).into_iter().fold(entry, |entry, path| entry.with_projector(path))
    }

    fn stored(&self, name: &str) -> Result<Entry, onecopy_store::Error> {
        stored::find(&self.environment, name).map(|entry| self.paired(entry))
    }

    /// `name`, or with none that of the operator's only model, or else of the only one that there is.
    pub async fn name_or_only(&self, name: Option<String>) -> Outcome<String> {
        let mut names = match name {
            Some(name) => return Ok(name),
            None if self.featured.is_empty() => self.entries().await?.into_iter().map(|entry| entry.name).collect(),
            None => Vec::from_iter(self.featured.values().map(|names| names[0].clone())),
        };
        let problem = format!("model is required, since the server has {} models", names.len());
        names.pop().filter(|_| names.is_empty()).ok_or_else(|| Failure::bad_request(problem))
    }

    /// Whether a model that is made under this name would take the place of one of the operator's.
    pub fn is_reserved(&self, name: &str) -> bool {
        let key = |name: &str| OllamaName::parse(name).map(|name| name.key());
        self.featured.values().flatten().any(|own| key(own).is_some_and(|own| Some(own) == key(name)))
    }

    pub fn is_named_by_operator(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    fn position(&self, name: &str) -> Option<usize> {
        let name = tagged(name);
        self.named.iter().position(|own| own.name.eq_ignore_ascii_case(&name))
    }

    /// The entry is made anew each time, since the file may have been replaced.
    fn own_entry(&self, index: usize) -> Result<Entry, onecopy_store::Error> {
        let offered = &self.named[index];
        Entry::unlisted(offered.name.clone(), self.current(offered))
    }

    /// A store is asked each time, since an update moves the model's files.
    fn current(&self, offered: &Offered) -> LocalModel {
        let found = offered.stored.as_ref().and_then(|name| self.stored(name).ok());
        found.map_or_else(|| offered.model.clone(), |entry| entry.model)
    }

    /// As [`Self::find`], but it blocks.
    pub fn entry(&self, name: &str) -> Result<Entry, onecopy_store::Error> {
        self.position(name).map_or_else(|| self.stored(name), |at| self.own_entry(at))
    }

    pub async fn find(&self, name: &str) -> Outcome<Entry> {
        Ok(self.find_weights(name).await?.0)
    }

    pub async fn find_weights(&self, name: &str) -> Outcome<(Entry, Weights)> {
        let (catalog, name) = (self.clone(), name.to_owned());
        blocking(move || {
            let entry = catalog.entry(&name)?;
            let weights = Weights::of(&entry.model)?;
            Ok((entry, weights))
        })
        .await
    }

    /// Whether the operator named this file, under whatever name.
    pub fn is_operators(&self, weights: &Weights) -> bool {
        self.named.iter().any(|offered| Weights::of(&self.current(offered)).is_ok_and(|own| own.path == weights.path))
    }

    pub async fn entries(&self) -> Outcome<Vec<Entry>> {
        let catalog = self.clone();
        blocking(move || {
            let own = (0..catalog.named.len()).filter_map(|index| catalog.own_entry(index).ok());
            let stored = stored::entries(&catalog.environment)
                .into_iter()
                .filter(|entry| !catalog.is_named_by_operator(&entry.name))
                .map(|entry| catalog.paired(entry));
            Ok(own.chain(stored).collect())
        })
        .await
    }
}

pub fn tagged(name: &str) -> String {
    if name.contains(':') { name.to_owned() } else { format!("{name}:latest") }
}
