//! The characters that rendering treats specially: the marks of [`shield`](super::shield), and Python's white space.

use std::ops::RangeInclusive;

/// The marks are noncharacters, which Unicode sets aside for a program's own use. Where a message has one anyway, it is
/// escaped.
pub const BREAK: char = '\u{fdd0}';
pub const SEAL: char = '\u{fdd1}';
pub const ESCAPE: char = '\u{fdd2}';
/// Each mark, and what follows [`ESCAPE`] in its place.
pub const ESCAPES: [(char, char); 3] = [(BREAK, '\u{fdd3}'), (SEAL, '\u{fdd4}'), (ESCAPE, '\u{fdd5}')];
/// An image's place is this, its number and a [`BREAK`]. No escape gives it.
pub const IMAGE: &str = "\u{fdd2}\u{fdd6}";
/// Every character of a mark or of an escape.
pub const MARKS: RangeInclusive<char> = BREAK..='\u{fdd6}';

/// Whether Python's `isspace` holds. Unlike Rust, it also counts the four ASCII separators as white space.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}
