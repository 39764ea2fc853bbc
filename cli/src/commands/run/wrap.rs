//! Breaks lines at spaces, in text that comes a few letters at a time.

use unicode_width::UnicodeWidthChar;

const FENCE: &str = "```";
const TAB_STOP: usize = 8;

/// A word is held back only until it is known whether it fits. Fenced code is left alone, since people copy it.
#[derive(Default)]
pub struct Wrapper {
    /// The cells that the terminal's line has so far.
    column: usize,
    /// Spaces, and then the start of a word.
    held: String,
    /// The first few letters of the text's line.
    opening: String,
    is_in_code: bool,
}

impl Wrapper {
    /// What to print of `text`, and of what was held back, on a terminal that has this `width`.
    pub fn push(&mut self, text: &str, width: usize) -> String {
        let mut shown = String::new();
        for character in text.chars() {
            let ends_word = character.is_ascii_whitespace() && !self.held.ends_with(' ');
            if ends_word || character == '\n' {
                self.release(&mut shown, width);
            }
            self.follow_fences(character);
            let may_wrap = (character == ' ' && self.column > 0 && !self.is_in_code) || !self.held.is_empty();
            self.held.push(character);
            if may_wrap && character != ' ' && self.column + self.held.chars().map(cells).sum::<usize>() > width {
                self.held = format!("\n{}", self.held.trim_start_matches(' '));
            }
            // Scripts with wide letters have no spaces, and may break anywhere.
            if !may_wrap || self.held.starts_with('\n') || cells(character) == 2 {
                self.release(&mut shown, width);
            }
        }
        shown
    }

    /// What was held back. The next text begins a line.
    pub fn finish(&mut self) -> String {
        std::mem::take(self).held
    }

    fn release(&mut self, shown: &mut String, width: usize) {
        for character in self.held.drain(..) {
            self.column = match character {
                '\n' => 0,
                '\t' => (self.column + 1).next_multiple_of(TAB_STOP).min(width),
                // The terminal has broken the line itself.
                _ if self.column + cells(character) > width => cells(character),
                _ => self.column + cells(character),
            };
            shown.push(character);
        }
    }

    fn follow_fences(&mut self, character: char) {
        if character == '\n' {
            self.opening.clear();
        } else if self.opening.len() < FENCE.len() && !(self.opening.is_empty() && character == ' ') {
            self.opening.push(character);
            self.is_in_code ^= self.opening == FENCE;
        }
    }
}

fn cells(character: char) -> usize {
    character.width().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_break_at_spaces_however_the_text_is_cut() {
        for (text, expected) in [
            ("one two three four", "one two\nthree four"),
            ("0123456789 a", "0123456789\na"),
            ("a 0123456789ab cd efghijk", "a\n0123456789ab cd\nefghijk"),
            ("a  \n  b c\n\nd ", "a  \n  b c\n\nd "),
            ("cafe\u{301} cafe\u{301}s 空空", "cafe\u{301} cafe\u{301}s\n空空"),
            ("```\none two three\n```\none two three", "```\none two three\n```\none two\nthree"),
        ] {
            for size in [1, 3, 100] {
                let (mut wrapper, letters) = (Wrapper::default(), Vec::from_iter(text.chars()));
                let shown: String =
                    letters.chunks(size).map(|part| wrapper.push(&String::from_iter(part), 10)).collect();
                assert_eq!(shown + &wrapper.finish(), expected);
            }
        }
    }
}
