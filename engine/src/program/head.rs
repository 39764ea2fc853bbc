//! A drafter that is a few more stages of its model: Qwen3.5's draft block, or Gemma 4's assistant.

use super::{Keys, Norm, Program, Role, Stage, Table};

/// It turns a token, and the hidden state of the one before, into logits for the next token and a hidden state of its own.
///
/// Its stages are numbered after the model's, and run on the model's executors. So they can read the model's KV caches
/// and its output matrix, and a KV cache of their own is in the model's pages.
#[derive(Debug, Clone)]
pub struct Head {
    /// The first takes a token's embedding and the hidden state, side by side. One is an output stage, which leaves the
    /// residual stream as it is. After the last, that stream is the new hidden state.
    pub stages: Vec<Stage>,
    /// The host reads each token's row from the file.
    pub embedding: Table,
    /// The host norms the embedding and the hidden state by these.
    pub norms: Option<[Norm; 2]>,
}

impl Head {
    /// How many of its first stages it takes to fill its own KV cache. It is 0 if it has none.
    pub fn caching_stages(&self) -> usize {
        let appends = |stage: &Stage| matches!(stage.attention(), Some((_, Keys::Own { .. })));
        self.stages.iter().rposition(appends).map_or(0, |last| last + 1)
    }
}

impl Program {
    /// Its own stages, and then its head's.
    pub fn all_stages(&self) -> impl Iterator<Item = &Stage> + Clone {
        self.stages.iter().chain(self.head.iter().flat_map(|head| &head.stages))
    }

    /// The stage at this index of [`Self::all_stages`].
    pub fn stage(&self, index: usize) -> &Stage {
        match (index.checked_sub(self.stages.len()), &self.head) {
            (Some(index), Some(head)) => &head.stages[index],
            _ => &self.stages[index],
        }
    }

    /// The model's output stage, if `stage` is its head's and has the same matrix.
    pub fn lender(&self, stage: usize) -> Option<usize> {
        let (own, output) = (self.stage(stage), self.stages.len() - 1);
        let is_same = || own.matrices().eq(self.stages[output].matrices());
        (stage > output && own.role == Role::Output && is_same()).then_some(output)
    }

    /// The stage whose weights or KV cache `stage` reads, and with which it must therefore be.
    pub fn companion(&self, stage: usize) -> Option<usize> {
        match self.stage(stage).attention() {
            Some((_, Keys::Shared { stage })) => Some(stage),
            _ => self.lender(stage),
        }
    }
}
