//! Chooses the chat template, and what it is told besides the messages.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail};
use onecopy::{ChatTemplate, Header, Thinking, Tokenizer};
use onecopy_store::model::Preset;

use super::conversation::Conversation;
use crate::arguments::wrong_usage;
use crate::input;
use crate::text::note;

#[derive(Debug, clap::Args)]
pub struct TemplateArgs {
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[arg(long, alias = "chat-template-file", value_name = "NAME|FILE")]
    #[arg(help = format!("A Jinja file to use in place of the model's template, or one of: {}", names()))]
    chat_template: Option<OsString>,
    /// Reason before answering: on, off, minimal, low, medium, high, xhigh or max [default: as the template has it]
    #[arg(long, value_name = "LEVEL", value_parser = parse_thinking)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "on")]
    think: Option<Thinking>,
    /// Answer without reasoning
    #[arg(long, conflicts_with = "think")]
    no_think: bool,
}

impl TemplateArgs {
    /// In `--think high`, the level would become the prompt.
    pub fn refuse_a_level_as(&self, prompt: &str) -> Result<()> {
        if self.think == Some(Thinking::On) && parse_thinking(prompt).is_ok() {
            return Err(wrong_usage(format!(
                "write --think={prompt}; if {prompt:?} is meant as the prompt, pipe it in"
            )));
        }
        Ok(())
    }

    pub fn conversation<'a>(
        &self,
        header: &Header,
        tokenizer: &'a Tokenizer,
        preset: &Preset,
    ) -> Result<Conversation<'a>> {
        let template = match &self.chat_template {
            Some(choice) => chosen(choice, tokenizer)?,
            None => usual(header, tokenizer, preset)?,
        };
        let mut conversation = Conversation::new(template, tokenizer, preset.messages.clone());
        conversation.system = self.system.clone().or_else(|| preset.system.clone()).unwrap_or_default();
        if let Some(thinking) = self.think.or(self.no_think.then_some(Thinking::Off)) {
            conversation.think(thinking);
        }
        Ok(conversation)
    }
}

/// Takes Ollama's `true` and `false` too.
pub fn parse_thinking(text: &str) -> Result<Thinking> {
    Ok(match text.to_ascii_lowercase().as_str() {
        "on" | "true" => Thinking::On,
        "off" | "false" => Thinking::Off,
        name => Thinking::level(name)
            .context("the levels of reasoning are on, off, minimal, low, medium, high, xhigh and max")?,
    })
}

fn names() -> String {
    ChatTemplate::built_in_names().collect::<Vec<_>>().join(", ")
}

fn chosen(choice: &OsStr, tokenizer: &Tokenizer) -> Result<ChatTemplate> {
    if let Some(template) = choice.to_str().and_then(|name| ChatTemplate::built_in(name, tokenizer)) {
        return Ok(template);
    }
    let path = Path::new(choice);
    if !path.exists() {
        return Err(wrong_usage(format!("the chat template {path:?} is neither a file nor one of: {}", names())));
    }
    let source = input::read_file(path)?;
    // Any text is valid Jinja, and one that ignores the conversation would send the model the same prompt each time.
    if !source.contains("messages") {
        bail!(
            "{path:?} never reads `messages`, so it is not a Jinja chat template; use the model's chat_template.jinja"
        );
    }
    ChatTemplate::from_source(&source, tokenizer).with_context(|| format!("cannot use {path:?}"))
}

fn usual(header: &Header, tokenizer: &Tokenizer, preset: &Preset) -> Result<ChatTemplate> {
    let (template, built_in) = onecopy::frontend::chat_template(header, tokenizer, preset.template.as_deref())?
        .context("the file has no chat template; give one with --chat-template, or use --raw")?;
    if let Some(name) = built_in {
        note(format_args!(
            "the file has no chat template, so the built-in {name} is used; --chat-template picks another"
        ));
    }
    Ok(template)
}
