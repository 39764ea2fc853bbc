//! Chat templates: the Jinja program in a model's file that turns a conversation into a prompt.

mod budget;
mod built_in;
mod characters;
mod context;
mod convention;
mod exchange;
mod json;
mod message;
mod python;
mod shield;
mod source;
mod unfinished;

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::SystemTime;

use minijinja::{Environment, ErrorKind};

use crate::error::printable;
use crate::gguf::Metadata;
use crate::{Error, Result, TokenId, Tokenizer};
use context::{Author, Context};
pub(crate) use convention::Convention;
pub use message::{ChatOptions, Message, Role, Thinking, ToolCall};
use shield::Trust;
pub use unfinished::Unfinished;

const NAME: &str = "template";

thread_local! {
    static IN_TEMPLATE: Cell<bool> = const { Cell::new(false) };
}

/// A compiled chat template, which renders as Python's Jinja2 does under Hugging Face's settings.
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
    environment: Environment<'static>,
    has_switch: bool,
    has_effort: bool,
    convention: Option<Convention>,
    /// Whether it reads a message's `tool_calls`. Phi-4 mini's does not.
    writes_calls: bool,
    /// The names of fields that its source has, and the words that it compares with.
    words: HashSet<String>,
}

impl ChatTemplate {
    /// The file's own template, or `None` if it has none.
    pub fn new(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let source = metadata.get::<&str>("tokenizer.chat_template")?.filter(|source| !source.trim().is_empty());
        source.map(|source| Self::from_source(source, tokenizer)).transpose()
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
    /// One that does not [take tools](Self::takes_tools) refuses a conversation that has any.
    pub fn built_in(name: &str, tokenizer: &Tokenizer) -> Option<Self> {
        let (source, convention) = built_in::source(name, tokenizer)?;
        let template = Self::from_source(&source, tokenizer).expect("the built-in templates compile");
        Some(Self { convention, writes_calls: convention != Some(Convention::Phi), ..template })
    }

    /// Compiles Jinja source. The tokenizer supplies `bos_token` and `eos_token`.
    pub fn from_source(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let mut environment = python::environment().map_err(explain)?;
        let [bos, eos] = tokenizer.bos_and_eos_spellings();
        environment.add_global("bos_token", bos);
        environment.add_global("eos_token", eos);
        environment.add_global(source::ONE, 1);
        environment.add_function(source::REFUSE_JUMP, source::refuse_jump);
        let (source, words) = source::prepare(source, environment.syntax())?;
        let [has_switch, has_effort] = [Thinking::SWITCH, Thinking::EFFORT].map(|name| source.contains(name));
        let (convention, writes_calls) = (Convention::of(&source), source.contains("tool_calls"));
        contained(|| environment.add_template_owned(NAME, source))?;
        Ok(Self { environment, has_switch, has_effort, convention, writes_calls, words })
    }

    /// Whether it has the switch or the effort level that `thinking` needs. One with levels alone always reasons.
    pub fn obeys(&self, thinking: Thinking) -> bool {
        match thinking {
            Thinking::Off => self.has_switch,
            Thinking::On => self.has_switch || self.has_effort,
            Thinking::Low | Thinking::Medium | Thinking::High => self.has_effort,
        }
    }

    /// Whether it shows tools to the model, and teaches a form of call that [`crate::ReplySplitter`] reads.
    pub fn takes_tools(&self) -> bool {
        self.convention.is_some()
    }

    pub(crate) fn convention(&self) -> Option<Convention> {
        self.convention
    }

    /// The prompt for the assistant's next turn, as text. To tokenize it use [`Self::encode`], which alone can tell
    /// the template's control tokens from a message's.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.render_with(messages, &ChatOptions::default())
    }

    /// As [`Self::render`], with tools or other options.
    pub fn render_with(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        self.run(Context::new(self, messages, options, &|text, _| text.to_owned()), options, None)
    }

    /// The prompt for the assistant's next turn, as tokens.
    ///
    /// The template's control spellings become tokens and the messages' stay text. BOS is added if the file asks for
    /// it and the template did not write it.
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
        Ok(tokenizer.encode_prompt(&text, &trust))
    }

    /// The prompt with the [marks](shield) that tell control tokens from text.
    fn render_marked(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<(String, Trust)> {
        let controls = tokenizer.controls();
        let render = |prepare: &dyn Fn(&str, Author) -> String| {
            self.run(Context::new(self, messages, options, prepare), options, Some(tokenizer))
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
        let inert = render(&|text, _| if self.words.contains(text) { text.to_owned() } else { shield::shatter(text) })?;
        match shield::assembled(controls, &inert) {
            own if own == assembled => Ok((text, Trust::SealedAndAssembled)),
            own if own.is_empty() => Ok((text, Trust::Sealed)),
            _ => Err(Error::TemplateRefused("it would join pieces of a message into a control token".into())),
        }
    }

    /// Renders `context`. With a tokenizer, the template's own control spellings are sealed.
    fn run(&self, context: Context, options: &ChatOptions, tokenizer: Option<&Tokenizer>) -> Result<String> {
        let mut environment = self.environment.clone();
        python::set_time(&mut environment, options.time.unwrap_or_else(SystemTime::now));
        let seal = |text: &str| match shield::seal(tokenizer?.controls(), text) {
            Cow::Owned(sealed) => Some(sealed),
            Cow::Borrowed(_) => None,
        };
        let globals = self.environment.globals().filter_map(|(name, value)| Some((name, seal(value.as_str()?)?)));
        globals.for_each(|(name, sealed)| environment.add_global(name.to_owned(), sealed));
        contained(|| context.budget.render(environment, NAME, context.variables, &seal))
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").finish_non_exhaustive()
    }
}

/// For a panic hook: whether this thread is compiling or rendering a template, where a panic becomes an error.
pub fn is_in_template() -> bool {
    IN_TEMPLATE.get()
}

/// Turns a panic into an error. minijinja panics at some templates, such as one with `loop.cycle()`. What `action` has
/// changed is dropped with the error.
fn contained<T>(action: impl FnOnce() -> Result<T, minijinja::Error>) -> Result<T> {
    let failed = |_| Error::Template("it makes the Jinja interpreter fail".to_owned());
    IN_TEMPLATE.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(action));
    IN_TEMPLATE.set(false);
    outcome.map_err(failed)?.map_err(explain)
}

fn explain(error: minijinja::Error) -> Error {
    let causes = || std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    if let Some(python::Raised(message)) = causes().find_map(|cause| cause.downcast_ref()) {
        return Error::TemplateRefused(printable(&shield::restore(message)));
    }
    if causes()
        .filter_map(|cause| cause.downcast_ref())
        .any(|cause: &minijinja::Error| cause.kind() == ErrorKind::OutOfFuel)
    {
        return Error::Template("it does far more work than a conversation of this size needs".to_owned());
    }
    Error::Template(printable(&error.to_string()))
}
