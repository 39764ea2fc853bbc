//! The names of all the models that a repository had at a commit, so that a default or a loose quant leads to the same
//! file with no request. Models that we fetched from other commits are added.
//! They are a JSON array in `.onecopy-v2/COMMIT.models`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;

use super::Cache;
use super::receipts::FOLDER;
use crate::disk::{self, read_small};

impl Cache {
    /// There are none for a commit that only another tool or an earlier release fetched.
    pub fn listed(&self, commit: &str) -> Vec<String> {
        read_small(&self.listing(commit)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    pub(super) fn write_listing(&self, commit: &str, models: &[&str]) -> Result<()> {
        if self.listed(commit) == models {
            return Ok(());
        }
        // Whoever has the lock is writing the same names.
        let Some(_lock) = disk::try_lock(&self.blob_lock(commit))? else { return Ok(()) };
        let path = self.listing(commit);
        self.create()?;
        disk::write_whole(&path, &path.with_extension("draft"), &serde_json::to_vec(models)?)
    }

    /// Adds to a commit's listing, if it has one. The listing keeps its time, by which the snapshots are ordered.
    pub(super) fn extend_listing(&self, commit: &str, models: &[String]) -> Result<()> {
        let (path, listed) = (self.listing(commit), self.listed(commit));
        if listed.is_empty() || models.iter().all(|model| listed.contains(model)) {
            return Ok(());
        }
        let modified = path.metadata()?.modified()?;
        self.write_listing(commit, &Vec::from_iter(listed.iter().chain(models).map(String::as_str)))?;
        Ok(File::options().write(true).open(path)?.set_modified(modified)?)
    }

    pub(super) fn delete_listing(&self, commit: &str) -> Result<()> {
        let path = self.listing(commit);
        disk::delete(&path.with_extension("draft")).and(disk::delete(&path)).map(drop)
    }

    pub(super) fn listing(&self, commit: &str) -> PathBuf {
        self.root.join(FOLDER).join(format!("{commit}.models"))
    }
}
