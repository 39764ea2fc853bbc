//! Turns bytes into text, for every file and request body that people write.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// Reads UTF-8, or UTF-16 with a byte-order mark, as Windows' shells write it. A mark is dropped.
/// The error is a clause that says what is wrong.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    match UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, encoding, true) if encoding == UTF_8 => {
            Err(format!("byte {} is not UTF-8", Encoding::utf8_valid_up_to(bytes)))
        }
        (_, _, true) => Err("it starts as UTF-16 but is not".into()),
    }
}
