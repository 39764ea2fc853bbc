//! The requests that wait for a model to be loaded.
//!
//! Those that concern the same file keep their order. The others pass them, so that a request that waits for a busy
//! model to go holds up no other model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use tokio::sync::watch;

/// By each request's number, the files of the model that it wants and of those that it displaces.
#[derive(Default)]
pub struct Line(watch::Sender<BTreeMap<u64, BTreeSet<PathBuf>>>);

/// Dropping it leaves the line.
pub struct Place<'a> {
    line: &'a Line,
    number: u64,
}

impl Line {
    pub fn join(&self, file: &Path) -> Place<'_> {
        let mut number = 0;
        self.0.send_modify(|line| {
            number = line.last_key_value().map_or(0, |(last, _)| last + 1);
            line.insert(number, [file.to_owned()].into());
        });
        Place { line: self, number }
    }
}

impl Place<'_> {
    /// Later requests for `file` wait, or they would load it again as soon as it had gone.
    pub fn displace(&self, file: &Path) {
        self.line.0.send_modify(|line| _ = line.entry(self.number).or_default().insert(file.to_owned()));
    }

    /// Returns once no earlier request concerns any of its files.
    pub async fn reach_front(&self) {
        let is_first = |line: &BTreeMap<_, BTreeSet<_>>| {
            line.range(..self.number).all(|(_, files)| files.is_disjoint(&line[&self.number]))
        };
        let _ = self.line.0.subscribe().wait_for(is_first).await;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.line.0.send_modify(|line| _ = line.remove(&self.number));
    }
}
