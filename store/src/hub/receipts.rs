//! Which files in the shared cache are ours to delete: those that we downloaded, and no other tool's.
//!
//! Each has a receipt in the repository's folder, at `.onecopy-v2/COMMIT/NAME.fetched`, which holds its hash. It is
//! written when the download begins, and again after its last byte. So a file that is newer than its receipt was finished
//! by another tool. A receipt of version 1 was written only at the start.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Cache;
use crate::disk::{self, cannot_write, create_parent, files_under};
use crate::fetch::{BlobId, partial_of};

pub(super) const FOLDER: &str = ".onecopy-v2";
const FOLDER_V1: &str = ".onecopy-v1";
const SUFFIX: &str = ".fetched";

/// A file that we downloaded, or began to.
pub struct Receipt {
    pub commit: String,
    pub name: String,
    pub(super) id: BlobId,
    /// The folder of its version.
    folder: &'static str,
    path: PathBuf,
    /// Whether another tool brought the file after we had given up.
    is_overtaken: bool,
}

impl Cache {
    /// Records a download that is about to start, unless another tool has brought its bytes.
    pub(super) fn claim(&self, commit: &str, name: &str, id: &BlobId) -> Result<()> {
        self.create()?;
        let receipts = self.receipts();
        // A mirror may have another file under the same commit. The old one is then kept track of as if it had its own.
        if let Some(old) = receipts.iter().find(|old| old.commit == commit && old.name == name && old.id != *id) {
            let moved = self.receipt(old.folder, &format!("{commit}-{}", old.id.as_str()), name);
            create_parent(&moved).and_then(|()| fs::rename(&old.path, &moved)).map_err(cannot_write(&moved))?;
        }
        let is_ours = receipts.iter().any(|receipt| receipt.id == *id && !receipt.is_overtaken);
        if self.blob(id.as_str()).exists() && !is_ours {
            return Ok(());
        }
        self.write_receipt(commit, name, id)
    }

    pub(super) fn write_receipt(&self, commit: &str, name: &str, id: &BlobId) -> Result<()> {
        let receipt = self.receipt(FOLDER, commit, name);
        disk::write_whole(&receipt, &receipt.with_extension("draft"), id.as_str().as_bytes())?;
        disk::delete(&self.receipt(FOLDER_V1, commit, name)).map(drop)
    }

    pub fn receipts(&self) -> Vec<Receipt> {
        let modified = |path: &Path| path.metadata().and_then(|about| about.modified()).ok();
        let read = |folder: &'static str, file: String| {
            let (commit, name) = file.strip_suffix(SUFFIX)?.split_once('/')?;
            let path = self.receipt(folder, commit, name);
            let id = BlobId::parse(&fs::read_to_string(&path).ok()?)?;
            let blob = self.blob(id.as_str());
            // Where there are no links, the blob has moved to its name.
            let moved = || modified(&self.file(commit, name).ok().filter(|file| !file.is_symlink())?);
            let written = modified(&blob).or_else(moved);
            let is_newer = folder == FOLDER && written > modified(&path);
            let is_overtaken = written.is_some() && (is_newer || partial_of(&blob).exists());
            Some(Receipt { commit: commit.to_owned(), name: name.to_owned(), id, folder, path, is_overtaken })
        };
        let within =
            |folder| files_under(&self.root.join(folder)).into_keys().filter_map(move |file| read(folder, file));
        [FOLDER, FOLDER_V1].into_iter().flat_map(within).collect()
    }

    /// Deletes the file, and its bytes unless another name links to them. Of a file that another tool finished, it
    /// deletes only our part. Gives the bytes freed, or `None` if nothing was ours.
    pub fn discard(&self, Receipt { commit, name, id, path, is_overtaken, .. }: &Receipt) -> Result<Option<u64>> {
        let lock = disk::try_lock(&self.blob_lock(id.as_str()))?;
        let _lock = lock.with_context(|| format!("{name} is being downloaded; stop that first"))?;
        let (blob, snapshots) = (self.blob(id.as_str()), self.root.join("snapshots"));
        if *is_overtaken {
            // The receipt goes first, since the part may be the only sign that the file is not ours.
            disk::delete(path)?;
            return disk::delete(&partial_of(&blob));
        }
        let named = disk::delete(&self.file(commit, name)?)?;
        let is_linked = blob.canonicalize().is_ok_and(|blob| {
            files_under(&snapshots).keys().any(|file| snapshots.join(file).canonicalize().is_ok_and(|to| to == blob))
        });
        let stored = if is_linked { None } else { disk::delete(&blob)? };
        let partial = disk::delete(&partial_of(&blob))?;
        disk::delete(&self.temporary_main(id.as_str()))?;
        disk::delete(path)?;

        // The hub's own client calls a repository corrupt if a branch names a commit that is not there.
        disk::prune(&self.snapshot(commit));
        if self.is_main(commit) && !self.snapshot(commit).exists() {
            disk::delete(&self.main())?;
        }
        if !self.snapshot(commit).exists() && files_under(&self.root.join(FOLDER).join(commit)).is_empty() {
            self.delete_listing(commit)?;
        }
        if files_under(&self.root).is_empty() {
            disk::prune(&self.root);
        }
        // Where there are no symbolic links, the name and the blob are one file.
        Ok(Some(named.max(stored).unwrap_or(0) + partial.unwrap_or(0)))
    }

    fn receipt(&self, folder: &str, commit: &str, name: &str) -> PathBuf {
        self.root.join(folder).join(commit).join(format!("{name}{SUFFIX}").split('/').collect::<PathBuf>())
    }
}
