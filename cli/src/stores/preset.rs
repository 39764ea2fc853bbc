//! What a store keeps beside a model's weights.

use onecopy::{Message, Sampling};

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
}
