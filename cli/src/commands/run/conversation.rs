//! The messages so far, and the prompt that they make.

use std::time::SystemTime;

use anyhow::Result;
use onecopy::{ChatOptions, ChatTemplate, Image, Message, Reply, Role, Thinking, Tokenizer, frontend};

use crate::text::{note, warn_of};

pub struct Conversation {
    pub tokenizer: Tokenizer,
    /// The system message, which is empty if there is none.
    pub system: String,
    template: ChatTemplate,
    options: ChatOptions,
    /// What the model's publisher begins every conversation with.
    opening: Vec<Message>,
    messages: Vec<Message>,
}

impl Conversation {
    pub fn new(template: ChatTemplate, tokenizer: Tokenizer, opening: Vec<Message>) -> Self {
        let mut options = ChatOptions::default();
        // A date that changed at midnight would have the whole conversation prefilled again.
        options.time = Some(SystemTime::now());
        Self { tokenizer, system: String::new(), template, options, messages: opening.clone(), opening }
    }

    /// Warns if the template cannot do as asked.
    pub fn think(&mut self, thinking: Thinking) {
        self.options.thinking = Some(thinking);
        let lack = match thinking {
            _ if self.template.obeys(thinking) => return,
            _ if !self.template.obeys(Thinking::On) => "has no setting for reasoning, so this changes nothing",
            Thinking::Off => "cannot turn reasoning off; its least is low",
            _ => "has no levels of reasoning, so it is simply on",
        };
        note(format_args!("warning: the chat template {lack}"));
    }

    pub fn ask(&mut self, question: Message) {
        warn_of(frontend::unwritable_warning(&self.tokenizer, [&question.content, &self.system]));
        self.messages.push(question);
    }

    /// Forgets the last turn, and gives its question.
    pub fn take_back(&mut self) -> Option<Message> {
        let start = self.turn_starts().pop()?;
        self.messages.drain(start..).next()
    }

    /// All but the system message.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    pub fn images(&self) -> Vec<Image> {
        self.messages.iter().flat_map(|message| &message.images).cloned().collect()
    }

    /// Goes on with the template and the tokenizer of `other`.
    pub fn take_model_of(&mut self, other: Self) {
        (self.template, self.tokenizer) = (other.template, other.tokenizer);
    }

    pub fn record(&mut self, reply: Reply) {
        self.messages.push(reply.into());
    }

    pub fn clear(&mut self) {
        self.messages.clone_from(&self.opening);
    }

    /// Where each turn starts: at a message of the user's.
    fn turn_starts(&self) -> Vec<usize> {
        (0..self.messages.len()).filter(|&index| self.messages[index].role == Role::User).collect()
    }

    pub fn turns(&self) -> usize {
        self.turn_starts().len()
    }

    pub fn prompt(&self) -> Result<Vec<u32>> {
        self.prompt_from(0)
    }

    fn prompt_from(&self, first: usize) -> Result<Vec<u32>> {
        let system = (!self.system.is_empty()).then(|| Message::system(&self.system));
        let messages: Vec<_> = system.into_iter().chain(self.messages[first..].iter().cloned()).collect();
        Ok(self.template.encode_with(&self.tokenizer, &messages, &self.options)?)
    }

    /// The length of the prompt with every earlier turn left out.
    pub fn shortest_prompt(&self) -> Result<usize> {
        Ok(self.prompt_from(self.turn_starts().pop().unwrap_or(0))?.len())
    }

    /// Drops the oldest turns until earlier ones take half of what the last leaves of `room`, and returns how many
    /// went. All that stays must then be prefilled again, which is why more go than have to. If the last turn alone does
    /// not fit, none goes.
    pub fn shorten(&mut self, room: usize) -> Result<usize> {
        let (starts, shortest) = (self.turn_starts(), self.shortest_prompt()?);
        if shortest > room {
            return Ok(0);
        }
        let is_long =
            |&start: &usize| !self.prompt_from(start).is_ok_and(|prompt| prompt.len() <= shortest.midpoint(room));
        let dropped = starts.partition_point(is_long);
        if dropped > 0 {
            self.messages.drain(..starts[dropped]);
        }
        Ok(dropped)
    }
}
