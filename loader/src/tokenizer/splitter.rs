//! Cuts text into the words that BPE merges within.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input, PatternID};

/// One way to cut. The text between two matches is always a piece too.
pub enum Cut {
    /// Each match is a piece.
    Around(&'static str),
    /// A published pattern's alternatives, less the `\s+(?!\S)|\s+` that they all end with: see [`word_len`].
    Words(&'static [&'static str]),
}

/// Cuts, compiled to finite automata: nothing backtracks, so no input is slow or fails.
pub struct Splitter(Vec<(&'static Cut, Regex)>);

impl Splitter {
    /// Each of `cuts` cuts the results of the one before.
    pub fn new(cuts: &'static [Cut]) -> Self {
        let compile = |cut: &Cut| match cut {
            Cut::Around(pattern) => Regex::new(pattern).expect("the table's patterns are valid"),
            Cut::Words(words) => Regex::new_many(&[&words.join("|"), r"\s+"]).expect("the table's patterns are valid"),
        };
        Self(cuts.iter().map(|cut| (cut, compile(cut))).collect())
    }

    /// Calls `word` with each piece of `text`, in order.
    pub fn split(&self, text: &str, word: &mut impl FnMut(&str)) {
        split(&self.0, text, word);
    }
}

fn split(cuts: &[(&Cut, Regex)], mut text: &str, word: &mut impl FnMut(&str)) {
    while !text.is_empty() {
        let [(cut, regex), later @ ..] = cuts else { return word(text) };
        let (start, end) = match cut {
            Cut::Words(_) => (0, word_len(regex, text)),
            Cut::Around(_) => next_match(regex, text),
        };
        split(later, &text[..start], word);
        split(later, &text[start..end], word);
        text = &text[end..];
    }
}

/// Where the first match starts and ends. With none, both are the end of `text`.
fn next_match(regex: &Regex, text: &str) -> (usize, usize) {
    regex.find(text).map_or((text.len(), text.len()), |found| (found.start(), found.end()))
}

/// The length of the word that `text` starts with, or else of what comes before the first word.
///
/// A run of white space leaves its last character to the word after it. That is all that the published patterns
/// use look-ahead for, and doing it here lets them run without backtracking.
fn word_len(regex: &Regex, text: &str) -> usize {
    let Some(found) = regex.search_half(&Input::new(text).anchored(Anchored::Yes)) else {
        return next_match(regex, text).0;
    };
    let end = found.offset();
    let last = text.floor_char_boundary(end - 1);
    if found.pattern() != PatternID::ZERO && end < text.len() && last > 0 { last } else { end }
}
