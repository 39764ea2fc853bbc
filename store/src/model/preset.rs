//! What a store keeps beside a model's weights.

use std::path::PathBuf;

use onecopy_loader::Message;
use onecopy_loader::gguf::{Header, Value};
use onecopy_loader::overrides::{self, Overrides, Unusable};
use serde_json::{Map, json};

use super::facts::{family_number, to_json};
use crate::error::Error;

/// How a model's publisher wants it run. Flags override each part, and a plain file has at most a drafter and a
/// projector.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Preset {
    /// The system message.
    pub system: Option<String>,
    /// Turns that open every conversation, after the system message.
    pub messages: Vec<Message>,
    /// Ollama's `TEMPLATE`, in Go's language, if Ollama would render conversations with it.
    pub template: Option<String>,
    /// How answers are sampled and where they end.
    pub overrides: Overrides,
    /// The context length.
    pub context: Option<usize>,
    /// The stored parameters that mean nothing here, which a copy of the model keeps.
    pub other_parameters: Map<String, serde_json::Value>,
    /// Its licences, one after another.
    pub license: Option<String>,
    /// The GGUF drafter that came with the model, if it is on this machine. It has not been opened, and may be unusable.
    pub drafter: Option<PathBuf>,
    /// The `mmproj` file that came with the model, likewise. A model may hold its vision tower itself instead.
    pub projector: Option<PathBuf>,
    /// A line for each other thing that the store has and that is not used, for `--verbose`.
    pub unused: Vec<String>,
    /// A line for each such thing whose absence may change the answers.
    pub warnings: Vec<String>,
}

/// Why a parameter was not set.
pub enum Refusal {
    Unknown,
    ShouldBe(&'static str),
    OutOfRange(String),
}

impl From<Unusable> for Refusal {
    fn from(cause: Unusable) -> Self {
        if let Unusable::ShouldBe(kind) = cause { Self::ShouldBe(kind) } else { Self::Unknown }
    }
}

impl Preset {
    /// Shortens the context to what the model was trained for, as Ollama does.
    pub(super) fn within_limits_of(mut self, header: &Header) -> Self {
        if let (Some(stored), Some(trained @ 1..)) = (self.context, family_number(header, "context_length"))
            && stored > trained
        {
            self.unused.push(format!("the stored context of {stored} is shortened to the model's {trained}"));
            self.context = Some(trained);
        }
        self
    }

    /// Sets a parameter by Ollama's name for it, and tells whether that means anything here.
    pub fn set(&mut self, name: &str, value: &serde_json::Value) -> Result<bool, Error> {
        match self.try_set(name, value) {
            Ok(()) => Ok(true),
            Err(Refusal::Unknown) => Ok(false),
            Err(Refusal::ShouldBe(kind)) => Err(Error::Invalid(format!("the parameter {name} should be {kind}"))),
            Err(Refusal::OutOfRange(why)) => Err(Error::Invalid(why)),
        }
    }

    pub(crate) fn try_set(&mut self, name: &str, value: &serde_json::Value) -> Result<(), Refusal> {
        match name {
            "num_ctx" => self.context = overrides::count(value)?.filter(|&context| context > 0),
            _ => {
                let mut changed = self.overrides.clone();
                changed.set(name, value)?;
                changed.check().map_err(Refusal::OutOfRange)?;
                self.overrides = changed;
            }
        }
        Ok(())
    }

    /// The parameters that it has, by Ollama's names.
    pub fn parameters(&self) -> Map<String, serde_json::Value> {
        let number = |number: Option<f32>| json!(number.map(|number| to_json(&Value::F32(number))));
        let or_unlimited = |count: Option<u64>| count.map_or(json!(-1), Into::into);
        let rules = &self.overrides;
        let all = [
            ("stop", json!(rules.stops)),
            ("temperature", number(rules.temperature)),
            ("top_k", json!(rules.top_k)),
            ("top_p", number(rules.top_p)),
            ("min_p", number(rules.min_p)),
            ("repeat_penalty", number(rules.repeat_penalty)),
            ("presence_penalty", number(rules.presence_penalty)),
            ("frequency_penalty", number(rules.frequency_penalty)),
            ("repeat_last_n", json!(rules.repeat_last_n)),
            ("seed", json!(rules.seed.map(or_unlimited))),
            ("num_ctx", json!(self.context)),
            ("num_predict", json!(rules.limit.map(|limit| or_unlimited(limit.map(|limit| limit as u64))))),
        ];
        all.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// Each of its [parameters](Self::parameters) with its values. Only `stop` may have more or fewer than one.
    pub(crate) fn parameter_lists(&self) -> impl Iterator<Item = (String, Vec<serde_json::Value>)> {
        self.parameters().into_iter().map(|(name, value)| match value {
            serde_json::Value::Array(values) => (name, values),
            only => (name, vec![only]),
        })
    }

    /// Its [parameters](Self::parameters) as Ollama lists them, with a line for each stop string.
    pub fn parameter_table(&self) -> String {
        let rows = self
            .parameter_lists()
            .flat_map(|(name, values)| values.into_iter().map(move |value| format!("{name:<30} {value}")));
        Vec::from_iter(rows).join("\n")
    }

    /// The settings that it has, by the names that `inspect --json` gives them.
    pub fn to_json(&self) -> Map<String, serde_json::Value> {
        let renamed = |(name, value): (String, _)| match name.as_str() {
            "num_ctx" => ("context".into(), value),
            "num_predict" => ("max_tokens".into(), value),
            _ => (name, value),
        };
        let texts = [("system".into(), json!(self.system)), ("messages".into(), messages_to_json(&self.messages))];
        let all = texts.into_iter().chain(self.parameters().into_iter().map(renamed));
        all.filter(|(name, value)| {
            !value.is_null() && *value != json!([]) && (*value != -1 || name.ends_with("penalty"))
        })
        .collect()
    }
}

/// Turns as Ollama stores and shows them.
pub fn messages_to_json(messages: &[Message]) -> serde_json::Value {
    messages.iter().map(|turn| json!({ "role": turn.role.name(), "content": turn.content })).collect()
}
