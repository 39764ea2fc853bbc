//! The variables and the home folder, which say where models are kept and which servers are asked for them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use onecopy_loader::gguf::Header;

use crate::error::Error;
use crate::model::Preview;

/// Says why a model cannot be used, or cannot take the place of the one that it would replace.
pub type Check = fn(model: &Preview, replaced: Option<&Preview>) -> Result<(), String>;

/// Says why a model cannot see with a projector.
pub type ProjectorCheck = fn(model: &Header, projector: &Header) -> Result<(), String>;

type Lookup = dyn Fn(&str) -> Option<OsString> + Send + Sync;

/// A user's home folder and environment variables. A variable that is empty counts as unset.
#[derive(Clone)]
pub struct Environment {
    home: Option<PathBuf>,
    lookup: Arc<Lookup>,
    pub(crate) check: Option<Check>,
    pub(crate) projector_check: Option<ProjectorCheck>,
    pub(crate) skips_projectors: bool,
    /// Whether a server that has not answered yet gets only one try, because the model is here anyway.
    pub(crate) asks_once: bool,
}

impl Environment {
    /// `lookup` gives the value of a variable by its name.
    pub fn new(home: Option<PathBuf>, lookup: impl Fn(&str) -> Option<OsString> + Send + Sync + 'static) -> Self {
        Self {
            home,
            lookup: Arc::new(lookup),
            check: None,
            projector_check: None,
            skips_projectors: false,
            asks_once: false,
        }
    }

    /// Has the header of each model fetched before its weights, and the model refused if `check` fails.
    pub fn checking(self, check: Check) -> Self {
        Self { check: Some(check), ..self }
    }

    /// Has the header of each projector fetched first, and the projector left out if `check` fails.
    pub fn checking_projectors(self, check: ProjectorCheck) -> Self {
        Self { projector_check: Some(check), ..self }
    }

    /// Whether models are downloaded without their projectors.
    pub fn skipping_projectors(self, skips_projectors: bool) -> Self {
        Self { skips_projectors, ..self }
    }

    pub(crate) fn asking_once(&self, asks_once: bool) -> Self {
        Self { asks_once, ..self.clone() }
    }

    pub(crate) fn home(&self) -> Option<&Path> {
        self.home.as_deref()
    }

    /// A variable's value as it is, for one that holds a path.
    pub fn raw(&self, name: &str) -> Option<OsString> {
        (self.lookup)(name).filter(|value| !value.is_empty())
    }

    /// One of Ollama's variables as Ollama reads it, without the spaces and quotes that `cmd.exe` and env files leave in.
    pub fn ollamas(&self, name: &str) -> Option<OsString> {
        let value = self.raw(name)?;
        let unquoted = value.to_str().map(|text| text.trim().trim_matches(['"', '\'']).into());
        Some(unquoted.unwrap_or(value)).filter(|value| !value.is_empty())
    }

    /// One of Ollama's variables that holds a number, where 0 means none.
    pub fn ollamas_count(&self, name: &str) -> Result<Option<u64>, Error> {
        let Some(text) = self.ollamas(name) else { return Ok(None) };
        let count = text.to_str().and_then(|text| text.parse().ok());
        Ok(Some(count.ok_or_else(|| Error::Invalid(format!("{name} is {text:?}, not a number")))?)
            .filter(|&count| count > 0))
    }

    /// Whether one of Ollama's switches is on. There, any value but a word for false turns it on.
    pub fn is_on_in_ollama(&self, name: &str) -> bool {
        self.ollamas(name).is_some_and(|value| !["0", "f", "false"].iter().any(|word| value.eq_ignore_ascii_case(word)))
    }

    /// Whether a variable is true to the hub's own client.
    pub fn is_on(&self, name: &str) -> bool {
        self.text(name)
            .is_some_and(|value| ["1", "on", "yes", "true"].iter().any(|word| value.eq_ignore_ascii_case(word)))
    }

    /// A variable's value, without the white space around it.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.raw(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
    }
}
