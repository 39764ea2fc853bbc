//! Chat templates: the program that turns a conversation into a prompt. A model's file has one in Jinja, and Ollama's
//! store may have one in Go's language.

mod adapt;
mod budget;
mod built_in;
mod characters;
mod convention;
mod go;
mod jinja;
mod message;
mod ollama;
mod shield;
mod unfinished;

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::time::SystemTime;

use crate::gguf::Metadata;
use crate::{Error, Result, TokenId, Tokenizer};
pub(crate) use convention::Convention;
use go::Go;
pub use jinja::is_in_template;
use jinja::{Context, Jinja};
pub(crate) use message::{CLOSE_TAG, OPEN_TAG};
pub use message::{ChatOptions, Message, Role, Thinking, ToolCall};
use shield::{Author, Trust};
pub use unfinished::Unfinished;

/// A compiled chat template, which renders as Python's Jinja2 does under Hugging Face's settings.
///
/// A conversation that the template would refuse, or of which it would leave a message out, is first changed as little
/// as it takes: a system message becomes part of the user's, say.
///
/// ```
/// # use onecopy_loader::{ChatTemplate, Message, Tokenizer, gguf::Header};
/// # fn prompt(header: &Header, tokenizer: &Tokenizer) -> Result<Vec<u32>, Box<dyn std::error::Error>> {
/// let template = ChatTemplate::new(header.metadata(), tokenizer)?.ok_or("the file has no template")?;
/// let prompt = template.encode(tokenizer, &[Message::system("Be brief."), Message::user("Why is the sky blue?")])?;
/// # Ok(prompt)
/// # }
/// ```
#[derive(Clone)]
pub struct ChatTemplate {
    program: Program,
    has_switch: bool,
    has_effort: bool,
    /// Whether it is written for a model that reasons, with or without a switch.
    reasons: bool,
    convention: Option<Convention>,
    /// Whether it reads a message's calls. Phi-4 mini's does not.
    writes_calls: bool,
    /// The names of fields that its source has, and the words that it compares with.
    words: HashSet<String>,
    /// The template that takes its place for tools, and for a setting of reasoning that it lacks.
    fuller: Option<Box<Self>>,
}

#[derive(Clone)]
enum Program {
    Jinja(Box<Jinja>),
    Go(Go),
}

/// The form in which a template reads a message's content.
#[derive(Clone, Copy)]
enum Content {
    Text,
    /// A list of typed parts, as in the templates of models that also take images.
    Parts,
}

impl ChatTemplate {
    /// The file's own template, or `None` if it has none. If the file has another that is named `tool_use`, that one
    /// renders conversations with tools.
    pub fn new(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let compile = |key| {
            let source = metadata.get::<&str>(key)?.filter(|source| !source.trim().is_empty());
            source.map(|source| Self::from_source(source, tokenizer)).transpose()
        };
        Ok(match (compile("tokenizer.chat_template")?, compile("tokenizer.chat_template.tool_use")?) {
            (Some(usual), for_tools) => Some(Self { fuller: for_tools.map(Box::new), ..usual }),
            (None, for_tools) => for_tools,
        })
    }

