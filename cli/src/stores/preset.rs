//! What a store keeps beside a model's weights.

use onecopy::{Header, Message, Sampling};

use super::describe::family;

/// How a model's publisher wants it run. Flags override each part, and a plain file has none.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Preset {
    pub system: Option<String>,
    /// Turns that open every conversation, after the system message.
    pub messages: Vec<Message>,
    /// None is empty.
    pub stops: Vec<String>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repeat_last_n: Option<usize>,
    pub seed: Option<u64>,
    pub context: Option<usize>,
    /// The most tokens in an answer.
    pub limit: Option<usize>,
    /// What the store also has, and is not used: a line for each, for `--verbose`.
    pub unused: Vec<String>,
    /// The same, where leaving it out may change the answers.
    pub warnings: Vec<String>,
}

impl Preset {
    /// The default rules, with those that this sets in their place. The seed is the caller's to choose.
    pub fn sampling(&self) -> Sampling {
        let mut rules = Sampling::default();
        rules.temperature = self.temperature.unwrap_or(rules.temperature);
        rules.top_k = self.top_k.unwrap_or(rules.top_k);
        rules.top_p = self.top_p.unwrap_or(rules.top_p);
        rules.min_p = self.min_p.unwrap_or(rules.min_p);
        rules.repeat_penalty = self.repeat_penalty.unwrap_or(rules.repeat_penalty);
        rules.presence_penalty = self.presence_penalty.unwrap_or(rules.presence_penalty);
        rules.frequency_penalty = self.frequency_penalty.unwrap_or(rules.frequency_penalty);
        rules.repeat_last_n = self.repeat_last_n.unwrap_or(rules.repeat_last_n);
        rules
    }

    /// Shortens the context to what the model was trained for, as Ollama does.
    pub(super) fn within_limits_of(mut self, header: &Header) -> Self {
        let keys = header.metadata();
        let trained = || keys.get::<u32>(&format!("{}.context_length", family(header)?)).ok()?;
        if let (Some(stored), Some(trained @ 1..)) = (self.context, trained())
            && stored > trained as usize
        {
            self.unused.push(format!("the stored context of {stored} is shortened to the model's {trained}"));
            self.context = Some(trained as usize);
        }
        self
    }
}
