//! Joins the blocks of a reply's reasoning or answer, without the white space around them.

use std::mem::take;

/// The reasoning or the answer, either of which may come in several blocks.
#[derive(Debug, Clone, Default)]
pub struct Writer {
    pub ready: String,
    /// White space that is written only if text follows it.
    gap: String,
    /// Whether a block has begun, and has had only white space.
    is_fresh: bool,
    has_text: bool,
}

impl Writer {
    pub fn begin(&mut self) {
        self.is_fresh = true;
        self.gap = if self.has_text { "\n\n" } else { "" }.to_owned();
    }

    pub fn write(&mut self, text: &str) {
        let text = if self.is_fresh { text.trim_start() } else { text };
        if !text.is_empty() {
            self.ready.extend([&take(&mut self.gap), text]);
            self.is_fresh = false;
            self.has_text |= !text.trim().is_empty();
        }
    }

    /// As [`Self::write`], but the block will not end in white space.
    pub fn write_trimmed(&mut self, text: &str) {
        let (words, space) = text.split_at(text.trim_end().len());
        self.write(words);
        if !self.is_fresh {
            self.gap.push_str(space);
        }
    }
}
