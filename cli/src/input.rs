//! Text on its way in, from a file or standard input.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use crate::text::note;

/// About fifteen million tokens, far past any context.
const MAX_TEXT_BYTES: u64 = 64 << 20;

pub fn read_file(path: &Path) -> Result<String> {
    if path == Path::new("-") {
        return read_stdin();
    }
    File::open(path).map_err(Into::into).and_then(read).with_context(|| format!("cannot read {path:?}"))
}

/// Whether `path` is `-`, or on Unix any other name for what standard input reads, such as `/dev/stdin`.
pub fn is_stdin(path: &Path) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let identity = |path: &Path| path.metadata().ok().map(|about| (about.dev(), about.ino()));
        if identity(path).is_some_and(|own| Some(own) == identity("/dev/stdin".as_ref())) {
            return true;
        }
    }
    path == Path::new("-")
}

/// A pipe that nobody writes to or closes would look like a hang, so a long wait is announced.
pub fn read_stdin() -> Result<String> {
    let (reading, done) = mpsc::channel::<()>();
    let announce = move || {
        if done.recv_timeout(Duration::from_secs(2)) == Err(RecvTimeoutError::Timeout) && !io::stdin().is_terminal() {
            note("waiting for the end of standard input; if there is none to read, add </dev/null");
        }
    };
    let _ = std::thread::Builder::new().spawn(announce);
    let text = read(io::stdin()).context("cannot read standard input");
    drop(reading);
    text
}

fn read(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        bail!("it is longer than {} MiB", MAX_TEXT_BYTES >> 20);
    }
    decode(&bytes)
}

/// Refuses bytes that are not text. Line ends are kept.
fn decode(bytes: &[u8]) -> Result<String> {
    let text =
        onecopy_store::decode_text(bytes).map_err(|cause| anyhow!("{cause}; save the text as UTF-8"))?.into_owned();
    if text.contains('\0') {
        bail!("it has NUL characters, so it is binary, or UTF-16 or UTF-32 without a known mark; save it as UTF-8");
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marked_encodings_give_the_same_text() {
        for bytes in [
            &b"h\xc3\xa9\r\n"[..],
            b"\xef\xbb\xbfh\xc3\xa9\r\n",
            b"\xff\xfeh\0\xe9\0\r\0\n\0",
            b"\xfe\xff\0h\0\xe9\0\r\0\n",
        ] {
            assert_eq!(decode(bytes).unwrap(), "hé\r\n");
        }
    }

    #[test]
    fn other_encodings_are_refused() {
        for (bytes, cause) in
            [(&b"caf\xe9"[..], "byte 3"), (b"h\0i\0", "NUL"), (b"\xff\xfeh", "UTF-16"), (b"\xff\xfe\0\xd8", "UTF-16")]
        {
            assert!(decode(bytes).unwrap_err().to_string().contains(cause));
        }
    }
}
