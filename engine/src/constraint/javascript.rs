//! A schema's patterns are JavaScript's, and llguidance's are those of the `regex` crate.

use std::str::Chars;

const ANY: &str = r"[\s\S]";
/// The characters that JavaScript sees as two surrogates. Each half may match one, or nothing.
const ASTRAL: &str = r"\x{10000}-\x{10FFFF}";

/// `pattern` in the syntax of the `regex` crate, without what no finite automaton follows. Look-around and word
/// boundaries go, and a back-reference becomes any text, so the result matches all that `pattern` does.
pub fn to_regex(pattern: &str) -> String {
    // Each group that is open, with where it began if it is a look-around.
    let (mut result, mut rest, mut groups) = (String::new(), pattern.chars(), Vec::new());
    while let Some(character) = rest.next() {
        let next = rest.as_str();
        match character {
            '\\' if after_surrogate(next).is_some() => {
                rest = after_surrogate(next).unwrap_or(next).chars();
                result.extend(["(?:[", ASTRAL, "]?)"]);
            }
            '\\' => match rest.next() {
                Some('b' | 'B') => rest = after_quantifier(rest.as_str()).chars(),
                Some(kind @ ('1'..='9' | 'k')) => {
                    let after = rest.as_str().trim_start_matches(|digit: char| digit.is_ascii_digit());
                    rest = after.split_once('>').filter(|_| kind == 'k').map_or(after, |(_, after)| after).chars();
                    result.extend(["(?:", ANY, "*)"]);
                }
                escaped => push_escape(escaped, &mut rest, &mut result),
            },
            // In Python, whose patterns pydantic copies, `[^]a]` is one class.
            '[' if next.starts_with("^]") && next[2..].matches(['[', ']']).next() != Some("]") => {
                rest = next[2..].chars();
                result.push_str(ANY);
            }
            '[' => push_class(&mut rest, &mut result),
            '(' => {
                groups
                    .push(["?=", "?!", "?<=", "?<!"].iter().any(|kind| next.starts_with(kind)).then_some(result.len()));
                result.push('(');
            }
            ')' => match groups.pop().flatten() {
                Some(start) => {
                    result.truncate(start);
                    rest = after_quantifier(next).chars();
                }
                None => result.push(')'),
            },
            // A brace that begins no count is a letter.
            '{' if after_count(next).is_none() => result.push_str(r"\{"),
            // Python's count may lack its least.
            '{' if next.starts_with(',') => result.push_str("{0"),
            other => result.push(other),
        }
    }
    result
}

/// What follows the count, such as `1,3}`, that `text` begins with.
fn after_count(text: &str) -> Option<&str> {
    let is_digit = |digit: char| digit.is_ascii_digit();
    let after = text.trim_start_matches(is_digit);
    let after = after.strip_prefix(',').map_or(after, |most| most.trim_start_matches(is_digit));
    after.strip_prefix('}').filter(|_| after.len() < text.len())
}

/// `text` without the quantifier that it may begin with.
fn after_quantifier(text: &str) -> &str {
    let after = text.strip_prefix(['*', '+', '?']).or_else(|| after_count(text.strip_prefix('{')?));
    after.map_or(text, |after| after.strip_prefix('?').unwrap_or(after))
}

/// What follows the surrogate, such as `uD800`, that `text` begins with.
fn after_surrogate(text: &str) -> Option<&str> {
    let (digits, after) = text.strip_prefix('u')?.split_at_checked(4)?;
    matches!(u16::from_str_radix(digits, 16), Ok(0xD800..=0xDFFF)).then_some(after)
}

/// Appends an escape, and the braces of one such as `\p{L}`.
fn push_escape(escaped: Option<char>, rest: &mut Chars<'_>, result: &mut String) {
    match escaped {
        Some('0') => result.push_str(r"\x00"),
        Some('Z') => result.push_str(r"\z"),
        // To the `regex` crate, the first two would be the ends of a word.
        Some(letter @ ('<' | '>' | '\u{80}'..)) => result.push(letter),
        _ => result.extend(['\\'].into_iter().chain(escaped)),
    }
    if matches!(escaped, Some('p' | 'P' | 'u' | 'x')) && rest.as_str().starts_with('{') {
        result.extend(rest.take_while(|&character| character != '}').chain(['}']));
    }
}

/// Appends the class whose bracket has just been read. In JavaScript, classes do not nest, and a hyphen next to one such
/// as `\w` is a letter.
fn push_class(rest: &mut Chars<'_>, result: &mut String) {
    let is_class = |text: &str| matches!(text.as_bytes(), [b'\\', b'd' | b'D' | b's' | b'S' | b'w' | b'W' | b'p', ..]);
    let (start, is_negated) = (result.len(), rest.as_str().starts_with('^'));
    let (mut follows_class, mut follows_hyphen, mut has_surrogate) = (false, false, false);
    result.push('[');
    loop {
        let here = rest.as_str();
        match rest.next() {
            None => return,
            Some(']') if has_surrogate && !is_negated => {
                result.insert_str(start, "(?:");
                return result.push_str("]?)");
            }
            Some(']') => return result.push(']'),
            Some('\\') if after_surrogate(rest.as_str()).is_some() => {
                let after = after_surrogate(rest.as_str()).unwrap_or_default();
                let after = after.strip_prefix(r"-\").and_then(after_surrogate).unwrap_or(after);
                // A range is cut where the surrogates begin or end. A class may not be empty, so a negated one names a
                // noncharacter instead.
                result.extend(follows_hyphen.then_some(r"\uD7FF"));
                result.push_str(if is_negated { r"\x{10FFFF}" } else { ASTRAL });
                result.extend((after.starts_with('-') && !after.starts_with("-]")).then_some(r"\uE000"));
                (*rest, has_surrogate) = (after.chars(), true);
            }
            Some('\\') => push_escape(rest.next(), rest, result),
            // pydantic's patterns are the `regex` crate's own, and may have a class such as `[:alpha:]`.
            Some('[') if here.as_bytes().windows(2).take(10).any(|pair| pair == b":]") && here.starts_with("[:") => {
                result.push('[');
                result.extend(rest.take_while(|&character| character != ']').chain([']']));
            }
            Some('[') => result.push_str(r"\["),
            Some('-') if follows_class || is_class(rest.as_str()) => result.push_str(r"\-"),
            Some(other) => result.push(other),
        }
        (follows_class, follows_hyphen) = (is_class(here), here.starts_with('-'));
    }
}
