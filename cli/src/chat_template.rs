//! `--chat-template`, for `run` and `serve`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail};
use onecopy::ChatTemplate;
use onecopy::frontend::ChosenTemplate;

use crate::arguments::wrong_usage;
use crate::input;

#[derive(Debug, clap::Args)]
pub struct ChatTemplateArgs {
    #[arg(long, value_name = "NAME|FILE")]
    #[arg(help = format!("A Jinja file, or its text, to use in place of the model's template, or one of: {}", names()))]
    chat_template: Option<OsString>,
}

impl ChatTemplateArgs {
    pub fn read(&self) -> Result<Option<ChosenTemplate>> {
        let Some(path) = self.chat_template.as_deref().map(Path::new) else { return Ok(None) };
        let source = match path.to_str() {
            Some(name) if ChatTemplate::built_in_names().any(|known| known == name) => {
                return Ok(Some(ChosenTemplate::BuiltIn(name.to_owned())));
            }
            _ if path.exists() => input::read_file(path)?,
            Some(text) if text.contains("{{") || text.contains("{%") => text.to_owned(),
            _ => {
                return Err(wrong_usage(format!(
                    "the chat template {path:?} is neither a file nor one of: {}",
                    names()
                )));
            }
        };
        // Any text is valid Jinja, and one that ignores the conversation would send the model the same prompt each time.
        if !source.contains("messages") {
            bail!(
                "{path:?} never reads `messages`, so it is not a Jinja chat template; use the model's chat_template.jinja"
            );
        }
        Ok(Some(ChosenTemplate::Jinja(source)))
    }
}

fn names() -> String {
    ChatTemplate::built_in_names().collect::<Vec<_>>().join(", ")
}
