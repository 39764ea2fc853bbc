//! A file that is read once, from start to end, and of which only a little is held at a time.

use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_io::AsyncRead;

use super::reader::MAX_BYTES;
use super::{Gguf, Header};
use crate::{Error, Result};

/// The most bytes in one read, and so the most that are held of a stretch which nobody wants.
const READ_BYTES: usize = 1 << 20;

/// Moves a window over a file. The [`Gguf`] that comes with it can read what the window has, and what is kept.
pub struct GgufStream<R> {
    reader: R,
    held: Arc<Held>,
    /// The bytes that have been read, and that the file must have.
    position: u64,
    end: u64,
    buffer: Vec<u8>,
}

/// The window, which ends at the stream's position, and then the stretches that are kept.
pub(super) struct Held(Mutex<Vec<Stretch>>);

/// Those bytes of `wanted` that have been read.
struct Stretch {
    wanted: Range<u64>,
    bytes: Vec<u8>,
}

impl<R: AsyncRead + Unpin> GgufStream<R> {
    /// Reads the header. It does not state its length, so twice as much is read each time until it parses.
    pub async fn open(reader: R) -> Result<(Self, Gguf)> {
        let held = Arc::new(Held(Mutex::new(vec![Stretch { wanted: 0..u64::MAX, bytes: Vec::new() }])));
        let mut stream = Self { reader, held, position: 0, end: 0, buffer: vec![0; READ_BYTES] };
        let header = loop {
            let goal = (2 * stream.position).clamp(READ_BYTES as u64, MAX_BYTES as u64);
            let has_more = stream.read_to(goal).await? && goal < MAX_BYTES as u64;
            match Header::parse(&stream.held.lock()[0].bytes) {
                Err(Error::TruncatedHeader) if has_more => {}
                parsed => break parsed?,
            }
        };
        stream.end = header.data_end();
        let file = Gguf::held(header, stream.held.clone())?;
        Ok((stream, file))
    }

    /// Keeps these bytes for as long as the [`Gguf`] lives, or returns false if there is no memory for them. The window
    /// must not have moved yet.
    #[must_use]
    pub fn keep(&mut self, wanted: Range<u64>) -> bool {
        let (mut bytes, mut held) = (Vec::new(), self.held.lock());
        if !usize::try_from(wanted.end - wanted.start).is_ok_and(|len| bytes.try_reserve_exact(len).is_ok()) {
            return false;
        }
        let mut stretch = Stretch { wanted, bytes };
        stretch.append(0, &held[0].bytes);
        held.push(stretch);
        true
    }

    /// Reads on until the window has these bytes. Those before them can never be had again.
    pub async fn advance(&mut self, bytes: Range<u64>) -> Result<()> {
        // Nothing is let go until more must be read, so that many small tensors do not each move the whole window.
        if self.position < bytes.end {
            self.held.lock()[0].forget_before(bytes.start);
        }
        match self.read_to(bytes.end).await? {
            true => Ok(()),
            false => Err(Error::Truncated { expected: self.end, actual: self.position }),
        }
    }

    /// Reads to the end of the last tensor, and frees the window.
    pub async fn finish(mut self) -> Result<()> {
        self.advance(self.end..self.end).await?;
        self.held.lock()[0].bytes = Vec::new();
        Ok(())
    }

    /// Returns false if the file ends before `goal`.
    async fn read_to(&mut self, goal: u64) -> Result<bool> {
        while self.position < goal {
            let into = &mut self.buffer[..(goal - self.position).min(READ_BYTES as u64) as usize];
            let count = match std::future::poll_fn(|waker| Pin::new(&mut self.reader).poll_read(waker, into)).await {
                Ok(0) => return Ok(false),
                Ok(count) => count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(Error::Stream { position: self.position, cause: Arc::new(cause) }),
            };
            self.held.lock().iter_mut().for_each(|stretch| stretch.append(self.position, &self.buffer[..count]));
            self.position += count as u64;
        }
        Ok(true)
    }
}

impl Held {
    /// Fills `into` from `offset` on, if those bytes are held.
    pub(super) fn read(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        self.lock().iter().find_map(|Stretch { wanted, bytes }| {
            let start = usize::try_from(offset.checked_sub(wanted.start)?).ok()?;
            bytes.get(start..)?.get(..into.len()).map(|found| into.copy_from_slice(found))
        })
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Stretch>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stretch {
    /// Takes what it wants of the file's next `bytes`, which begin at `offset`.
    fn append(&mut self, offset: u64, bytes: &[u8]) {
        let within = |at: u64| at.saturating_sub(offset).min(bytes.len() as u64) as usize;
        self.bytes.extend_from_slice(&bytes[within(self.wanted.start)..within(self.wanted.end)]);
    }

    fn forget_before(&mut self, start: u64) {
        let passed = start.saturating_sub(self.wanted.start);
        self.bytes.drain(..passed.min(self.bytes.len() as u64) as usize);
        self.wanted.start += passed;
    }
}
