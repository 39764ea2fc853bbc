//! Turns bytes into text, for every file and request body that people write.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// Why bytes are not text.
#[derive(Debug, thiserror::Error)]
pub enum NotText {
    /// The byte at this offset is the first that is not valid.
    #[error("byte {0} is not UTF-8; save the text as UTF-8")]
    Utf8(usize),
    /// They start with UTF-16's byte-order mark.
    #[error("it starts as UTF-16 but is not; save it as UTF-8")]
    Utf16,
}

/// Reads UTF-8, or UTF-16 with a byte-order mark, as Windows' shells write it. A mark is dropped.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    match UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, encoding, true) if encoding == UTF_8 => Err(NotText::Utf8(Encoding::utf8_valid_up_to(bytes))),
        (_, _, true) => Err(NotText::Utf16),
    }
}
