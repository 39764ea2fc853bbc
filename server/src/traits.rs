//! What a listing says of a model that takes its whole header to find. Clients ask for one every few seconds.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use onecopy::frontend::{self, ChosenTemplate};
use onecopy_store::catalog::Entry;
use onecopy_store::model::{Preview, family_number};

#[derive(Clone, Default)]
pub struct Traits {
    pub capabilities: Vec<&'static str>,
    pub model_context: Option<usize>,
    pub width: Option<usize>,
}

/// Those of the last listing, by each model's digest and stored template.
#[derive(Default)]
pub struct KnownTraits(Mutex<HashMap<(String, Option<String>), Traits>>);

impl KnownTraits {
    /// The traits of each of `entries`, which are empty if its header cannot be read. It blocks.
    pub fn of_all(&self, entries: &[Entry], chosen: Option<&ChosenTemplate>) -> Vec<Traits> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::take(&mut *known);
        let of = |entry: &Entry| {
            let key = (entry.digest.clone(), entry.model.preset().template.clone());
            let found = earlier.get(&key).cloned().or_else(|| read(entry, chosen));
            known.extend(found.clone().map(|traits| (key, traits)));
            found.unwrap_or_default()
        };
        entries.iter().map(of).collect()
    }
}

fn read(entry: &Entry, chosen: Option<&ChosenTemplate>) -> Option<Traits> {
    let Preview { header, preset, .. } = entry.model.preview().ok()?;
    Some(Traits {
        capabilities: frontend::capabilities(&header, chosen, preset.template.as_deref()),
        model_context: frontend::model_context(&header).ok().or_else(|| family_number(&header, "context_length")),
        width: family_number(&header, "embedding_length"),
    })
}
