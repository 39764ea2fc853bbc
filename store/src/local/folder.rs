//! A folder that holds some of a Hugging Face repository's files, under their names there.

use std::path::{Path, PathBuf};

use crate::disk::files_under;
use crate::hub::companions::{Candidates, Scope};
use crate::hub::quants::{self, Variant};
use crate::model::{Companion, LocalModel, Preset};
use crate::names::{HubName, RepoId};

/// A model's file, or the first of its shards that is there.
pub struct Found {
    /// Its name as `owner/repo:QUANT`, if it is in a repository's folder.
    pub name: Option<String>,
    pub path: PathBuf,
    /// Whether all of its shards are there.
    pub is_whole: bool,
    /// This has only its companions.
    pub preset: Preset,
}

impl Found {
    /// Its name as Ollama spells a repository's model.
    pub fn full_name(&self) -> Option<String> {
        self.name.as_ref().map(|name| format!("hf.co/{name}"))
    }

    pub fn model(&self) -> LocalModel {
        LocalModel::with(self.path.clone(), self.preset.clone())
    }
}

/// The model that `name` asks for, if all of it is here. `repo` is how the folder spells its repository, and
/// `listed` is all of the repository's models, if they are known.
pub fn find(folder: &Path, repo: &RepoId, listed: &[String], name: &HubName, scope: Scope) -> Option<Found> {
    let files = files_under(folder);
    let contents = Contents::of(folder, files.keys().map(String::as_str), listed, scope);
    Some(contents.found(Some(repo), listed, quants::named(&contents.variants, listed, name)?))
        .filter(|found| found.is_whole)
}

pub fn all(folder: &Path, repo: Option<&RepoId>, listed: &[String], scope: Scope) -> Vec<Found> {
    among(folder, files_under(folder).keys().map(String::as_str), repo, listed, scope)
}

/// The models among some of a folder's files.
pub fn among<'a>(
    folder: &'a Path,
    files: impl Iterator<Item = &'a str>,
    repo: Option<&RepoId>,
    listed: &[String],
    scope: Scope,
) -> Vec<Found> {
    let contents = Contents::of(folder, files, listed, scope);
    contents.variants.iter().map(|variant| contents.found(repo, listed, variant)).collect()
}

struct Contents<'a> {
    folder: &'a Path,
    candidates: Candidates<'a>,
    variants: Vec<Variant<'a>>,
    scope: Scope,
}

impl<'a> Contents<'a> {
    fn of(folder: &'a Path, files: impl Iterator<Item = &'a str>, listed: &[String], scope: Scope) -> Self {
        let files = Vec::from_iter(files);
        Self {
            folder,
            variants: quants::variants(files.iter().copied()),
            candidates: Candidates::of(files, listed),
            scope,
        }
    }

    fn found(&self, repo: Option<&RepoId>, listed: &[String], variant: &Variant<'a>) -> Found {
        let path = |variant: &Variant<'_>| self.folder.join(variant.files[0].split('/').collect::<PathBuf>());
        Found {
            name: repo.map(|repo| format!("{repo}:{}", variant.label(&self.variants, listed))),
            path: path(variant),
            is_whole: variant.missing().is_none(),
            preset: Companion::found_by(|wanted| {
                // LM Studio downloads a repository's projector with its model, whatever the name.
                let scope =
                    if wanted == Companion::Projector && repo.is_some() { Scope::Repository } else { self.scope };
                self.candidates.choose(wanted, variant.files[0], scope).as_ref().map(path)
            }),
        }
    }
}
