//! A text's hidden states, pooled into one vector.

use crate::Pooling;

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
                Pooling::Last => {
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
