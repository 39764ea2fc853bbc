//! Deleting our files of a model: when the user removes it, and when a newer version has arrived.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::companions::{self, Candidates};
use super::quants::{self, Variant};
use super::receipts::Receipt;
use super::{Cache, Repo};
use crate::names::HubName;

impl Cache {
    /// Deletes every version of the GGUF model that `name` means. Gives the bytes freed for each file that was ours.
    pub fn discard_named(&self, name: &HubName) -> Result<Vec<u64>> {
        let commits = self.commits_with_receipts();
        let meant = self.snapshots().iter().chain(&commits).find_map(|commit| {
            let names = self.names(commit);
            let models = quants::variants(names.iter().map(String::as_str));
            quants::named(&models, &self.listed(commit), name).map(Variant::first)
        });
        let freed = commits.iter().map(|commit| self.discard_model(commit, meant.as_deref()));
        Ok(freed.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Deletes the files that conversions are made from, except those of the commit `kept`.
    pub fn discard_checkpoint(&self, kept: Option<&str>) -> Result<Vec<u64>> {
        let is_checkpoint = |file: &str| !quants::is_model(file) && companions::kind(file).is_none();
        self.discard_all(|receipt| is_checkpoint(&receipt.name) && Some(&*receipt.commit) != kept)
    }

    /// Deletes the model whose first file is `first`, and the companions that no model of that commit is left to use.
    fn discard_model(&self, commit: &str, first: Option<&str>) -> Result<Vec<u64>> {
        let names = self.names(commit);
        let names = Vec::from_iter(names.iter().map(String::as_str));
        let models = quants::variants(names.iter().copied());
        let files = models.iter().find(|model| Some(&*model.first()) == first).map_or(&[][..], |model| &model.files);
        let freed = self.discard_all(|receipt| receipt.commit == commit && files.contains(&&*receipt.name))?;
        // The model itself is left if another program fetched it.
        let present = self.files(commit);
        let left = models.iter().filter(|model| model.files != files || present.contains_key(model.files[0]));
        // A model uses the best companion that is here, until a better one that was begun has arrived.
        let listed = self.listed(commit);
        let here = Candidates::of(present.keys().map(String::as_str), &listed);
        let begun = Candidates::of(names.iter().copied(), &listed);
        let used = Vec::from_iter(
            left.flat_map(|model| [here.files_of(model.files[0]), begun.files_of(model.files[0])].concat()),
        );
        let is_unused = |name: &str| companions::kind(name).is_some() && !used.contains(&name);
        Ok([freed, self.discard_all(|receipt| receipt.commit == commit && is_unused(&receipt.name))?].concat())
    }

    fn discard_all(&self, is_meant: impl Fn(&Receipt) -> bool) -> Result<Vec<u64>> {
        self.receipts().into_iter().filter(is_meant).filter_map(|receipt| self.discard(&receipt).transpose()).collect()
    }

    fn commits_with_receipts(&self) -> BTreeSet<String> {
        self.receipts().into_iter().map(|receipt| receipt.commit).collect()
    }

    /// The files of a commit that are here, and those that we began to download.
    fn names(&self, commit: &str) -> BTreeSet<String> {
        let begun = self.receipts().into_iter().filter(|receipt| receipt.commit == commit).map(|receipt| receipt.name);
        self.files(commit).into_keys().chain(begun).collect()
    }
}

impl Repo {
    /// Deletes our older versions of the model whose first file is `first`. One that has not changed takes no space, so it
    /// stays, and so does the path that `pull` gave for it. `former` is the file that the model's name led to before.
    pub fn discard_older(&self, first: &str, former: Option<&Path>) -> Result<()> {
        // Offline, it is unknown what is outdated.
        if self.id_of(first).is_none() {
            return Ok(());
        }
        let (cache, receipts, commits) = (&self.cache, self.cache.receipts(), self.cache.commits_with_receipts());
        let quant = |file: &str| quants::quant(file).map(str::to_ascii_lowercase);
        let is_former = |file: &str| commits.iter().any(|commit| former == Some(&cache.snapshot(commit).join(file)));
        // A model may have been split into shards, joined, renamed or moved.
        let is_forerunner = |own: &str| {
            !self.has(own)
                && (quants::stem(own) == quants::stem(first) || (is_former(own) && quant(own) == quant(first)))
        };
        for commit in &commits {
            let is_version = |model: &&Variant<'_>| {
                (model.first() == first && *commit != self.commit) || is_forerunner(&model.first())
            };
            let (names, present) = (cache.names(commit), cache.files(commit));
            let names = Vec::from_iter(names.iter().map(String::as_str));
            let is_outdated = |name: &&str| {
                receipts
                    .iter()
                    .any(|old| old.commit == *commit && old.name == *name && self.id_of(name) != Some(&old.id))
            };
            let candidates = Candidates::of(names.iter().copied(), &cache.listed(commit));
            for model in quants::variants(names.iter().copied()).iter().filter(is_version) {
                let beside = candidates.files_of(model.files[0]);
                let is_partial =
                    model.missing().is_some() || model.files.iter().any(|file| !present.contains_key(*file));
                if is_partial || beside.iter().chain(&model.files).any(is_outdated) {
                    cache.discard_model(commit, Some(&model.first()))?;
                }
            }
        }
        Ok(())
    }
}
