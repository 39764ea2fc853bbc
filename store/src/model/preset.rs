//! What a store keeps beside a model's weights.

use std::path::PathBuf;

use onecopy_loader::Message;
use onecopy_loader::gguf::{Header, Value};
use onecopy_loader::overrides::Overrides;
use serde_json::{Map, json};

use super::facts::{family_number, to_json};

/// How a model's publisher wants it run. Flags override each part, and a plain file has at most a drafter.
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
    /// The GGUF drafter that came with the model, if it is on this machine. It has not been opened, and may be unusable.
    pub drafter: Option<PathBuf>,
    /// A line for each other thing that the store has and that is not used, for `--verbose`.
    pub unused: Vec<String>,
    /// A line for each such thing whose absence may change the answers.
    pub warnings: Vec<String>,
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

    /// The settings that it has, by the names that `inspect --json` gives them.
    pub fn to_json(&self) -> Map<String, serde_json::Value> {
        let number = |number: Option<f32>| json!(number.map(|number| to_json(&Value::F32(number))));
        let messages = self.messages.iter().map(|turn| json!({ "role": turn.role.name(), "content": turn.content }));
        let rules = &self.overrides;
        let all = [
            ("system", json!(self.system)),
            ("messages", messages.collect()),
            ("stop", json!(rules.stops())),
            ("temperature", number(rules.temperature)),
            ("top_k", json!(rules.top_k)),
            ("top_p", number(rules.top_p)),
            ("min_p", number(rules.min_p)),
            ("repeat_penalty", number(rules.repeat_penalty)),
            ("presence_penalty", number(rules.presence_penalty)),
            ("frequency_penalty", number(rules.frequency_penalty)),
            ("repeat_last_n", json!(rules.repeat_last_n)),
            ("seed", json!(rules.seed)),
            ("context", json!(self.context)),
            ("max_tokens", json!(rules.limit)),
        ];
        let set = all.into_iter().filter(|(_, value)| !value.is_null() && *value != json!([]));
        set.map(|(key, value)| (key.to_owned(), value)).collect()
    }
}
