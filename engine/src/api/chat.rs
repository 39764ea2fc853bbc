//! A conversation with a model.

use std::fmt;
use std::time::Duration;

use crate::frontend::preamble_len;
use crate::sample::Masking;
use crate::schedule::{Limits, USUAL_CHUNK};
use crate::{
    Canceller, ChatOptions, ChatTemplate, Ending, Error, Event, EventKind, LogitMask, Message, Model, Reply,
    ReplySplitter, Request, RequestId, Result, Sampling, Scheduler, Summary,
};

/// A conversation: its messages, which its model's cache has read. Each turn prefills only what no chat or request of
/// that model has.
///
/// Either [ask](Self::ask) and iterate, which waits for each part of the reply, or [send](Self::send) and then
/// [poll](Self::poll) once a frame, which never waits.
#[non_exhaustive]
pub struct Chat {
    /// Everything said so far, which may be changed between turns: put a system message first, or drop old turns. A
    /// reply is added when it ends.
    pub messages: Vec<Message>,
    /// The tools and the level of reasoning.
    pub options: ChatOptions,
    /// How tokens are sampled, which at first is [as the model's file says](Model::sampling).
    pub sampling: Sampling,
    /// The most tokens in a reply. The default is as many as the context holds.
    pub limit: usize,
    /// A reply ends before any of these.
    pub stops: Vec<String>,
    /// It shares cached text only with chats and requests that have the same salt.
    pub cache_salt: Option<String>,
    model: Model,
    template: ChatTemplate,
    scheduler: Scheduler,
    mask: Option<Masking<'static>>,
    /// The reply under way, and what it has so far.
    under_way: Option<(RequestId, Reply)>,
    /// An error that is returned once the text before it has been.
    failure: Option<Error>,
    summary: Option<Summary>,
    canceller: Canceller,
}

impl Model {
    /// A new conversation, through the file's own chat template. If it has none, see [`Chat::new`].
    pub fn chat(&self) -> Result<Chat> {
        let (metadata, tokenizer) = (self.header().metadata(), self.tokenizer()?);
        if let Some(template) = ChatTemplate::new(metadata, tokenizer)? {
            return Chat::new(self, template);
        }
        let advice = ChatTemplate::built_in_name_for(metadata, tokenizer)?.map(|name| format!(", such as {name:?}"));
        Err(Error::InvalidOption(format!(
            "the file has no chat template; give Chat::new a built-in one{}",
            advice.unwrap_or_default()
        )))
    }
}

impl Chat {
    /// A new conversation through `template`. It takes a session.
    pub fn new(model: &Model, template: ChatTemplate) -> Result<Self> {
        model.tokenizer()?;
        let mut options = ChatOptions::default();
        // A date that changed at midnight would have the whole conversation prefilled again.
        options.time = Some(onecopy_loader::now());
        Ok(Self {
            messages: Vec::new(),
            options,
            sampling: model.sampling(),
            limit: usize::MAX,
            stops: Vec::new(),
            cache_salt: None,
            model: model.clone(),
            template,
            scheduler: Scheduler::for_one_client(model.session()?, Some(USUAL_CHUNK)),
            mask: None,
            under_way: None,
            failure: None,
            summary: None,
            canceller: Canceller::new(),
        })
    }

