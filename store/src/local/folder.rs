//! A folder that holds some of a Hugging Face repository's files, under their names there.

use std::path::{Path, PathBuf};

use crate::disk::files_under;
use crate::hub::quants::{self, Variant};
use crate::names::{HubName, RepoId};

/// A model's file, or the first of its shards that is there.
pub struct Found {
    /// Its name as `owner/repo:QUANT`, if it is in a repository's folder.
    pub name: Option<String>,
    pub path: PathBuf,
    /// Whether all of its shards are there.
    pub is_whole: bool,
}

impl Found {
    /// Its name as Ollama spells a repository's model.
    pub fn full_name(&self) -> Option<String> {
        self.name.as_ref().map(|name| format!("hf.co/{name}"))
    }
}

/// The model that `name` asks for, if all of it is here. `repo` is how the folder spells its repository.
pub fn find(folder: &Path, repo: &RepoId, name: &HubName) -> Option<Found> {
    let files = files_under(folder);
    let variants = quants::variants(files.keys().map(String::as_str));
    Some(found(folder, Some(repo), quants::named(&variants, name)?, &variants)).filter(|found| found.is_whole)
}

pub fn all(folder: &Path, repo: Option<&RepoId>) -> Vec<Found> {
    let files = files_under(folder);
    let variants = quants::variants(files.keys().map(String::as_str));
    variants.iter().map(|variant| found(folder, repo, variant, &variants)).collect()
}

fn found(folder: &Path, repo: Option<&RepoId>, variant: &Variant<'_>, all: &[Variant<'_>]) -> Found {
    Found {
        name: repo.map(|repo| format!("{repo}:{}", variant.label(all))),
        path: folder.join(variant.files[0].split('/').collect::<PathBuf>()),
        is_whole: variant.missing().is_none(),
    }
}
