//! How answers are made and shown: the flags, over what is stored with the model, over its file's defaults.

use std::path::PathBuf;

use anyhow::Result;
use onecopy::Sampling;
use onecopy::frontend::{self, Form};
use onecopy_loader::overrides::Overrides;

use crate::arguments::wrong_usage;
use crate::input;
use crate::sampling::SamplingArgs;

#[derive(Debug, Clone)]
pub struct Settings {
    pub sampling: Sampling,
    pub limit: Option<usize>,
    pub stops: Vec<String>,
    pub form: Option<Form>,
    pub shows_reasoning: bool,
    pub wraps: bool,
    pub verbose: bool,
}

#[derive(Debug, clap::Args)]
pub struct SettingsArgs {
    /// Answer with a JSON object, or with JSON of a schema, which may be in a file
    #[arg(long, value_name = "json|SCHEMA", group = "form")]
    format: Option<String>,
    /// Answer with text of a grammar in llama.cpp's notation, GBNF
    #[arg(long, value_name = "TEXT", group = "form")]
    grammar: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", group = "form")]
    grammar_file: Option<PathBuf>,
    /// Do not show the model's reasoning
    #[arg(long, alias = "hidethinking")]
    hide_thinking: bool,
    /// Do not break lines at words on a terminal
    #[arg(long, alias = "nowordwrap")]
    no_wrap: bool,
    /// Print timings
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    pub sampling: SamplingArgs,
}

impl SettingsArgs {
    /// The settings as far as the flags say. A wrong one is refused.
    pub fn read(&self) -> Result<Settings> {
        let grammar = self.grammar_file.as_deref().map(input::read_file).transpose()?.or_else(|| self.grammar.clone());
        let mut settings = Settings {
            sampling: Sampling::default(),
            limit: None,
            stops: Vec::new(),
            form: self.format.as_deref().map(parse_format).transpose()?.or(grammar.map(Form::Grammar)),
            shows_reasoning: !self.hide_thinking,
            wraps: !self.no_wrap,
            verbose: self.verbose,
        };
        settings.sample_by(&self.sampling.overrides(), Sampling::default()).map(|()| settings)
    }
}

impl Settings {
    /// Takes `overrides`, and a file's `defaults` where those say nothing.
    pub fn sample_by(&mut self, overrides: &Overrides, defaults: Sampling) -> Result<()> {
        self.sampling = frontend::sampling(defaults, overrides)?;
        (self.limit, self.stops) = (overrides.limit.flatten(), overrides.stops().to_vec());
        Ok(())
    }
}

/// Reads `json`, a schema, or the path of a file that has one.
pub fn parse_format(text: &str) -> Result<Form> {
    let text = match text.trim() {
        word if word.eq_ignore_ascii_case("json") => return Ok(Form::any_object()),
        schema if schema.starts_with('{') => schema.to_owned(),
        _ if PathBuf::from(text).exists() => input::read_file(text.as_ref())?,
        _ => return Err(wrong_usage(format!("the format {text:?} is neither json, a JSON schema nor a file"))),
    };
    serde_json::from_str(&text).map(Form::Json).map_err(|cause| wrong_usage(format!("the schema is not JSON: {cause}")))
}
