//! One repository's files on disk.
//!
//! Downloads use the layout of the hub's own clients, so each tool finds what the others fetched: `blobs/<hash>`
//! holds the bytes, `snapshots/<commit>/<name>` links to them, and `refs/main` names a commit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, ensure};

use super::HubSettings;
use crate::disk::{self, cannot_write, create_parent, files_under};
use crate::names::RepoId;

/// A new version must migrate the conversions of this one, or go on finding them.
const CONVERTED_VERSION: &str = "v1";

pub struct Cache {
    pub(super) root: PathBuf,
    locks: PathBuf,
    converted: PathBuf,
    name: String,
    avoids_symlinks: bool,
}

impl Cache {
    pub fn new(settings: &HubSettings, repo: &RepoId) -> Self {
        let folder = format!("models--{}--{}", repo.owner, repo.name);
        Self {
            root: settings.hub_cache.join(&folder),
            locks: settings.hub_cache.join(".locks").join(&folder),
            converted: converted_root(settings).join(&folder),
            name: repo.name.clone(),
            avoids_symlinks: settings.avoids_symlinks,
        }
    }

    /// Every repository that has downloads or conversions here.
    pub fn repos(settings: &HubSettings) -> BTreeSet<RepoId> {
        let repo = |entry: fs::DirEntry| {
            let folder = entry.file_name().into_string().ok()?;
            let (owner, name) = folder.strip_prefix("models--")?.split_once("--")?;
            RepoId::new(owner, name)
        };
        let roots = [settings.hub_cache.clone(), converted_root(settings)];
        roots.into_iter().flat_map(fs::read_dir).flatten().flatten().filter_map(repo).collect()
    }

    /// `repo`, and then those here that differ from it only in letter case, as the hub's names may.
    pub fn spellings(settings: &HubSettings, repo: &RepoId) -> impl Iterator<Item = RepoId> {
        let others = std::iter::once_with(|| Self::repos(settings)).flatten();
        [repo.clone()].into_iter().chain(others.filter(move |other| other != repo && other.is_spelling_of(repo)))
    }

    /// The commits of the main branch that have files here: the current one, then the most recently fetched.
    pub fn snapshots(&self) -> Vec<String> {
        let refs = self.root.join("refs");
        let commit_of = |name: &str| Some(fs::read_to_string(refs.join(name)).ok()?.trim().to_owned());
        let main = commit_of("main");
        let named: Vec<_> = files_under(&refs).keys().filter_map(|name| commit_of(name)).collect();
        let mut found = Vec::new();
        for entry in fs::read_dir(self.root.join("snapshots")).into_iter().flatten().flatten() {
            let commit = entry.file_name().to_string_lossy().into_owned();
            let is_main = main.as_ref() == Some(&commit);
            // We fetch only from the main branch, though another tool may have given the commit a second name.
            if is_main || !named.contains(&commit) || self.listing(&commit).exists() {
                // A folder's time also moves when an outdated file is deleted from it, so its listing's comes first.
                let times = [self.listing(&commit), entry.path()].map(|path| path.metadata().ok()?.modified().ok());
                found.push((Reverse((is_main, times)), commit));
            }
        }
        found.sort();
        found.into_iter().map(|(_, commit)| commit).collect()
    }

    /// Makes the repository's folder. The hub's own client calls one corrupt if it has no `snapshots`.
    pub(super) fn create(&self) -> Result<()> {
        let snapshots = self.root.join("snapshots");
        fs::create_dir_all(&snapshots).map_err(cannot_write(&snapshots))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The names and sizes of the files in a snapshot.
    pub fn files(&self, commit: &str) -> BTreeMap<String, u64> {
        files_under(&self.snapshot(commit))
    }

    /// Where a file of the repository goes. A name that could lead anywhere else, on any system, is refused.
    pub fn file(&self, commit: &str, name: &str) -> Result<PathBuf> {
        let mut path = self.snapshot(commit);
        for part in name.split('/') {
            // Windows drops the dots and spaces at the end of a name, and reads `\` and `:` as parts of a path.
            let is_plain = !part.trim_end_matches(['.', ' ']).is_empty()
                && !part.contains(|letter: char| letter.is_control() || letter == '\\' || letter == ':');
            ensure!(is_plain, "the repository has a file with the unsafe name {name:?}; use another repository");
            path.push(part);
        }
        Ok(path)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.root.join("blobs").join(hash)
    }

    /// The lock file that the hub's own clients take for this blob.
    pub fn blob_lock(&self, hash: &str) -> PathBuf {
        self.locks.join(format!("{hash}.lock"))
    }

    /// Records `commit` as the main branch, and makes a whole, checked blob appear under its name. The name comes last,
    /// since nothing is done again for a file that has one. The caller holds the blob's lock.
    pub fn publish(&self, commit: &str, name: &str, hash: &str) -> Result<()> {
        let (path, blob) = (self.file(commit, name)?, self.blob(hash));
        create_parent(&path).map_err(cannot_write(&path))?;
        self.set_main(commit, hash)?;
        let relative: PathBuf = name.split('/').map(|_| "..").chain(["..", "blobs", hash]).collect();
        let _ = fs::remove_file(&path);
        // Windows without developer mode has no symbolic links, and FAT has no links at all. Neither gets a copy.
        let linked =
            if self.avoids_symlinks { Err(io::ErrorKind::Unsupported.into()) } else { symlink(&relative, &path) };
        linked
            .or_else(unless_full(|| fs::hard_link(&blob, &path)))
            .or_else(unless_full(|| fs::rename(&blob, &path)))
            .map_err(cannot_write(&path))
    }

    /// The caller holds the lock of `hash`.
    pub(super) fn set_main(&self, commit: &str, hash: &str) -> Result<()> {
        if self.is_main(commit) {
            return Ok(());
        }
        disk::write_whole(&self.main(), &self.temporary_main(hash), commit.as_bytes())
    }

    pub(super) fn main(&self) -> PathBuf {
        self.root.join("refs").join("main")
    }

    pub(super) fn is_main(&self, commit: &str) -> bool {
        fs::read(self.main()).is_ok_and(|current| current == commit.as_bytes())
    }

    /// Where `refs/main` is written before it gets its name. In `refs/` it would be taken for a branch.
    pub(super) fn temporary_main(&self, hash: &str) -> PathBuf {
        self.blob(hash).with_extension("ref.incomplete")
    }

    /// Where the checkpoint goes once it is converted to `quant`.
    pub fn converted(&self, quant: &str) -> PathBuf {
        self.converted.join(format!("{}-{quant}.gguf", self.name))
    }
}

fn converted_root(settings: &HubSettings) -> PathBuf {
    settings.home.join("onecopy").join(CONVERTED_VERSION)
}

/// A link that fails for want of space is no sign that there are no links, and moving a blob breaks those that it has.
fn unless_full(other_way: impl FnOnce() -> io::Result<()>) -> impl FnOnce(io::Error) -> io::Result<()> {
    |error| if disk::is_full(&error) { Err(error) } else { other_way() }
}

#[cfg(unix)]
fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(windows)]
fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    std::os::windows::fs::symlink_file(target, link)
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{PermissionDenied, QuotaExceeded, StorageFull, Unsupported};

    #[test]
    fn a_full_disk_is_not_taken_for_one_without_links() {
        let goes_on = |kind: std::io::ErrorKind| super::unless_full(|| Ok(()))(kind.into()).is_ok();
        assert_eq!(
            [StorageFull, QuotaExceeded, PermissionDenied, Unsupported].map(goes_on),
            [false, false, true, true]
        );
    }
}
