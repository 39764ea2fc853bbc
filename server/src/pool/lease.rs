//! A request's hold on a loaded model.

use std::ops::Deref;
use std::sync::Arc;

use onecopy_store::model::Preset;
use tokio::time::Instant;

use super::{Context, Loaded, ModelPool, Placement, Setting, Submission, Updates, Wanted};

/// Other models also make way for an answer of one part in this many of the context.
const ANSWER_PARTS: usize = 4;

/// Keeps a model loaded.
pub struct Lease {
    /// This is declared first so that it is dropped first: the pool's must be the last reference when it unloads.
    loaded: Arc<Loaded>,
    /// The settings that are stored under the name that the model was asked for by.
    pub preset: Preset,
    placement: Placement,
    /// The context that the request or the operator has set.
    setting: Option<Setting>,
    claim: Claim,
}

struct Claim {
    pool: Arc<ModelPool>,
    id: u64,
}

impl Lease {
    /// The resident that has this `id` must have counted it.
    pub(super) fn new(pool: &Arc<ModelPool>, id: u64, loaded: Arc<Loaded>, wanted: &Wanted) -> Self {
        let (preset, &Wanted { placement, context: setting, .. }) = (wanted.entry.model.preset().clone(), wanted);
        Self { loaded, preset, placement, setting, claim: Claim { pool: pool.clone(), id } }
    }

    pub fn context(&self) -> Context<'_> {
        Context::new(&self.model, self.setting)
    }

    /// If a text needs more memory than there is, and would get more with other models gone, the context to ask for.
    /// `answer` is the most tokens that may be generated after its `prompt`. It blocks.
    pub fn context_to_ask_for(&self, name: &str, prompt: usize, answer: usize) -> Option<usize> {
        let context = self.context();
        let wanted = context.allowed.min(prompt + answer.min(context.tokens() / ANSWER_PARTS));
        if wanted <= context.tokens() || prompt > context.allowed || self.placement.needed_context > 0 {
            return None;
        }
        let alone = self.claim.pool.context_alone(name, self.model.header(), self.placement).ok()?;
        (alone >= prompt && alone > context.tokens()).then(|| wanted.min(alone))
    }

    /// Hands work to the model's thread, which holds the lease until that has ended.
    pub fn submit(self: &Arc<Self>, submission: Submission) -> Updates {
        self.worker.submit(self.clone(), submission)
    }
}

impl Deref for Lease {
    type Target = Loaded;

    fn deref(&self) -> &Loaded {
        &self.loaded
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.pool.change(self.id, |resident| {
            resident.leases -= 1;
            resident.last_used = Instant::now();
        });
    }
}
