//! A model's header and tokenizer without its weights, for the routes that only tokenize.

use std::sync::{Arc, Mutex, PoisonError};

use onecopy::{Header, Tokenizer};
use onecopy_store::catalog::Entry;
use onecopy_store::model::Preset;

use crate::catalog::Weights;
use crate::failure::{Outcome, blocking};
use crate::http::body::Arrival;
use crate::service::Service;

pub struct Vocabulary {
    pub header: Header,
    pub tokenizer: Tokenizer,
}

/// The tokens that the file puts before and after a whole text, such as BERT's `[CLS]` and `[SEP]`.
pub fn markers(tokenizer: &Tokenizer) -> [Vec<u32>; 2] {
    let opening = tokenizer.encode("");
    let closing = tokenizer.encode_for_embedding("").split_off(opening.len());
    [opening, closing]
}

/// The one that was used last. Clients ask many times in a row, and a large tokenizer takes a while to build.
#[derive(Default)]
pub struct LastVocabulary(Mutex<Option<(Weights, Arc<Vocabulary>)>>);

impl LastVocabulary {
    fn get(&self, entry: &Entry, weights: Weights) -> Outcome<Arc<Vocabulary>> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, known)) = last.as_ref().filter(|(own, _)| own.matches(&weights)) {
            return Ok(known.clone());
        }
        let header = entry.model.preview()?.header;
        let vocabulary = Arc::new(Vocabulary { tokenizer: Tokenizer::new(header.metadata())?, header });
        Ok(last.insert((weights, vocabulary)).1.clone())
    }
}

/// Has `work` use the vocabulary of the model called `name`, and the settings that are stored under that. It takes a place
/// in the queue and a turn, as a prompt's preparation does.
pub async fn with_vocabulary<T: Send + 'static>(
    service: Arc<Service>,
    name: &str,
    arrival: Arrival,
    work: impl FnOnce(&Vocabulary, &Preset) -> Outcome<T> + Send + 'static,
) -> Outcome<T> {
    let (place, (entry, weights)) = (service.join_queue()?, service.catalog.find_weights(name).await?);
    let turn = service.preparations.clone().acquire_owned().await;
    blocking(move || {
        let _held = (arrival, place, turn);
        work(&*service.last_vocabulary.get(&entry, weights)?, entry.model.preset())
    })
    .await
}
