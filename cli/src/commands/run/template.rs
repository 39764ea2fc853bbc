//! Chooses the chat template, and what it is told besides the messages.

use anyhow::{Context, Result};
use onecopy::frontend::{self, ChosenTemplate};
use onecopy::{Header, Thinking};

use super::conversation::Conversation;
use super::subject::Subject;
use crate::arguments::wrong_usage;
use crate::chat_template::ChatTemplateArgs;
use crate::text::note;

#[derive(Debug, clap::Args)]
pub struct TemplateArgs {
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    pub choice: ChatTemplateArgs,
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

    pub fn conversation(
        &self,
        header: &Header,
        subject: &Subject,
        chosen: Option<&ChosenTemplate>,
    ) -> Result<Conversation> {
        let Subject { tokenizer, preset, .. } = subject;
        let (template, built_in) = frontend::chat_template(header, tokenizer, chosen, preset.template.as_deref())?
            .context("the file has no chat template; give one with --chat-template, or use --raw")?;
        if let Some(name) = built_in {
            note(format_args!(
                "the file has no chat template, so the built-in {name} is used; --chat-template picks another"
            ));
        }
        let mut conversation = Conversation::new(template, tokenizer.clone(), preset.messages.clone());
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
