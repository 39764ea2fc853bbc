//! From what a client sent to the prompt's tokens, and the splitter for the tokens that are generated.

use std::sync::Arc;

use onecopy::{
    ChatOptions, ChatTemplate, Header, Image, Message, Model, ReplySplitter, Role, Thinking, Tokenizer, frontend,
};
use onecopy_loader::infill::{Gap, Infill};
use onecopy_store::model::Preset;

use crate::failure::{Failure, Outcome};

#[derive(Clone)]
pub enum Prompt {
    /// Control tokens' spellings in it become those tokens.
    Raw(String, Vec<Image>),
    Tokens(Vec<u32>),
    Chat(Vec<Message>, ChatOptions),
    /// One turn after the tokens of earlier ones. A model with no template reads the text as it is.
    Turn {
        earlier: Vec<u32>,
        system: Option<String>,
        asked: Message,
        options: ChatOptions,
    },
    Infill(Gap),
}

pub struct Encoded {
    pub prompt: Arc<[u32]>,
    pub splitter: ReplySplitter,
    /// What ends its answer, beside the client's stops.
    pub stops: Vec<String>,
    /// What a last message that is being continued has of its answer.
    pub begun: String,
    /// As [`onecopy::Request::preamble`].
    pub preamble: usize,
    /// How many of a chat's messages were left out.
    pub truncated: usize,
}

impl Encoded {
    fn new(prompt: Vec<u32>, splitter: ReplySplitter) -> Self {
        Self { prompt: prompt.into(), splitter, stops: Vec::new(), begun: String::new(), preamble: 0, truncated: 0 }
    }
}

/// What it takes to encode a model's prompts.
pub struct Prompter<'a> {
    /// The name that the model was asked for by, and the settings that are stored under it.
    pub name: &'a str,
    pub preset: &'a Preset,
    pub header: &'a Header,
    pub tokenizer: &'a Tokenizer,
    pub template: Option<&'a ChatTemplate>,
    /// This is `None` where tokens are only counted.
    pub model: Option<&'a Model>,
}

impl Prompt {
    pub fn texts(&self) -> Vec<&String> {
        match self {
            Self::Raw(text, _) => vec![text],
            Self::Tokens(_) => Vec::new(),
            Self::Chat(messages, _) => messages.iter().map(|message| &message.content).collect(),
            Self::Turn { system, asked, .. } => system.iter().chain([&asked.content]).collect(),
            Self::Infill(gap) => gap.files.iter().map(|(_, text)| text).chain([&gap.prefix, &gap.suffix]).collect(),
        }
    }

    pub fn images(&self) -> Vec<Image> {
        match self {
            Self::Raw(_, images) | Self::Turn { asked: Message { images, .. }, .. } => images.clone(),
            Self::Chat(messages, _) => messages.iter().flat_map(|message| &message.images).cloned().collect(),
            Self::Tokens(_) | Self::Infill(_) => Vec::new(),
        }
    }

    pub fn needs_template(&self) -> bool {
        !matches!(self, Self::Raw(..) | Self::Tokens(_))
    }

    /// Turns reasoning on, unless it has been set.
    pub fn think_by_default(&mut self) {
        if let Self::Chat(_, options) | Self::Turn { options, .. } = self {
            options.thinking.get_or_insert(Thinking::On);
        }
    }
}

