//! LM Studio's folder, which holds a repository's files under `OWNER/REPO/`.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::folder::{self, Found};
use crate::disk::{children, distinct, read_text};
use crate::hub::companions::Scope;
use crate::names::{HubName, RepoId};

/// The models' folder of each of LM Studio's homes: the one that it points to, today's default and the older one.
pub fn roots(user: &Path) -> Vec<PathBuf> {
    let pointer = read_text(&user.join(".lmstudio-home-pointer")).ok();
    let pointed = pointer.map(|text| PathBuf::from(text.trim())).filter(|home| home.is_absolute());
    let older = Some(user.join(".cache").join("lm-studio")).filter(|home| home.is_dir());
    let homes = pointed.into_iter().chain([user.join(".lmstudio")]).chain(older);
    distinct(homes.map(|home| chosen_folder(&home).unwrap_or_else(|| home.join("models"))))
}

fn chosen_folder(home: &Path) -> Option<PathBuf> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Settings {
        downloads_folder: PathBuf,
    }
    let settings: Settings = serde_json::from_str(&read_text(&home.join("settings.json")).ok()?).ok()?;
    Some(settings.downloads_folder).filter(|folder| folder.is_absolute())
}

pub fn find(roots: &[PathBuf], name: &HubName) -> Option<Found> {
    // A folder matches in any letter case, and an exact match comes first.
    let spelt = |folder: &Path, wanted: &str| {
        let mut found = children(folder).unwrap_or_default();
        found.retain(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.sort_by_key(|(name, _)| name != wanted);
        found
    };
    roots.iter().flat_map(|root| spelt(root, &name.repo.owner)).find_map(|(owner, folder)| {
        let repos = spelt(&folder, &name.repo.name);
        repos
            .iter()
            .find_map(|(repo, folder)| folder::find(folder, &RepoId::new(&owner, repo)?, &[], name, Scope::Folder))
    })
}

pub fn all(roots: &[PathBuf]) -> Vec<Found> {
    let mut all = Vec::new();
    for root in roots {
        let owners = children(root).unwrap_or_default();
        all.extend(loose(root, &owners));
        for (owner, folder) in &owners {
            let repos = children(folder).unwrap_or_default();
            all.extend(loose(folder, &repos));
            for (name, folder) in &repos {
                all.extend(folder::all(folder, RepoId::new(owner, name).as_ref(), &[], Scope::Folder));
            }
        }
    }
    all
}

/// Models that were put above any repository's folder.
fn loose(folder: &Path, children: &[(String, PathBuf)]) -> Vec<Found> {
    let files = children.iter().filter(|(_, path)| path.is_file()).map(|(name, _)| name.as_str());
    folder::among(folder, files, None, &[], Scope::Folder)
}
