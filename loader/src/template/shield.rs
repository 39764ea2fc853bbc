//! Keeps the spellings of control tokens in a message from becoming tokens.
//!
//! Before rendering, each one is broken by a mark after its first character. The rendered prompt is cut at the
//! spellings that are still whole, which are the template's own, and the marks are taken out of what lies between.

use std::borrow::Cow;

use crate::tokenizer::Literals;

/// Unicode sets these aside for a program's own use. Where a message has one anyway, it is escaped.
const BREAK: char = '\u{fdd0}';
const ESCAPE: char = '\u{fdd1}';
pub const MARKS: [char; 2] = [BREAK, ESCAPE];

pub fn shield(controls: &Literals, text: &str) -> String {
    // Each search resumes one character on, since spellings may overlap.
    let after = |start: usize| text.ceil_char_boundary(start + 1);
    let next = |&from: &usize| controls.find(&text[from..]).map(|start| after(from + start));
    let mut breaks: Vec<_> = std::iter::successors(next(&0), next).collect();
    // An unfinished spelling at the end, trimmed or not, could be completed by whatever the template puts next.
    breaks.extend(
        [text, text.trim_end_matches(super::python::is_space)]
            .into_iter()
            .flat_map(|text| controls.unfinished(text))
            .map(after),
    );
    breaks.sort_unstable();

    let mut shielded = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        match character {
            BREAK => shielded.extend([ESCAPE, '0']),
            ESCAPE => shielded.extend([ESCAPE, '1']),
            _ => shielded.push(character),
        }
        if breaks.binary_search(&(at + character.len_utf8())).is_ok() {
            shielded.push(BREAK);
        }
    }
    shielded
}

/// Whether a spelling followed by `rest` is the template's. A spelling of one character has its mark after it.
pub fn is_unbroken(rest: &str) -> bool {
    !rest.starts_with(BREAK)
}

pub fn restore(shielded: &str) -> Cow<'_, str> {
    if !shielded.contains(MARKS) {
        return Cow::Borrowed(shielded);
    }
    let mut characters = shielded.chars().filter(|&character| character != BREAK);
    let next = || match characters.next()? {
        ESCAPE => Some(if characters.next() == Some('0') { BREAK } else { ESCAPE }),
        other => Some(other),
    };
    Cow::Owned(std::iter::from_fn(next).collect())
}
