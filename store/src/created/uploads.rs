//! Files that a server's clients send, and then name by their digests. They wait in `uploads/` for a model to take them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::disk::{self, MAX_SMALL_FILE, cannot_write, children};
use crate::environment::Environment;
use crate::error::Error;
use crate::fetch::hex;
use crate::hub::{Cache, HubSettings};
use crate::ollama::manifest::{blob_name, digits};
use crate::ollama::{self, Folder};

/// An upload that no model has taken by then is deleted when the next one begins.
const LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// The largest published models have under half of this, and come in shards.
const MAX_BYTES: u64 = 1 << 41;
const MAGIC: &[u8] = b"GGUF";

/// The file on this machine that has this SHA-256, among the uploads or in any store that names its files so.
pub fn blob(environment: &Environment, digest: &str) -> Result<Option<PathBuf>, Error> {
    let (hash, settings) = (hash_in(digest)?, HubSettings::of(environment)?);
    let (name, created) = (blob_name(&hash), Folder::of_created(&settings));
    let ours = [created.blob(&name), Folder::of_registry(&settings).blob(&name)];
    let ollamas = ollama::roots(environment).into_iter().map(|root| root.join("blobs").join(&name));
    let hubs = Cache::repos(&settings).into_iter().map(|repo| Cache::new(&settings, &repo).blob(&hash));
    let mut all = ours.into_iter().chain(ollamas).chain(hubs).chain([place(&created).join(&name)]);
    Ok(all.find(|path| path.is_file() && File::open(path).is_ok()))
}

/// A file on its way in. If this is dropped, what has arrived is deleted.
pub struct Upload {
    file: File,
    partial: PathBuf,
    hash: String,
    hasher: Sha256,
    length: u64,
    /// Its first bytes, as far as they have come.
    start: Vec<u8>,
}

impl Upload {
    /// `digest` is what the whole file must have.
    pub fn begin(environment: &Environment, digest: &str) -> Result<Self, Error> {
        let (hash, folder) = (hash_in(digest)?, place(&Folder::of_created(&HubSettings::of(environment)?)));
        let age = |path: &Path| path.metadata().ok()?.modified().ok()?.elapsed().ok();
        for (_, old) in children(&folder).unwrap_or_default().iter().filter(|(_, path)| age(path) > Some(LIFETIME)) {
            disk::delete(old)?;
        }
        let unique = getrandom::u64().map_err(|cause| Error::Failed(cause.to_string()))?;
        let partial = folder.join(format!("{}.{unique:x}.partial", blob_name(&hash)));
        let file =
            disk::create_parent(&partial).and_then(|()| File::create(&partial)).map_err(cannot_write(&partial))?;
        Ok(Self { file, partial, hash, hasher: Sha256::new(), length: 0, start: Vec::new() })
    }

    /// Adds the next bytes. A file that is not GGUF is refused as soon as it is too long for settings.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.start.extend(bytes.iter().take(MAGIC.len() - self.start.len()));
        self.length += bytes.len() as u64;
        if self.length > MAX_SMALL_FILE && self.start != MAGIC {
            return Err(not_gguf());
        }
        if self.length > MAX_BYTES {
            return Err(Error::Invalid(format!("the file is larger than {} TiB", MAX_BYTES >> 40)));
        }
        self.hasher.update(bytes);
        Ok(self.file.write_all(bytes).map_err(cannot_write(&self.partial))?)
    }

    /// Gives the file its name, if it has its digest.
    pub fn finish(mut self) -> Result<(), Error> {
        let (hash, expected) = (hex(&self.hasher.finalize_reset()), &self.hash);
        if hash != *expected {
            return Err(Error::Invalid(format!("digest mismatch: expected sha256:{expected}, and got sha256:{hash}")));
        }
        let path = self.partial.with_file_name(blob_name(expected));
        Ok(self.file.sync_all().and_then(|()| fs::rename(&self.partial, &path)).map_err(cannot_write(&path))?)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.partial);
    }
}

pub(super) fn is_one(folder: &Folder, path: &Path) -> bool {
    place(folder).canonicalize().is_ok_and(|uploads| path.parent() == Some(&uploads))
}

pub(super) fn not_gguf() -> Error {
    let remedy = "for safetensors, write FROM hf.co/OWNER/REPO, or convert them with llama.cpp";
    Error::Unsupported(format!("a model is made only of GGUF weights; {remedy}"))
}

fn place(folder: &Folder) -> PathBuf {
    folder.root().join("uploads")
}

fn hash_in(digest: &str) -> Result<String, Error> {
    let wrong = |_| Error::Invalid("invalid digest; write sha256: and 64 hexadecimal digits".into());
    digits(digest).map(str::to_ascii_lowercase).map_err(wrong)
}
