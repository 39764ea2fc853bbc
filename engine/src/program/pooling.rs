//! How a text's hidden states become one vector.

use super::Linear;

/// How the hidden states of a text's tokens become one embedding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The average of the tokens' states.
    Mean,
    /// The first token's state, which GGUF calls CLS.
    First,
    /// The last token's state, which has seen all the others. Qwen3's embedding models use this.
    Last,
    /// A reranker's one number, which is the log-odds that a document answers a query.
    Rank,
}

/// What follows pooling, in a model that has no logits. The host computes it, since it takes only a row for each text.
#[derive(Debug, Clone)]
pub struct Readout {
    pub layers: Vec<Linear>,
    /// Whether it is a reranker's. Then tanh comes between its layers, and the last has one row, or "yes" and "no".
    pub ranks: bool,
}

/// Pools a text's hidden states as they arrive.
pub struct EmbeddingSum {
    pooling: Pooling,
    sum: Vec<f64>,
    /// How many hidden states are in the sum.
    count: usize,
}

impl EmbeddingSum {
    pub fn new(width: usize, pooling: Pooling) -> Self {
        Self { pooling, sum: vec![0.0; width], count: 0 }
    }

    /// Forgets the hidden states so far.
    pub fn restart(&mut self) {
        *self = Self::new(self.sum.len(), self.pooling);
    }

    /// Takes in the next tokens' hidden states, `[tokens, width]`.
    pub fn add(&mut self, states: &[f32]) {
        for state in states.chunks_exact(self.sum.len()) {
            match self.pooling {
                Pooling::First if self.count > 0 => return,
                Pooling::Last | Pooling::Rank => {
                    self.sum.fill(0.0);
                    self.count = 1;
                }
                Pooling::First | Pooling::Mean => self.count += 1,
            }
            self.sum.iter_mut().zip(state).for_each(|(sum, &value)| *sum += f64::from(value));
        }
    }

    pub fn embedding(&self) -> Vec<f32> {
        self.sum.iter().map(|sum| (sum / self.count as f64) as f32).collect()
    }
}
