//! A schema's patterns are JavaScript's, and llguidance's are those of the `regex` crate.

use std::str::Chars;

const ANY: &str = r"[\s\S]";

/// `pattern` in the syntax of the `regex` crate, without what no finite automaton follows. Look-around and word
/// boundaries go, and a back-reference becomes any text, so the result matches all that `pattern` does.
pub fn to_regex(pattern: &str) -> String {
    // Each group that is open, with where it began if it is a look-around.
    let (mut result, mut rest, mut groups) = (String::new(), pattern.chars(), Vec::new());
    while let Some(character) = rest.next() {
        let next = rest.as_str();
        match character {
            '\\' => match rest.next() {
                Some('b' | 'B') => {}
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
                Some(start) => result.truncate(start),
                None => result.push(')'),
            },
            // A brace that begins no count is a letter.
            '{' if !next.starts_with(|digit: char| digit.is_ascii_digit()) => result.push_str(r"\{"),
            other => result.push(other),
        }
    }
    result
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
    let mut follows_class = false;
    result.push('[');
    loop {
        let here = rest.as_str();
        match rest.next() {
            None => return,
            Some(']') => return result.push(']'),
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
        follows_class = is_class(here);
    }
}