impl Prompter<'_> {
    pub fn encode(&self, prompt: Prompt) -> Outcome<Encoded> {
        let &Self { name, preset, tokenizer, template: found, .. } = self;
        let template =
            || found.ok_or_else(|| Failure::bad_request(format!("{name} has no chat template; send it a raw prompt")));
        // The stored system message stands unless the request begins with its own.
        let with_stored = |mut messages: Vec<Message>, opening: &[Message]| {
            if messages.first().is_none_or(|first| first.role != Role::System) {
                messages.splice(..0, preset.system.iter().map(Message::system));
            }
            let start = messages.iter().take_while(|message| message.role == Role::System).count();
            messages.splice(start..start, opening.iter().cloned());
            // Clients send one turn in several messages, and models are trained on whole ones.
            messages.dedup_by(|next, last| {
                let is_joined = next.role == last.role && matches!(last.role, Role::System | Role::User);
                if is_joined {
                    last.append("\n\n", next);
                }
                is_joined
            });
            messages
        };
        let raw = |prompt| Ok(Encoded::new(prompt, ReplySplitter::raw(tokenizer)));
        match prompt {
            Prompt::Raw(text, images) => raw(tokenizer.encode_with_images(&text, &images)?),
            Prompt::Tokens(tokens) => raw(tokens),
            Prompt::Infill(gap) => self.infill(&gap),
            Prompt::Turn { earlier, system: None, asked, .. } if found.is_none() => {
                raw(after(earlier, tokenizer.encode_with_images(&asked.content, &asked.images)?, tokenizer))
            }
            Prompt::Turn { earlier, system, asked, options } => {
                let messages = system.map(Message::system).into_iter().chain([asked]).collect();
                let messages = with_stored(messages, if earlier.is_empty() { &preset.messages } else { &[] });
                let tokens = template()?.encode_with(tokenizer, &messages, &options)?;
                let splitter = ReplySplitter::new(tokenizer, &tokens);
                let prompt = after(earlier, tokens, tokenizer);
                let preamble = self.preamble(&messages, &options, &prompt);
                Ok(Encoded { preamble, ..Encoded::new(prompt, splitter) })
            }
            Prompt::Chat(messages, options) => {
                let (template, mut messages) = (template()?, with_stored(messages, &preset.messages));
                if !options.tools.is_empty() && !template.takes_tools() {
                    // Clients look for these words, and then ask again without tools.
                    return Err(Failure::bad_request(format!("{name} does not support tools")));
                }
                let unfinished = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
                let (splitter, prompt, begun) = match unfinished
                    .filter(|last| last.content.len() + last.reasoning.len() + last.images.len() > 0)
                {
                    Some(last) => {
                        let begun = template.encode_unfinished(tokenizer, &messages, &last, &options)?;
                        (ReplySplitter::continuing(tokenizer, &begun), begun.prompt, begun.answer.unwrap_or_default())
                    }
                    None => {
                        let prompt = template.encode_with(tokenizer, &messages, &options)?;
                        (ReplySplitter::new(tokenizer, &prompt), prompt, String::new())
                    }
                };
                let preamble = self.preamble(&messages, &options, &prompt);
                Ok(Encoded { begun, preamble, ..Encoded::new(prompt, splitter.with_tools(template, &options.tools)) })
            }
        }
    }

    fn preamble(&self, messages: &[Message], options: &ChatOptions, prompt: &[u32]) -> usize {
        let parts = self.model.zip(self.template).map(|(model, template)| (model, self.tokenizer, template));
        parts.map_or(0, |parts| frontend::preamble_len(parts, messages, options, prompt))
    }

    /// A template that reads `.Suffix` comes first, but it has no place for other files.
    fn infill(&self, gap: &Gap) -> Outcome<Encoded> {
        let marks = Infill::new(self.header.metadata(), self.tokenizer);
        let template = self.template.filter(|_| gap.files.is_empty() || marks.is_none());
        let rendered = template.map(|own| own.encode_infill(self.tokenizer, &gap.prefix_with_files(), &gap.suffix));
        let prompt =
            rendered.transpose()?.flatten().or_else(|| Some(marks.as_ref()?.encode(gap))).ok_or_else(|| {
                let cause = "it has no fill-in-the-middle tokens and its template takes no suffix";
                Failure::bad_request(format!("{} does not support insert, since {cause}", self.name))
            })?;
        let stops = marks.iter().flat_map(Infill::stops).collect();
        Ok(Encoded { stops, ..Encoded::new(prompt, ReplySplitter::raw(self.tokenizer)) })
    }
}

fn after(mut earlier: Vec<u32>, tokens: Vec<u32>, tokenizer: &Tokenizer) -> Vec<u32> {
    // ChatML's files may call the token that opens every turn their BOS, and do not ask for it to be added.
    let added = tokenizer.encode("");
    let repeated = if !earlier.is_empty() && tokens.starts_with(&added) { added.len() } else { 0 };
    earlier.extend(&tokens[repeated..]);
    earlier
}
