//! Embeddings of texts, and a reranker's scores.

use std::collections::BTreeMap;

use super::{Model, Scheduler};
use crate::{Event, EventKind, Pooling, Result};

/// The texts that a decoder reads at once. Each takes pages of its KV cache.
const TEXTS_AT_ONCE: usize = 4;

impl Model {
    /// The embedding of `tokens`, which [`Tokenizer::encode_for_embedding`](crate::Tokenizer::encode_for_embedding)
    /// gives. It is not normalised. This takes a session while it runs.
    ///
    /// ```no_run
    /// # fn embed(model: &onecopy::Model) -> onecopy::Result<()> {
    /// let tokens = model.tokenizer()?.encode_for_embedding("A text to search for");
    /// let vector = model.embed(&tokens, model.pooling().unwrap_or(onecopy::Pooling::Mean))?;
    /// # Ok(()) }
    /// ```
    pub fn embed(&self, tokens: &[u32], pooling: Pooling) -> Result<Vec<f32>> {
        Ok(self.embed_all([tokens.to_vec()], pooling)?.concat())
    }

    /// As [`Self::embed`], for many texts, which share passes over the weights.
    pub fn embed_all(&self, texts: impl IntoIterator<Item = Vec<u32>>, pooling: Pooling) -> Result<Vec<Vec<f32>>> {
        let (mut scheduler, mut vectors) = (Scheduler::new(self, TEXTS_AT_ONCE)?, BTreeMap::new());
        for tokens in texts {
            scheduler.submit_embedding(tokens, pooling)?;
        }
        while !scheduler.is_idle() {
            for Event { id, kind } in scheduler.step() {
                match kind {
                    EventKind::Embedding(vector) => drop(vectors.insert(id, vector)),
                    EventKind::Failed(error) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(vectors.into_values().collect())
    }

    /// A reranker's score for each of `documents`, which is the log-odds that it answers `query`.
    ///
    /// ```no_run
    /// # fn rank(model: &onecopy::Model) -> onecopy::Result<()> {
    /// let scores = model.rerank("What do pandas eat?", &["Pandas eat bamboo.", "Paris is in France."])?;
    /// assert!(scores[0] > scores[1]);
    /// # Ok(()) }
    /// ```
    pub fn rerank(&self, query: &str, documents: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        let tokenizer = self.tokenizer()?;
        let pairs = documents.iter().map(|document| tokenizer.encode_pair(query, document.as_ref()).tokens);
        Ok(self.embed_all(pairs, Pooling::Rank)?.concat())
    }
}
