//! The prompt for a model to go on with a last message of its own.

use std::hash::{BuildHasher, RandomState};

use super::{ChatOptions, ChatTemplate, Message, Thinking, shield};
use crate::{Error, Result, TokenId, Tokenizer};

/// A control token that shows a vocabulary's convention, and what then opens and closes reasoning.
const CONVENTIONS: [(&str, [&str; 2]); 3] = [
    ("<|message|>", ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"]),
    ("<|channel>", ["<|channel>thought\n", "\n<channel|>"]),
    ("[THINK]", ["[THINK]", "[/THINK]"]),
];
const TAGS: [&str; 2] = ["<think>\n", "\n</think>\n\n"];

/// A conversation up to the end of its last message's text.
#[derive(Debug, Clone)]
pub struct Unfinished {
    /// The tokens to prefill.
    pub prompt: Vec<TokenId>,
    /// What the message has of its answer, or `None` if it ends within its reasoning.
    pub answer: Option<String>,
}

impl ChatTemplate {
    /// The prompt that ends with the text of `last`, an assistant's message with no calls. Its reasoning may be in its
    /// own field, or follow `<think>` in its content.
    #[doc(hidden)]
    pub fn encode_unfinished(
        &self,
        tokenizer: &Tokenizer,
        earlier: &[Message],
        last: &Message,
        options: &ChatOptions,
    ) -> Result<Unfinished> {
        let (reasoning, answer) = match last.tagged_reasoning() {
            Some(parts) => parts,
            None if last.reasoning.is_empty() => return self.within_answer(tokenizer, earlier, last, options),
            None => ("", Some(&*last.content).filter(|content| !content.is_empty())),
        };
        if !last.images.is_empty() {
            return Err(Error::TemplateRefused("a last message with reasoning to continue cannot have images".into()));
        }
        // Many templates leave a finished turn's reasoning out, so this follows the opening of a new turn instead.
        let thinking = options.thinking.filter(|&level| level != Thinking::Off).or(Some(Thinking::On));
        let options = ChatOptions { generation_prompt: true, thinking, ..options.clone() };
        let (mut text, trust) = self.render_marked(tokenizer, earlier, &options)?;
        let convention = CONVENTIONS.into_iter().find(|(sign, _)| tokenizer.control(sign).is_some());
        let [open, close] = convention.map_or(TAGS, |(_, markup)| markup);
        let markup = |text| shield::seal(tokenizer.controls(), text);
        let words = |text| shield::shield(&[tokenizer.controls()], text);
        if !shield::restore(&text).trim_end().ends_with(open.trim_end()) {
            text += &markup(open);
        }
        let reasoning = [&last.reasoning, reasoning].concat();
        text += &match answer {
            Some(answer) => words(reasoning.trim()) + &markup(close) + &words(answer),
            None => words(reasoning.trim_start()),
        };
        Ok(Unfinished { prompt: shield::encode(tokenizer, &text, trust, earlier)?, answer: answer.map(str::to_owned) })
    }

    /// Renders the message as a finished turn, and cuts the prompt where its text ends.
    fn within_answer(
        &self,
        tokenizer: &Tokenizer,
        earlier: &[Message],
        last: &Message,
        options: &ChatOptions,
    ) -> Result<Unfinished> {
        // No other text has these digits. They also keep the template from trimming a space that ends the message.
        let end = RandomState::new().hash_one(()).to_string();
        let messages =
            [earlier, &[Message { images: last.images.clone(), ..Message::assistant(last.content.clone() + &end) }]]
                .concat();
        let thinking = options.thinking.or(Some(Thinking::Off));
        let options = ChatOptions { generation_prompt: false, thinking, ..options.clone() };
        let (text, trust) = self.render_marked(tokenizer, &messages, &options)?;
        let left_out = || Error::TemplateRefused("it leaves out the last message, which is to be continued".into());
        let (text, _) = text.rsplit_once(&end).ok_or_else(left_out)?;
        Ok(Unfinished {
            prompt: shield::encode(tokenizer, text, trust, &messages)?,
            answer: Some(last.content.clone()),
        })
    }
}
