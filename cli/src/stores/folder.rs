//! A folder that holds some of a Hugging Face repository's files, under their names there.

use std::path::{Path, PathBuf};

use crate::hub::{ModelName, RepoId, choice, files_under};

/// A model's file, or the first of its shards that is there.
pub struct Found {
    /// As `owner/repo:QUANT`.
    pub name: Option<String>,
    pub path: PathBuf,
    /// Whether all of its shards are there.
    pub is_whole: bool,
}

/// The model that `name` asks for, if all of it is here.
pub fn find(folder: &Path, name: &ModelName) -> Option<PathBuf> {
    let files = files_under(folder);
    Some(path_of(folder, choice::choose(files.keys().map(String::as_str), name).ok()?[0]))
}

pub fn all(folder: &Path, repo: Option<&RepoId>) -> Vec<Found> {
    let files = files_under(folder);
    let variants = choice::variants(files.keys().map(String::as_str));
    let found = variants.iter().map(|variant| Found {
        name: repo.map(|repo| format!("{repo}:{}", variant.label(&variants))),
        path: path_of(folder, variant.files[0]),
        is_whole: variant.missing().is_none(),
    });
    found.collect()
}

fn path_of(folder: &Path, file: &str) -> PathBuf {
    folder.join(file.split('/').collect::<PathBuf>())
}