    /// Sends the user's `text`, and returns the reply part by part.
    pub fn ask(&mut self, text: impl Into<String>) -> Result<Replying<'_>> {
        self.send(Message::user(text))?;
        Ok(self.reply())
    }

    /// Adds `message` and starts the reply, after [stopping](Self::stop) any that is under way. If this fails, as when
    /// the conversation has outgrown the context, the message is not added.
    pub fn send(&mut self, message: Message) -> Result<()> {
        self.stop();
        self.messages.push(message);
        self.start().inspect_err(|_| drop(self.messages.pop()))
    }

    /// Starts a reply to the messages as they stand: after the results of several tools have been pushed, say, or
    /// after the last reply has been popped. Any reply that is under way is [stopped](Self::stop) first.
    pub fn start(&mut self) -> Result<()> {
        self.stop();
        let id = self.submit()?;
        (self.under_way, self.failure, self.summary) = (Some((id, Reply::default())), None, None);
        // A cancelling that came too late for the last reply is not meant for this one.
        let _ = self.canceller.check();
        Ok(())
    }

    fn submit(&mut self) -> Result<RequestId> {
        if !self.options.tools.is_empty() && !self.template.takes_tools() {
            return Err(Error::InvalidOption("the chat template takes no tools".into()));
        }
        let tokenizer = self.model.tokenizer()?;
        let prompt = self.template.encode_with(tokenizer, &self.messages, &self.options)?;
        // These are checked before the mask is given away, so that it is still there for another try.
        let limits = Limits { admits_views: true, ..self.model.0.limits.clone() };
        self.sampling.validate().and_then(|()| limits.admit(0, &prompt))?;
        let splitter = ReplySplitter::new(tokenizer, &prompt).with_stops(&self.stops);
        let preamble = preamble_len((&self.model, tokenizer, &self.template), &self.messages, &self.options, &prompt);
        let mut request = Request::new(prompt, splitter.with_tools(&self.template, &self.options.tools));
        (request.sampling, request.limit, request.mask) =
            (self.sampling, self.limit, self.mask.take().map(Masking::into_mask));
        (request.cache_salt, request.preamble) = (self.cache_salt.clone(), preamble);
        request.images = self.messages.iter().flat_map(|message| message.images.clone()).collect();
        self.scheduler.submit(request)
    }

    /// Lets `mask` change the logits of the next reply's answer. Its reasoning is left free.
    pub fn mask_next(&mut self, mask: impl LogitMask + 'static) {
        self.mask = Some(Masking::new(Box::new(mask)));
    }

    /// The rest of the reply under way, part by part. Dropping this stops it.
    pub fn reply(&mut self) -> Replying<'_> {
        Replying(self)
    }

    /// Returns what has been generated since the last call, which is often nothing, and gives the GPU about `allowance`
    /// of further work. It never waits for the GPU. Call it once a frame, best just after submitting the frame's own
    /// work.
    ///
    /// Work is cut between dispatches, and at least one goes, so a frame takes longer if a single matrix does. An
    /// allowance counts up to 100 ms, and zero pauses. Layers that are on the CPU run within this call, for about as
    /// long. While another thread waits on the same model, this does nothing.
    ///
    /// ```no_run
    /// # fn frame(chat: &mut onecopy::Chat, shown: &mut String) -> onecopy::Result<()> {
    /// shown.push_str(&chat.poll(std::time::Duration::from_millis(4))?.answer);
    /// # Ok(()) }
    /// ```
    pub fn poll(&mut self, allowance: Duration) -> Result<Reply> {
        self.advance(|scheduler| scheduler.poll(allowance))
    }

    /// All that the reply under way has so far. It moves to [`Self::messages`] when it ends, so a window can draw both
    /// and keep no text of its own.
    pub fn reply_so_far(&self) -> Option<&Reply> {
        self.under_way.as_ref().map(|(_, reply)| reply)
    }

    /// Whether a reply is under way, or its failure is yet to be returned.
    pub fn is_writing(&self) -> bool {
        self.under_way.is_some() || self.failure.is_some()
    }

    /// Ends the reply under way, if there is one, and adds what it has to the messages, even if that is nothing.
    pub fn stop(&mut self) {
        if let Some((id, reply)) = self.under_way.take() {
            self.scheduler.cancel(id);
            self.messages.push(reply.into());
        }
    }

    /// What stops a reply from another thread, as [`Self::stop`] does but with [`Error::Cancelled`].
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// How the last reply went, once it has ended by itself.
    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    fn advance(&mut self, work: impl FnOnce(&mut Scheduler) -> Vec<Event>) -> Result<Reply> {
        if self.under_way.is_some() {
            self.canceller.check().inspect_err(|_| self.stop())?;
        }
        let mut news = Reply::default();
        for Event { kind, .. } in work(&mut self.scheduler) {
            match kind {
                EventKind::Text(part) => {
                    self.under_way.iter_mut().for_each(|(_, reply)| reply.push(&part));
                    news.push(&part);
                    continue;
                }
                EventKind::Finished(summary) => {
                    let context = summary.prompt_tokens + summary.written.len() - 1;
                    self.failure = (summary.ending == Ending::ContextFull)
                        .then_some(Error::ContextFull { needed: context + 1, context });
                    self.summary = Some(summary);
                }
                EventKind::Failed(error) => self.failure = Some(error),
                EventKind::Logprobs(_) | EventKind::Embedding(_) => continue,
            }
            self.stop();
        }
        self.failure.take_if(|_| news.is_empty()).map_or(Ok(news), Err)
    }
}

impl fmt::Debug for Chat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chat").field("messages", &self.messages).finish_non_exhaustive()
    }
}

/// The parts of a reply, as they are generated. If the context fills first, the last item is [`Error::ContextFull`].
#[derive(Debug)]
#[must_use = "nothing is written until it is iterated"]
pub struct Replying<'a>(&'a mut Chat);

impl Iterator for Replying<'_> {
    type Item = Result<Reply>;

    fn next(&mut self) -> Option<Result<Reply>> {
        while self.0.is_writing() {
            match self.0.advance(Scheduler::step) {
                Ok(part) if part.is_empty() => {}
                news => return Some(news),
            }
        }
        None
    }
}

impl Drop for Replying<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}
