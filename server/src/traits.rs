//! What a listing says of a model that takes its whole header to find. Clients ask for one every few seconds.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use onecopy::{Gguf, frontend};
use onecopy_store::catalog::Entry;
use onecopy_store::model::{Preview, family_number};

use crate::pool::ModelPool;

#[derive(Clone, Default)]
pub struct Traits {
    pub capabilities: Vec<&'static str>,
    pub model_context: Option<usize>,
    pub width: Option<usize>,
}

/// A model's digest, its stored template and its projector's stamp.
type Key = (String, Option<String>, String);

/// Those of the last listing.
#[derive(Default)]
pub struct KnownTraits(Mutex<HashMap<Key, Traits>>);

impl KnownTraits {
    /// The traits of each of `entries`, which are empty if its header cannot be read. It blocks.
    pub fn of_all(&self, entries: &[Entry], pool: &ModelPool) -> Vec<Traits> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::take(&mut *known);
        let of = |entry: &Entry| {
            let preset = entry.model.preset();
            let projector = format!("{:?}", Gguf::stamps(preset.projector.as_slice()).ok());
            let key = (entry.digest.clone(), preset.template.clone(), projector);
            let found = earlier.get(&key).cloned().or_else(|| read(entry, pool));
            known.extend(found.clone().map(|traits| (key, traits)));
            found.unwrap_or_default()
        };
        entries.iter().map(of).collect()
    }
}

fn read(entry: &Entry, pool: &ModelPool) -> Option<Traits> {
    let Preview { header, preset, .. } = entry.model.preview().ok()?;
    let (vision, chosen) = (pool.companions.vision_for(&header, &preset), pool.settings.chat_template.as_ref());
    Some(Traits {
        capabilities: frontend::capabilities(&header, &vision, chosen, preset.template.as_deref()),
        model_context: frontend::model_context(&header).ok().or_else(|| family_number(&header, "context_length")),
        width: family_number(&header, "embedding_length"),
    })
}
