//! Embeddings of texts.

use super::Model;
use crate::program::Wanted;
use crate::schedule::EmbeddingSum;
use crate::{Pooling, Result};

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
        let mut pooled = EmbeddingSum::new(self.width(), pooling);
        self.session()?.feed_for(tokens, &Wanted::Hidden, |states| pooled.add(&states))?;
        Ok(pooled.embedding())
    }
}
