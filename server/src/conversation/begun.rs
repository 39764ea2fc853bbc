//! Where JSON goes on from, when a last message is continued under a format.

use onecopy::Constraint;
use serde_json::Value;

use crate::failure::{Failure, Outcome};

/// Each opening bracket that is tried may take a pass over the message.
const MAX_OPENINGS: usize = 256;

/// The constraint for what follows `message`, and the JSON that this has begun. After other words, such as "According
/// to [1]:", the JSON starts afresh.
pub fn continuing(fresh: Constraint, message: &str) -> Outcome<(Constraint, &str)> {
    let opens: &[_] = if message.contains('"') && fresh.after("\"").is_some() { &['{', '[', '"'] } else { &['{', '['] };
    let Some((json, is_certain)) = last_json(message.trim_start(), opens) else { return Ok((fresh, "")) };
    match fresh.after(json) {
        Some(rest) => Ok((rest, json)),
        None if is_certain => Err(Failure::bad_request("the last message begins JSON that the format does not allow")),
        None => Ok((fresh, "")),
    }
}

/// The JSON value that `text` ends in or with, and whether it is certain to be meant as the answer: it is unfinished, or
/// it is all of the text. Within the text, it starts at one of `opens`.
fn last_json<'a>(text: &'a str, opens: &[char]) -> Option<(&'a str, bool)> {
    let mut start = 0;
    for _ in 0..MAX_OPENINGS {
        let rest = &text[start..];
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
        let skipped = match values.next()? {
            Err(error) if error.is_eof() => return Some((rest, true)),
            Ok(_) if rest[values.byte_offset()..].trim().is_empty() => return Some((rest.trim_end(), start == 0)),
            Ok(_) => values.byte_offset(),
            Err(_) => rest.ceil_char_boundary(1),
        };
        start += skipped + rest[skipped..].find(opens)?;
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_is_told_from_words_with_brackets() {
        for (text, expected) in [
            (r#"{"a": [1, "b"#, Some((r#"{"a": [1, "b"#, true))),
            (r#"The {name, age} of "Ada": {"#, Some(("{", true))),
            (r#"Sure: "r"#, Some(("\"r", true))),
            ("1.", Some(("1.", true))),
            ("{}\n", Some(("{}", true))),
            ("See [1] ", Some(("[1]", false))),
            ("According to [1], é is:", None),
            ("[Answer] ", None),
            ("", None),
        ] {
            assert_eq!(super::last_json(text, &['{', '[', '"']), expected, "{text}");
        }
    }
}
