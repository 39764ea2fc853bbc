//! Files, folders and locks, in the stores that we read and in those that we write.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use crate::progress::Observer;
use crate::text::decode_text;

/// The most that is read of a manifest, a prompt or a file of settings. Real ones have a few kilobytes.
pub const MAX_SMALL_FILE: u64 = 16 << 20;

/// Waits for the lock at `path`, which lasts until the result is dropped or the process ends, however it ends.
pub fn lock(path: &Path, job: &str, observer: &Observer) -> Result<File> {
    match try_lock(path)? {
        Some(lock) => Ok(lock),
        None => observer.wait(format_args!("Waiting for another process to finish {job}"), || try_lock(path)),
    }
}

/// `None` if somebody holds it.
pub fn try_lock(path: &Path) -> Result<Option<File>> {
    let open = || File::options().create(true).write(true).truncate(false).open(path);
    let file = create_parent(path).and_then(|()| open()).map_err(cannot_write(path))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error)
            .with_context(|| format!("cannot lock {}; set HF_HOME to a folder on a local disk", path.display())),
    }
}

/// Has `write` make the file `temporary`, which nobody else may be writing, and then gives it the name `path`. So a
/// full disk or a kill leaves the old file, and never half of the new one.
///
/// A link, a pipe or a device at `path` is written directly, since the new name would take its place.
pub fn replace_file(path: &Path, temporary: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    if path.symlink_metadata().is_ok_and(|about| !about.is_file()) {
        return write(path);
    }
    write(temporary)
        .and_then(|()| File::options().write(true).open(temporary)?.sync_all())
        .and_then(|()| fs::rename(temporary, path))
        .inspect_err(|_| drop(fs::remove_file(temporary)))
}

/// Writes a small file, which has its name only when it is whole. The caller holds a lock that covers `temporary`.
pub fn write_whole(path: &Path, temporary: &Path, bytes: &[u8]) -> Result<()> {
    create_parent(path)
        .and_then(|()| replace_file(path, temporary, |to| fs::write(to, bytes)))
        .map_err(cannot_write(path))
}

/// Deletes a file or a link, and gives the bytes freed: 0 if the file has another name, and `None` if nothing is there.
pub fn delete(path: &Path) -> Result<Option<u64>> {
    match path.symlink_metadata().and_then(|about| fs::remove_file(path).map(|()| about)) {
        Ok(about) => Ok(Some(if about.is_file() && links(&about) == 1 { about.len() } else { 0 })),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot delete {}", path.display())),
    }
}

#[cfg(unix)]
fn links(about: &fs::Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::nlink(about)
}

/// The standard library cannot count them on Windows.
#[cfg(not(unix))]
fn links(_: &fs::Metadata) -> u64 {
    1
}

/// Removes every folder at or under `folder` that holds no file. Links are not followed.
pub fn prune(folder: &Path) {
    let inside = fs::read_dir(folder).into_iter().flatten().flatten();
    inside.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).for_each(|entry| prune(&entry.path()));
    let _ = fs::remove_dir(folder);
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge)
}

pub fn cannot_write(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| {
        let advice = match is_full(&error) {
            true => "free some space and run this again, or set HF_HOME to a folder on another disk",
            false => "set HF_HOME to a folder that you can write to",
        };
        anyhow!("cannot write {}: {error}; {advice}", path.display())
    }
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Sizes by `/`-separated name. Links to files are followed, and broken ones left out.
pub fn files_under(folder: &Path) -> BTreeMap<String, u64> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_under(&entry.path()).into_iter().map(|(inner, size)| (format!("{name}/{inner}"), size)));
        } else if let Some(size) = size_of_file(&entry.path()) {
            files.insert(name, size);
        }
    }
    files
}

pub fn size_of_file(path: &Path) -> Option<u64> {
    path.metadata().ok().filter(fs::Metadata::is_file).map(|about| about.len())
}

pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    // Asked before opening, since opening a named pipe waits for a writer.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SMALL_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_SMALL_FILE {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_SMALL_FILE >> 20)));
    }
    Ok(bytes)
}

/// A small file that a person may have saved, in any of the encodings of [`decode_text`].
pub fn read_text(path: &Path) -> io::Result<String> {
    decode_text(&read_small(path)?).map(String::from).map_err(io::Error::other)
}

/// The names and paths of what is in a folder, in order. Names that are not Unicode are left out.
pub fn children(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let named = |entry: fs::DirEntry| Some((entry.file_name().into_string().ok()?, entry.path()));
    let mut children: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(named).collect();
    children.sort_unstable();
    Ok(children)
}

/// `folders` less any that is an earlier one by another path.
pub fn distinct(folders: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    folders.into_iter().filter(|folder| seen.insert(folder.canonicalize().unwrap_or_else(|_| folder.clone()))).collect()
}
