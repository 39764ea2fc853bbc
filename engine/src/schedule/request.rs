//! What a scheduler is asked, and what it answers.

use std::fmt;
use std::time::Duration;

use crate::{Error, Image, LogitMask, Logprobs, Reply, ReplySplitter, Sampling};

pub type CallMasks = Box<dyn Fn(&str) -> Option<Box<dyn LogitMask>> + Send + Sync>;

/// A prompt to be continued.
#[non_exhaustive]
pub struct Request {
    /// The images that the prompt was encoded with. Those that it does not have are ignored.
    pub images: Vec<Image>,
    /// How tokens are sampled.
    pub sampling: Sampling,
    /// The most tokens to generate. The default is as many as the context holds.
    pub limit: usize,
    /// The most tokens in its prompt and its answer together. The default is the model's whole context.
    pub context: usize,
    /// A mask that changes the logits of the answer's tokens. Reasoning is left free.
    pub mask: Option<Box<dyn LogitMask>>,
    /// Gives the mask for the rest of a call, which it is shown as [`ReplySplitter::open_call`] has it.
    #[doc(hidden)]
    pub call_masks: Option<CallMasks>,
    /// Tokens, each with what is added to its logit. Negative infinity forbids one. This slows a GPU as a mask does.
    pub logit_bias: Vec<(u32, f32)>,
    /// Asks for [`Logprobs`] of each token that is generated, with this many of the likeliest: up to
    /// [`MAX_TOP_LOGPROBS`](crate::MAX_TOP_LOGPROBS).
    pub logprobs: Option<usize>,
    /// Asks for them of the prompt's tokens too, from its second on. Such a prompt is prefilled whole, even with a `limit`
    /// of 0.
    pub scores_prompt: bool,
    /// The request reuses only what requests with the same salt have left in the cache.
    pub cache_salt: Option<String>,
    /// How many of the prompt's first tokens other prompts are likely to share, such as a system message's. A model that
    /// needs [checkpoints](crate::Plan::checkpoints) takes one there. Otherwise the second such prompt is read whole too.
    pub preamble: usize,
    pub(super) prompt: Vec<u32>,
    pub(super) splitter: ReplySplitter,
}

impl Request {
    /// `splitter` turns the tokens after `prompt` into text, and says where that ends.
    pub fn new(prompt: Vec<u32>, splitter: ReplySplitter) -> Self {
        let (limit, context) = (usize::MAX, usize::MAX);
        Self {
            images: Vec::new(),
            sampling: Sampling::default(),
            limit,
            context,
            mask: None,
            call_masks: None,
            logit_bias: Vec::new(),
            logprobs: None,
            scores_prompt: false,
            cache_salt: None,
            preamble: 0,
            prompt,
            splitter,
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("sampling", &self.sampling).field("limit", &self.limit).finish_non_exhaustive()
    }
}

/// Names a request within its scheduler.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(crate) u64);

/// News of one request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The request that this event belongs to.
    pub id: RequestId,
    /// What happened.
    pub kind: EventKind,
}

/// A request's last event is one `Finished` or one `Failed`, unless it is cancelled.
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// The next part of the request's reply.
    Text(Reply),
    /// The next token's log-probabilities, if [they were asked for](Request::logprobs). They come before its text.
    Logprobs(Logprobs),
    /// The request's embedding, which is not normalised.
    Embedding(Vec<f32>),
    /// The request is done.
    Finished(Summary),
    /// The request cannot go on.
    Failed(Error),
}

impl EventKind {
    pub(crate) fn is_last(&self) -> bool {
        matches!(self, Self::Finished(_) | Self::Failed(_))
    }
}

/// How a request went. It displays as a line for your user.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// Why it ended.
    pub ending: Ending,
    /// The stop string that ended it, if one did.
    pub stop: Option<String>,
    /// The length of its prompt.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens were already in the model's KV cache, and so were not prefilled.
    pub reused_tokens: usize,
    /// How many of the prompt's tokens the vision tower made. It is 0 for images that the model still had.
    pub encoded_tokens: usize,
    /// Every token that was sampled, including an end token.
    pub written: Vec<u32>,
    /// The time from its start until its first token. Other requests' turns count too.
    pub prefill: Duration,
    /// The time from its first token until its end.
    pub decode: Duration,
    /// What came of [speculation](crate::Options::draft).
    pub drafts: Drafts,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefilled, decoded) = (self.prompt_tokens.saturating_sub(self.reused_tokens), self.written.len());
        let (prefill, decode) = (self.prefill.as_secs_f64(), self.decode.as_secs_f64());
        write!(f, "Prefilled {prefilled} tokens in {prefill:.2} s, and decoded {decoded} in {decode:.2} s")
    }
}

/// How many tokens were guessed, and how many of those were right.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drafts {
    /// The tokens that were drafted and verified.
    pub drafted: usize,
    /// Those of them that were right. Each has saved a pass over the weights.
    pub accepted: usize,
    /// Why a drafter was given up, if one failed. The text is the same without it.
    pub failure: Option<String>,
}

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It reached an end token or a stop string.
    Complete,
    /// It reached the request's limit.
    Limit,
    /// The context has no room for more, or the memory has none even with no other request.
    ContextFull,
}
