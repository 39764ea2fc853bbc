//! A conversation as the engine takes it: a request for each choice of each prompt.

use std::sync::Arc;

use onecopy::{Constraint, Request, Sampling, Tokenizer};

use super::Conversation;
use super::mask::FormMask;
use super::prompt::Encoded;

/// Each request is made only when it is to be submitted, since all of them together could fill the memory.
pub struct Requests {
    pub conversation: Arc<Conversation>,
    pub prompts: Vec<Encoded>,
    pub sampling: Sampling,
    pub stops: Vec<String>,
    pub logit_bias: Vec<(u32, f32)>,
    pub mask: Option<FormMask>,
    pub strict_calls: Option<(Arc<Constraint>, Tokenizer)>,
    pub limit: usize,
    pub context: usize,
}

impl Requests {
    pub fn count(&self) -> usize {
        self.prompts.len() * self.conversation.choices
    }

    /// Which prompt a choice answers. Those of one prompt are neighbours, and so share its pages.
    pub fn prompt_of(&self, choice: usize) -> usize {
        choice / self.conversation.choices
    }

    pub fn make(&self, choice: usize) -> Request {
        let Conversation { choices, lines, logprobs, echoes, cache_salt, .. } = &*self.conversation;
        let Encoded { prompt, splitter, stops, preamble, .. } = &self.prompts[self.prompt_of(choice)];
        let splitter = splitter.clone().with_stops(&[&self.stops[..], stops].concat()).with_line_limits(*lines);
        let mut request = Request::new(prompt.to_vec(), splitter);
        request.images = self.conversation.prompts[self.prompt_of(choice)].images();
        (request.sampling, request.logit_bias) = (self.sampling, self.logit_bias.clone());
        request.sampling.seed = self.sampling.seed.wrapping_add((choice % choices) as u64);
        (request.limit, request.context, request.preamble) = (self.limit, self.context, *preamble);
        (request.logprobs, request.scores_prompt) = (*logprobs, *echoes && logprobs.is_some());
        (request.cache_salt, request.mask) = (cache_salt.clone(), self.mask.clone().map(|mask| Box::new(mask) as _));
        if let Some((calls, tokenizer)) = self.strict_calls.clone() {
            request.call_masks = Some(Box::new(move |begun| {
                Some(Box::new(FormMask::new(calls.after(begun)?, begun.is_empty(), Vec::new(), &tokenizer)))
            }));
        }
        request
    }
}
