//! From what a client sent to the prompt's tokens, and the splitter for the tokens that are generated.

use onecopy::{ChatOptions, ChatTemplate, Message, ReplySplitter, Role, Thinking, Tokenizer, frontend};

use crate::failure::{Failure, Outcome};
use crate::pool::Lease;

#[derive(Clone)]
pub enum Prompt {
    /// Control tokens' spellings in it become those tokens.
    Raw(String),
    Tokens(Vec<u32>),
    Chat(Vec<Message>, ChatOptions),
    /// One turn after the tokens of earlier ones. A model with no template reads the text as it is.
    Turn {
        earlier: Vec<u32>,
        system: Option<String>,
        text: String,
        options: ChatOptions,
    },
    /// The texts before and after a gap that is to be filled.
    Infill([String; 2]),
}

pub struct Encoded {
    pub prompt: Vec<u32>,
    pub splitter: ReplySplitter,
    /// What a last message that is being continued has of its answer.
    pub begun: String,
    /// As [`onecopy::Request::preamble`].
    pub preamble: usize,
}

impl Prompt {
    pub fn texts(&self) -> Vec<&String> {
        match self {
            Self::Raw(text) => vec![text],
            Self::Tokens(_) => Vec::new(),
            Self::Chat(messages, _) => messages.iter().map(|message| &message.content).collect(),
            Self::Turn { system, text, .. } => system.iter().chain([text]).collect(),
            Self::Infill(texts) => texts.iter().collect(),
        }
    }

    pub fn needs_template(&self) -> bool {
        !matches!(self, Self::Raw(_) | Self::Tokens(_))
    }

    /// Turns reasoning on, unless it has been set.
    pub fn think_by_default(&mut self) {
        if let Self::Chat(_, options) | Self::Turn { options, .. } = self {
            options.thinking.get_or_insert(Thinking::On);
        }
    }

    pub fn encode(self, name: &str, loaded: &Lease, found: Option<&ChatTemplate>) -> Outcome<Encoded> {
        let (tokenizer, preset) = (&loaded.tokenizer, &loaded.preset);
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
                last.content.extend(["\n\n", &next.content].into_iter().filter(|_| is_joined));
                is_joined
            });
            messages
        };
        let raw =
            |prompt| Ok(Encoded { prompt, splitter: ReplySplitter::raw(tokenizer), begun: String::new(), preamble: 0 });
        match self {
            Self::Raw(text) => raw(tokenizer.encode(&text)),
            Self::Tokens(tokens) => raw(tokens),
            Self::Infill([prefix, suffix]) => {
                let tokens = found.map(|template| template.encode_infill(tokenizer, &prefix, &suffix)).transpose()?;
                let lack = format!("{name} does not support insert, since its template takes no suffix");
                raw(tokens.flatten().ok_or_else(|| Failure::bad_request(lack))?)
            }
            Self::Turn { earlier, system: None, text, .. } if found.is_none() => {
                raw(after(earlier, tokenizer.encode(&text), tokenizer))
            }
            Self::Turn { earlier, system, text, options } => {
                let messages = system.map(Message::system).into_iter().chain([Message::user(text)]).collect();
                let messages = with_stored(messages, if earlier.is_empty() { &preset.messages } else { &[] });
                let tokens = template()?.encode_with(tokenizer, &messages, &options)?;
                let splitter = ReplySplitter::new(tokenizer, &tokens);
                let prompt = after(earlier, tokens, tokenizer);
                let preamble =
                    frontend::preamble_len((&loaded.model, tokenizer, template()?), &messages, &options, &prompt);
                Ok(Encoded { prompt, splitter, begun: String::new(), preamble })
            }
            Self::Chat(messages, options) => {
                let (template, mut messages) = (template()?, with_stored(messages, &preset.messages));
                if !options.tools.is_empty() && !template.takes_tools() {
                    // Clients look for these words, and then ask again without tools.
                    return Err(Failure::bad_request(format!("{name} does not support tools")));
                }
                let unfinished = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
                let (splitter, prompt, begun) = match unfinished
                    .filter(|last| last.content.len() + last.reasoning.len() > 0)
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
                let preamble =
                    frontend::preamble_len((&loaded.model, tokenizer, template), &messages, &options, &prompt);
                Ok(Encoded { prompt, splitter: splitter.with_tools(template, &options.tools), begun, preamble })
            }
        }
    }
}

fn after(mut earlier: Vec<u32>, tokens: Vec<u32>, tokenizer: &Tokenizer) -> Vec<u32> {
    // ChatML's files may call the token that opens every turn their BOS, and do not ask for it to be added.
    let added = tokenizer.encode("");
    let repeated = if !earlier.is_empty() && tokens.starts_with(&added) { added.len() } else { 0 };
    earlier.extend(&tokens[repeated..]);
    earlier
}
