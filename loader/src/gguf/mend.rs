//! Strings that are not UTF-8. llama.cpp checks none, and its quantizer may cut a note in the middle of a letter.

use std::borrow::Cow;

use gguf_rs_lib::format::GGUFValueType as Kind;

use super::reader::{Reader, width};
use crate::Result;

/// In a token's spelling, the private character this far above a stray byte stands for it.
const STRAY_BYTES: u32 = 0x10_ff00;

/// A [checked](Reader::value) value's bytes, with every string made UTF-8. A stray byte becomes U+FFFD, unless the
/// value `is_vocabulary`, whose tokens must still print it: see [`stray_byte`].
pub(super) fn mended(kind: Kind, bytes: &[u8], is_vocabulary: bool) -> Result<Cow<'_, [u8]>> {
    let (mut mended, mut copied) = (Vec::new(), 0);
    each_string(&mut Reader::new(bytes), kind, 1, &mut |start, string| {
        if str::from_utf8(string).is_err() {
            let text = if is_vocabulary { escaped(string).into() } else { String::from_utf8_lossy(string) };
            mended.extend([&bytes[copied..start], &(text.len() as u64).to_le_bytes(), text.as_bytes()].concat());
            copied = start + size_of::<u64>() + string.len();
        }
    })?;
    Ok(if copied == 0 { bytes.into() } else { [&mended, &bytes[copied..]].concat().into() })
}

/// Calls `visit` with each string in `count` values, and the position of the length that precedes it.
fn each_string(reader: &mut Reader, kind: Kind, count: u64, visit: &mut impl FnMut(usize, &[u8])) -> Result<()> {
    match width(kind) {
        Some(width) => reader.bytes(count * width).map(drop),
        None => (0..count).try_for_each(|_| {
            let start = reader.position();
            if kind == Kind::String {
                return reader.string().map(|string| visit(start, string));
            }
            let (kind, count) = (reader.kind()?, reader.u64()?);
            each_string(reader, kind, count, visit)
        }),
    }
}

fn escaped(string: &[u8]) -> String {
    let stand_in = |&byte: &u8| char::from_u32(STRAY_BYTES + u32::from(byte));
    string.utf8_chunks().flat_map(|run| run.valid().chars().chain(run.invalid().iter().filter_map(stand_in))).collect()
}

/// The byte that a character of a token's spelling stands for, if the file's spelling was not UTF-8 there.
pub(crate) fn stray_byte(character: char) -> Option<u8> {
    u8::try_from(u32::from(character).checked_sub(STRAY_BYTES)?).ok().filter(|byte| !byte.is_ascii())
}