    /// The names that [`Self::built_in`] takes.
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        built_in::names()
    }

    /// The name of the built-in template that suits a file's vocabulary and family, for a file that has none.
    pub fn built_in_name_for(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Option<&'static str>> {
        built_in::choose(metadata, tokenizer)
    }

    /// The built-in template called `name`, or `None` if there is none.
    ///
    /// One that does not [take tools](Self::takes_tools) refuses to offer any.
    pub fn built_in(name: &str, tokenizer: &Tokenizer) -> Option<Self> {
        let (source, convention) = built_in::source(name, tokenizer)?;
        let template = Self::from_source(&source, tokenizer).expect("the built-in templates compile");
        Some(Self { convention, writes_calls: convention != Some(Convention::Phi), ..template })
    }

    /// Compiles Jinja source. The tokenizer supplies `bos_token` and `eos_token`.
    pub fn from_source(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let (jinja, words) = Jinja::compile(source, tokenizer)?;
        let [has_switch, has_effort] = [Thinking::SWITCH, Thinking::EFFORT].map(|name| source.contains(name));
        Ok(Self {
            program: Program::Jinja(Box::new(jinja)),
            has_switch,
            has_effort,
            reasons: has_switch || has_effort || source.contains("</think>") || source.contains("[THINK]"),
            // One that writes earlier calls but never shows the tools teaches nothing.
            convention: Convention::of(source).filter(|_| source.contains("tools")),
            writes_calls: source.contains("tool_calls"),
            words,
            fuller: None,
        })
    }

    /// Whether it has the switch or the effort level that `thinking` needs. One with levels alone always reasons.
    pub fn obeys(&self, thinking: Thinking) -> bool {
        self.has_setting(thinking) || self.fuller.as_ref().is_some_and(|fuller| fuller.obeys(thinking))
    }

    fn has_setting(&self, thinking: Thinking) -> bool {
        match thinking {
            Thinking::Off => self.has_switch,
            Thinking::On => self.has_switch || self.has_effort,
            _ => self.has_effort,
        }
    }

    /// Whether it is written for a model that reasons, always or when asked to.
    #[doc(hidden)]
    pub fn reasons(&self) -> bool {
        self.reasons || self.fuller.as_ref().is_some_and(|fuller| fuller.reasons())
    }

    /// Whether it shows tools to the model, and teaches a form of call that [`crate::ReplySplitter`] reads.
    pub fn takes_tools(&self) -> bool {
        self.convention().is_some()
    }

    pub(crate) fn convention(&self) -> Option<Convention> {
        self.fuller.as_ref().and_then(|fuller| fuller.convention()).or(self.convention)
    }

    /// The template that renders a conversation with these options.
    fn chosen(&self, options: &ChatOptions) -> &Self {
        let lacks_setting = options.thinking.is_some() && !self.has_setting(Thinking::On);
        let is_needed = |fuller: &&Self| {
            !options.tools.is_empty() && fuller.takes_tools() || lacks_setting && fuller.obeys(Thinking::On)
        };
        self.fuller.as_deref().filter(is_needed).map_or(self, |fuller| fuller.chosen(options))
    }

    /// The prompt for the assistant's next turn, as text. To tokenize it use [`Self::encode`], which alone can tell
    /// the template's control tokens from a message's, and has the images.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.render_with(messages, &ChatOptions::default())
    }

    /// As [`Self::render`], with tools or other options.
    pub fn render_with(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let template = self.chosen(options);
        template.run(template.adaptation(messages, options), messages, options, None)
    }

    /// The prompt for the assistant's next turn, as tokens.
    ///
    /// The template's control spellings become tokens and the messages' stay text. BOS is added if the file asks for
    /// it and the template did not write it. Images need the tokenizer of a loaded model that sees.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<TokenId>> {
        self.encode_with(tokenizer, messages, &ChatOptions::default())
    }

    /// As [`Self::encode`], with tools or other options. Their strings stay text too, and nothing that a tool
    /// wrote or was sent becomes a user-defined tag such as `<tool_call>`.
    pub fn encode_with(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Vec<TokenId>> {
        let (text, trust) = self.render_marked(tokenizer, messages, options)?;
        shield::encode(tokenizer, &text, trust, messages)
    }

    /// The prompt with the [marks](shield) that tell control tokens from text.
    fn render_marked(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<(String, Trust)> {
        let (template, controls) = (self.chosen(options), tokenizer.controls());
        let adaptation = template.adaptation(messages, options);
        let render = |mark: &dyn Fn(&str, Author) -> String| {
            let (messages, options) = shield::marked(messages, options, mark);
            template.run(adaptation, &messages, &options, Some(tokenizer))
        };
        let text = render(&|text, author| match author {
            Author::Speaker => shield::shield(&[controls], text),
            Author::Tool => shield::shield(&[controls, tokenizer.tags()], text),
        })?;
        let assembled = shield::assembled(controls, &text);
        if assembled.is_empty() {
            return Ok((text, Trust::Sealed));
        }
        // The template's own control tokens are those that it assembles even when the caller's strings can give it no
        // piece.
        let inert =
            render(&|text, _| if template.words.contains(text) { text.to_owned() } else { shield::shatter(text) })?;
        match shield::assembled(controls, &inert) {
            own if own == assembled => Ok((text, Trust::SealedAndAssembled)),
            own if own.is_empty() => Ok((text, Trust::Sealed)),
            _ => Err(Error::TemplateRefused("it would join pieces of a message into a control token".into())),
        }
    }

    /// With a tokenizer, the template's own control spellings are sealed.
    fn run(
        &self,
        adaptation: adapt::Adaptation,
        messages: &[Message],
        options: &ChatOptions,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<String> {
        let (messages, options) = adaptation.apply(adapt::arrange(messages, self.convention), options.clone());
        self.run_as_given(&messages, &options, adaptation.content, tokenizer)
    }

    fn run_as_given(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        content: Content,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<String> {
        let time = options.time.unwrap_or_else(now);
        let seal = |text: &str| match shield::seal(tokenizer?.controls(), text) {
            Cow::Owned(sealed) => Some(sealed),
            Cow::Borrowed(_) => None,
        };
        match &self.program {
            Program::Jinja(jinja) => {
                let is_phi = self.convention == Some(Convention::Phi) && !self.writes_calls;
                let part_fields = matches!(content, Content::Parts).then_some(&self.words);
                jinja.render(Context::new(messages, options, part_fields, is_phi), time, &seal)
            }
            Program::Go(go) => go.render(messages, options, time, &seal),
        }
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").finish_non_exhaustive()
    }
}

/// The date and time. In a browser the standard library's own call panics.
#[doc(hidden)]
pub fn now() -> SystemTime {
    chrono::Utc::now().into()
}
