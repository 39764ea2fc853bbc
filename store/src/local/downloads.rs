//! What has been downloaded from the hub, by us or by its other clients, and what we converted.

use std::collections::HashSet;

use super::folder::{self, Found};
use crate::convert::Precision;
use crate::hub::companions::Scope;
use crate::hub::{Cache, HubSettings};
use crate::model::Preset;
use crate::names::{HubName, RepoId};

pub fn find(settings: &HubSettings, name: &HubName) -> Option<Found> {
    Cache::spellings(settings, &name.repo).find_map(|repo| {
        let cache = Cache::new(settings, &repo);
        let within = |commit: &String| {
            folder::find(&cache.snapshot(commit), &repo, &cache.listed(commit), name, Scope::Repository)
        };
        let downloaded = cache.snapshots().iter().find_map(within);
        downloaded.or_else(|| converted(&cache, &repo, Precision::from_quant(name.quant.as_deref())?))
    })
}

pub fn all(settings: &HubSettings) -> Vec<Found> {
    let mut all = Vec::new();
    for repo in Cache::repos(settings) {
        let cache = Cache::new(settings, &repo);
        // Snapshots of several commits link to the same blobs.
        let mut blobs = HashSet::new();
        let within = |commit: String| {
            folder::all(&cache.snapshot(&commit), Some(&repo), &cache.listed(&commit), Scope::Repository)
        };
        let downloaded = cache.snapshots().into_iter().flat_map(within);
        all.extend(downloaded.filter(|found| blobs.insert((found.path.canonicalize().ok(), found.is_whole))));
        all.extend(Precision::ALL.into_iter().filter_map(|precision| converted(&cache, &repo, precision)));
    }
    all
}

fn converted(cache: &Cache, repo: &RepoId, precision: Precision) -> Option<Found> {
    let path = cache.converted(precision.name());
    let name = Some(format!("{repo}:{}", precision.name()));
    path.is_file().then_some(Found { name, path, is_whole: true, preset: Preset::default() })
}
