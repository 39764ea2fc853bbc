//! GLM's calls. Nothing is quoted or escaped, so only the schema tells `7` from `"7"`.
//!
//! ```text
//! weather<arg_key>city</arg_key><arg_value>Zürich</arg_value>
//! ```

use serde_json::Map;

use super::tools::Tools;
use super::xml::typed;
use crate::ToolCall;

pub const KEY: &str = "<arg_key>";
pub const KEY_END: &str = "</arg_key>";
pub const VALUE: &str = "<arg_value>";
pub const VALUE_END: &str = "</arg_value>";

/// More arguments may always follow, so it is no call until the model has said that it `is_finished`.
pub fn call(text: &str, tools: &Tools, is_finished: bool) -> Option<ToolCall> {
    if !is_finished {
        return None;
    }
    let (tool, mut rest) = text.split_at(text.find(KEY).unwrap_or(text.len()));
    let (tool, mut arguments) = (tools.find(tool.trim())?, Map::new());
    while !rest.is_empty() {
        let (key, after) = keyed(rest.strip_prefix(KEY)?)?;
        // A value ends at the first closing tag before another key or nothing.
        let mut ends =
            after.match_indices(VALUE_END).map(|(at, _)| (&after[..at], after[at + VALUE_END.len()..].trim_start()));
        let value;
        (value, rest) = ends.find(|(_, next)| next.is_empty() || next.starts_with(KEY))?;
        arguments.insert(key.to_owned(), typed(value, |value| tools.allows(tool, key, value)));
    }
    Some(ToolCall::new(tool, arguments))
}

/// The key that `text` begins with, and what follows the tag that opens its value.
pub fn keyed(text: &str) -> Option<(&str, &str)> {
    let (key, after) = text.split_once(KEY_END)?;
    Some((key.trim(), after.trim_start().strip_prefix(VALUE)?))
}
