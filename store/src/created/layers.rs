//! Puts a new model's layers into the folder.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use onecopy_loader::gguf::Gguf;
use serde_json::json;

use super::{invalid, uploads};
use crate::disk::{self, MAX_SMALL_FILE, cannot_write};
use crate::fetch::{is_hex, sha256};
use crate::model::{Layer, LocalModel, modified_at};
use crate::names::OllamaName;
use crate::ollama::Folder;
use crate::ollama::manifest::{blob_name, digits};
use crate::progress::Observer;

/// A layer, with its content.
pub enum Part {
    /// The file is shared.
    File(Layer, PathBuf),
    Bytes(Layer, Vec<u8>),
}

impl Part {
    pub fn of_bytes(kind: &str, bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() as u64 > MAX_SMALL_FILE {
            return Err(invalid(format_args!("its {kind} layer is larger than {} MiB", MAX_SMALL_FILE >> 20)));
        }
        Ok(Self::Bytes(Layer::new(kind, &sha256(&bytes), bytes.len() as u64), bytes))
    }

    fn layer(&self) -> Layer {
        let (Self::File(layer, _) | Self::Bytes(layer, _)) = self;
        Layer { path: None, ..layer.clone() }
    }
}

/// A layer for a file, and the path that has no symbolic link in it.
///
/// Stores name a file by its SHA-256, and never change it. Any other would take long to hash, and may be rewritten. So its
/// path and its stamp stand in for its digest, and its time is kept, to tell of a change.
pub fn of_file(kind: &str, path: &Path) -> Result<(Layer, PathBuf)> {
    let find = || io::Result::Ok((path.canonicalize()?, path.metadata()?));
    let (path, about) = find().with_context(|| format!("cannot read {}", path.display()))?;
    let (name, size) = (path.file_name().unwrap_or_default().to_string_lossy(), about.len());
    let layer = match name.strip_prefix("sha256-").unwrap_or(&name) {
        hash if is_hex(hash, 64) => Layer::new(kind, hash, size),
        _ => {
            let stamps = Gguf::stamps(std::slice::from_ref(&path))?;
            let identity = format!("{path:?} {:?}", Vec::from_iter(stamps.iter().map(|stamp| stamp.identity())));
            Layer { modified: modified_at(&about), ..Layer::new(kind, &sha256(identity), size) }
        }
    };
    Ok((layer, path))
}

/// Gives the model its name once all its `parts` are there. After a failure, any model that had the name is as it was.
pub fn store(folder: &Folder, name: &OllamaName, parts: &[Part], observer: &Observer) -> Result<LocalModel> {
    let manifest = |layers: &[Layer]| json!({ "schemaVersion": 2, "layers": layers }).to_string().into_bytes();
    let pending = folder.begin(name, &manifest(&Vec::from_iter(parts.iter().map(Part::layer))), observer)?;
    let layers = parts.iter().map(|part| put(folder, name, part, observer)).collect::<Result<Vec<_>>>();
    match layers.and_then(|layers| pending.record(&manifest(&layers), observer)) {
        Ok(()) => pending.finish(observer),
        Err(error) => {
            let _ = pending.abandon(observer);
            Err(error)
        }
    }
}

fn put(folder: &Folder, name: &OllamaName, part: &Part, observer: &Observer) -> Result<Layer> {
    let mut layer = part.layer();
    let blob = folder.blob(&blob_name(digits(&layer.digest)?));
    if disk::size_of_file(&blob).is_some_and(|size| layer.size.is_none_or(|listed| listed == size)) {
        return Ok(layer);
    }
    disk::create_parent(&blob).map_err(cannot_write(&blob))?;
    disk::delete(&blob)?;
    match part {
        // The name's lock is held, so nobody else writes this draft.
        Part::Bytes(_, bytes) => disk::write_whole(&blob, &blob.with_extension(sha256(name.key()) + ".draft"), bytes)?,
        Part::File(_, path) if uploads::is_one(folder, path) => fs::rename(path, &blob).map_err(cannot_write(&blob))?,
        // A link to a symbolic link would be another of those.
        Part::File(_, path) => match path.canonicalize().and_then(|path| fs::hard_link(path, &blob)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                return Err(cause).with_context(|| format!("cannot read {}", path.display()));
            }
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                let path = std::path::absolute(path)?;
                layer.path = Some(path.to_str().with_context(|| format!("{path:?} is not Unicode"))?.to_owned());
                observer
                    .warn(format_args!("{name} needs {path:?} to stay there, since it cannot be linked: {cause}"))?;
            }
            _ => {}
        },
    }
    Ok(layer)
}
