//! A request's hold on a loaded model.

use std::ops::Deref;
use std::sync::Arc;

use onecopy_store::model::Preset;
use tokio::time::Instant;

use super::templates::Compiled;
use super::{Context, Loaded, ModelPool, Placement, Setting, Submission, Updates, Wanted};
use crate::failure::Failure;

/// Other models also make way for an answer of one part in this many of the context.
const ANSWER_PARTS: usize = 4;

/// Keeps a model loaded.
pub struct Lease {
    /// This is declared first so that it is dropped first: the pool's must be the last reference when it unloads.
    loaded: Arc<Loaded>,
    /// The name that the model was asked for by.
    name: String,
    /// The settings that are stored under that name.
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
        Self { loaded, name: wanted.name.clone(), preset, placement, setting, claim: Claim { pool: pool.clone(), id } }
    }

    pub fn context(&self) -> Context<'_> {
        Context::new(&self.model, self.setting)
    }

    /// The chat template that goes with the name. It blocks.
    pub fn template(&self) -> Compiled {
        let (chosen, stored) = (self.claim.pool.settings.chat_template.as_ref(), self.preset.template.as_deref());
        self.templates.get(&self.name, chosen, stored, self.model.header(), &self.tokenizer)
    }

    /// If a text needs more than its `context` holds, and would get more with other models gone, the context to ask for.
    /// `answer` is the most tokens that may be generated after its `prompt`. It blocks.
    pub fn context_to_ask_for(
        &self,
        context: &Context<'_>,
        prompt: usize,
        answer: usize,
        truncates: bool,
    ) -> Option<usize> {
        let least = if truncates { 0 } else { prompt };
        let wanted = context.allowed.min(prompt + answer.min(context.tokens() / ANSWER_PARTS));
        if wanted <= context.tokens() || least > context.allowed || self.placement.needed_context > 0 {
            return None;
        }
        let alone = self.context_alone()?;
        (alone >= least && alone > context.tokens()).then(|| wanted.min(alone))
    }

    /// The failure for `what`, which has too many `tokens`. Its limit is what would be accepted, for which other models
    /// may have to go. Where `"truncate": true` would help, it says so. It blocks.
    pub fn too_long(&self, what: &str, tokens: usize, can_truncate: bool) -> Failure {
        // It is an estimate, which a text that was refused may have proved wrong.
        let alone = self.context_alone().filter(|&alone| alone < tokens);
        self.context().with_room_for(alone.unwrap_or(0)).too_long(what, tokens, can_truncate)
    }

    fn context_alone(&self) -> Option<usize> {
        self.claim.pool.context_alone(&self.name, self.model.header(), self.placement, &self.companions).ok()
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
