//! What clients are told of a model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use onecopy_loader::gguf::{ShardName, Stamp};

use crate::disk::read_small;
use crate::error::Error;
use crate::fetch::{is_hex, sha256};
use crate::model::{LocalModel, Named, StoreKind, family, quant, rounded};

/// What is known of each model, by its first file. Clients ask for the list every few seconds, and a header may have megabytes.
static KNOWN: Mutex<BTreeMap<PathBuf, (Vec<Stamp>, Facts)>> = Mutex::new(BTreeMap::new());

/// A model that can be used, with what a listing says of it.
#[derive(Debug, Clone)]
pub struct Entry {
    /// This is the same for every spelling: `llama3.2:latest`, `hf.co/owner/repo:Q4_K_M`.
    pub name: String,
    /// Where it is kept.
    pub store: StoreKind,
    /// The bytes in the files of its weights and of its projector.
    pub size: u64,
    /// When its manifest, or else its file, was written.
    pub modified: SystemTime,
    /// 64 hexadecimal digits, which change when the model does.
    pub digest: String,
    /// Its architecture, such as `llama`.
    pub family: String,
    /// The number of its weights.
    pub parameter_count: u64,
    /// That number as Ollama rounds it: `3.2B`.
    pub parameter_size: String,
    /// Its recipe, such as `Q4_K_M`.
    pub quantization: String,
    /// Its files and settings.
    pub model: LocalModel,
}

impl Entry {
    /// Describes a model that is in no store's list, such as a file that the server was given, under `name`.
    pub fn unlisted(name: String, model: LocalModel) -> Result<Self, Error> {
        Self::of(Named { name, store: StoreKind::Cache, model, manifest: None })
    }

    /// The same model, with this projector in the place of any that it has.
    #[must_use]
    pub fn with_projector(self, path: &Path) -> Self {
        let (weights, model) =
            (self.size.saturating_sub(self.model.projector_bytes()), self.model.with_projector(path));
        Self { size: weights + model.projector_bytes(), model, ..self }
    }

    pub(super) fn of(found: Named) -> Result<Self, Error> {
        let name = found.name.clone();
        Ok(Self::read(found).with_context(|| format!("cannot use {name:?}"))?)
    }

    fn read(Named { name, store, model, manifest }: Named) -> Result<Self> {
        let written = Written::of(model.path())?;
        let Facts { size, family, parameter_count, quantization } = Facts::remembered(&model)?;
        ensure!(family != "clip", Error::Unsupported("unsupported vision projector in place of a model".into()));
        let (digest, modified) = match manifest {
            Some(manifest) => (sha256(read_small(&manifest)?), Written::of(&manifest)?.modified),
            None => (file_digest(model.path(), written), written.modified),
        };
        let (size, parameter_size) = (size + model.projector_bytes(), rounded(parameter_count));
        Ok(Self { name, store, size, modified, digest, family, parameter_count, parameter_size, quantization, model })
    }
}

#[derive(Clone, Copy)]
struct Written {
    length: u64,
    modified: SystemTime,
}

impl Written {
    fn of(path: &Path) -> Result<Self> {
        let read = || path.metadata().and_then(|about| Ok(Self { length: about.len(), modified: about.modified()? }));
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}

#[derive(Clone)]
struct Facts {
    size: u64,
    family: String,
    parameter_count: u64,
    quantization: String,
}

impl Facts {
    fn remembered(model: &LocalModel) -> Result<Self> {
        let stamps = model.stamps()?;
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, facts)) = known().get(model.path()).filter(|(then, _)| *then == stamps) {
            return Ok(facts.clone());
        }
        let preview = model.outline()?;
        preview.damage.map_or(Ok(()), Err)?;
        let header = &preview.header;
        let facts = Self {
            size: header.data_end(),
            family: family(header).unwrap_or_default().to_owned(),
            parameter_count: header.parameters(),
            quantization: quant(header).unwrap_or_default(),
        };
        known().insert(model.path().to_owned(), (stamps, facts.clone()));
        Ok(facts)
    }
}

/// The hub's cache names a file by its SHA-256. Any other would take too long to hash, so its size and time stand in.
fn file_digest(path: &Path, Written { length, modified }: Written) -> String {
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (name, target) = (name_of(path), name_of(&path.read_link().unwrap_or_default()));
    if is_hex(&target, 64) && ShardName::parse(&name).is_none() {
        return target;
    }
    sha256(format!("{name} {length} {}", modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos()))
}
