//! The forms in which templates teach a model to call tools.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Convention {
    /// `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
    Xml,
    /// `{"name": "f", "parameters": {"a": 1}}`, at the start of the answer or after `<|python_tag|>`
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]`, or from version 11 `[TOOL_CALLS]f[ARGS]{"a": 1}`
    Mistral,
    /// `<|tool_call>call:f{a:1}<tool_call|>`
    Gemma,
    /// A message with `to=functions.f` in its header, whose text is `{"a": 1}`
    Harmony,
    /// `<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]<|/tool_call|>`, or that list bare or after `functools`
    Phi,
    /// `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`
    Glm,
}

/// A template that has all of a row's texts teaches its convention. The first match wins.
const SIGNS: &[(&[&str], Convention)] = &[
    (&["<|channel|>", "functions."], Convention::Harmony),
    (&["<|tool_call>"], Convention::Gemma),
    (&["<tool_call>", "<function=", "<parameter="], Convention::Xml),
    // GLM's calls have Hermes' tags around another syntax.
    (&["<arg_key>"], Convention::Glm),
    (&["<tool_call>", "arguments"], Convention::Hermes),
    (&["[TOOL_CALLS]"], Convention::Mistral),
    (&["<|/tool|>"], Convention::Phi),
    (&["<|start_header_id|>", "\"parameters\": "], Convention::Llama),
];

impl Convention {
    pub const PHI_OPEN: &str = "<|tool_call|>";
    pub const PHI_CLOSE: &str = "<|/tool_call|>";

    /// The form of the calls in a template's source.
    pub fn of(source: &str) -> Option<Self> {
        SIGNS.iter().find(|(signs, _)| signs.iter().all(|sign| source.contains(sign))).map(|row| row.1)
    }
}
