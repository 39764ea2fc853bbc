//! What has been downloaded from the hub, by us or by its other clients, and what we converted.

use std::collections::HashSet;
use std::path::PathBuf;

use super::folder::{self, Found};
use crate::convert::Precision;
use crate::hub::{Cache, ModelName, Settings};

pub fn find(settings: &Settings, name: &ModelName) -> Option<PathBuf> {
    let cache = Cache::new(settings, &name.repo);
    let downloaded = cache.snapshots().iter().find_map(|commit| folder::find(&cache.snapshot(commit), name));
    let converted = || Some(cache.converted(Precision::from_quant(name.quant.as_deref())?.name()));
    downloaded.or_else(|| converted().filter(|path| path.is_file()))
}

pub fn all(settings: &Settings) -> Vec<Found> {
    let mut all = Vec::new();
    for repo in Cache::repos(settings) {
        let cache = Cache::new(settings, &repo);
        // Snapshots of several commits link to the same blobs.
        let mut blobs = HashSet::new();
        let downloaded =
            cache.snapshots().into_iter().flat_map(|commit| folder::all(&cache.snapshot(&commit), Some(&repo)));
        all.extend(downloaded.filter(|found| blobs.insert((found.path.canonicalize().ok(), found.is_whole))));
        for quant in Precision::ALL.map(Precision::name) {
            let path = cache.converted(quant);
            all.extend(path.is_file().then(|| Found { name: Some(format!("{repo}:{quant}")), path, is_whole: true }));
        }
    }
    all
}
