//! What the scheduler is told of a model, and what it asks of the machine.

use std::sync::MutexGuard;

use super::Encoder;
use super::draft::{Drafters, StepTimes};
use crate::platform::Instant;
use crate::program::FIRST_VIEW_TOKEN;
use crate::state::Author;
use crate::{Error, Pooling, Result};

#[derive(Debug, Clone)]
pub struct Limits {
    pub context: usize,
    pub vocabulary: usize,
    /// The tokens that are never sampled.
    pub suppressed: Vec<u32>,
    /// The width of an embedding.
    pub width: usize,
    /// How hidden states are pooled, if it is a model for embeddings.
    pub pooling: Option<Pooling>,
    pub is_encoder: bool,
    pub has_logits: bool,
    /// Whether a prompt may have views, which are then checked against its images.
    pub admits_views: bool,
}

/// All that a decision depends on beside the requests and the runner.
pub trait Host: Sync {
    fn now(&self) -> Instant;

    /// Whether another model is running batches, and so will give memory back.
    fn others_are_working(&self) -> bool;

    /// The drafters for a new completion of this `author`'s.
    fn drafters(&self, author: &Author) -> Drafters;

    fn step_times(&self) -> MutexGuard<'_, StepTimes>;

    /// The model's vision tower, if it has one.
    fn encoder(&self) -> Option<&dyn Encoder> {
        None
    }
}

/// The error for asking an embedding model or a reranker for `what` it does not give.
pub fn misuse(pooling: Option<Pooling>, what: &str) -> Error {
    let own = if pooling == Some(Pooling::Rank) { "a reranker's scores" } else { "embeddings" };
    Error::Unsupported(format!("use of the model: it makes {own} and not {what}"))
}

impl Limits {
    /// Which tokens' states are pooled, if the model can give what is `asked`.
    pub fn pooled_rows(&self, asked: Pooling) -> Result<Pooling> {
        match (asked == Pooling::Rank, self.pooling == Some(Pooling::Rank)) {
            (false, false) => Ok(asked),
            (true, true) => Ok(if self.is_encoder { Pooling::First } else { Pooling::Last }),
            (true, false) => Err(Error::Unsupported("use of the model: it is not a reranker".into())),
            (false, true) => Err(self.misuse("embeddings")),
        }
    }

    pub fn misuse(&self, what: &str) -> Error {
        misuse(self.pooling, what)
    }

    /// Checks that `tokens` are in the vocabulary and fit the context after `len` others.
    pub fn admit(&self, len: usize, tokens: &[u32]) -> Result<()> {
        let (needed, &Self { context, vocabulary, .. }) = (len + tokens.len(), self);
        if tokens.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        if needed > context {
            return Err(Error::ContextFull { needed, context });
        }
        match tokens
            .iter()
            .find(|&&token| token as usize >= vocabulary && !(self.admits_views && token >= FIRST_VIEW_TOKEN))
        {
            Some(&token) => Err(Error::NoSuchToken { token, vocabulary }),
            None => Ok(()),
        }
    }
}
