//! Fetches the next pieces of a large file on connections of their own.
//!
//! The pieces wait in memory and are handed over in order, so an unfinished file on disk is always the start of the whole
//! and is hashed as it is written. Each piece gets one try. The download asks for whatever did not come, so retries and
//! refusals are handled in one place.

use std::collections::VecDeque;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;

use super::agent::CONNECTIONS;
use super::client::{Target, part_start};
use super::download::BUFFER_BYTES;
use crate::progress::INTERVAL;

/// A smaller file comes on one connection.
const LARGE_FILE: u64 = 32 << 20;
/// The hub's storage may refuse a request for more than 50 GB, though it has larger files.
const MAX_REQUEST: u64 = 8 << 30;

pub struct ReadAhead {
    size: u64,
    piece_bytes: u64,
    /// How many pieces may be on their way, beside the download's own request.
    width: usize,
    /// Where the download's last request was answered. The hub counts requests, so pieces skip its redirect.
    target: Option<Target>,
    pieces: VecDeque<Piece>,
}

impl ReadAhead {
    pub fn new(size: u64) -> Self {
        // A longer piece hides more of a request's latency, and a kill loses the pieces that are in memory.
        let piece_bytes = (size / 256).clamp(4 << 20, 16 << 20);
        let width = if size < LARGE_FILE { 0 } else { CONNECTIONS - 1 };
        Self { size, piece_bytes, width, target: None, pieces: VecDeque::new() }
    }

    /// What the download should ask for itself, when it has the bytes before `at`.
    pub fn gap(&self, at: u64) -> Range<u64> {
        let most = if self.width == 0 { MAX_REQUEST } else { self.piece_bytes };
        at..self.pieces.front().map_or(self.size.min(at.saturating_add(most)), |piece| piece.rest.start)
    }

    /// Asks `target` for the pieces that follow a gap which ends at `from`.
    pub fn start(&mut self, target: Target, from: u64) {
        self.target = Some(target);
        self.fill(from);
    }

    /// Halves the connections, in case the server allows fewer.
    pub fn narrow(&mut self) {
        self.width /= 2;
        self.pieces.truncate(self.width);
    }

    /// The bytes from `at` on, which are none if they are slow to come. `None` if no piece is bringing them.
    pub fn take(&mut self, at: u64) -> Option<Vec<u8>> {
        loop {
            let piece = self.pieces.front_mut().filter(|piece| piece.rest.start <= at)?;
            match (piece.rest.start == at).then(|| piece.chunks.recv_timeout(INTERVAL)) {
                Some(Ok(bytes)) => {
                    piece.rest.start += bytes.len() as u64;
                    return Some(bytes);
                }
                Some(Err(RecvTimeoutError::Timeout)) => return Some(Vec::new()),
                Some(Err(RecvTimeoutError::Disconnected)) | None => {
                    let end = self.pieces.pop_front()?.rest.end;
                    self.fill(end.max(at));
                }
            }
        }
    }

    /// The bytes that have arrived and have not been taken.
    pub fn waiting(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.reached.load(Ordering::Relaxed) - piece.rest.start).sum()
    }

    fn fill(&mut self, from: u64) {
        let mut start = self.pieces.back().map_or(from, |last| last.rest.end);
        while let Some(target) = self.target.as_ref().filter(|_| self.pieces.len() < self.width && start < self.size) {
            let end = self.size.min(start.saturating_add(self.piece_bytes));
            self.pieces.push_back(Piece::fetch(target.clone(), start..end));
            start = end;
        }
    }
}

/// A range that a thread is fetching. Once this is dropped, the thread ends after its next read.
struct Piece {
    /// The part that has not been taken.
    rest: Range<u64>,
    /// The offset in the file up to which it has arrived.
    reached: Arc<AtomicU64>,
    chunks: Receiver<Vec<u8>>,
}

impl Piece {
    fn fetch(target: Target, range: Range<u64>) -> Self {
        let (sender, chunks) = mpsc::channel();
        let piece = Self { rest: range.clone(), reached: Arc::new(range.start.into()), chunks };
        let reached = piece.reached.clone();
        // Without a thread, the piece fails like any other.
        let _ = thread::Builder::new().name("download".into()).spawn(move || relay(&target, range, &reached, &sender));
        piece
    }
}

fn relay(target: &Target, range: Range<u64>, reached: &AtomicU64, chunks: &Sender<Vec<u8>>) -> Option<()> {
    let response = target.get(Some(&range)).ok().filter(|response| part_start(response) == Some(range.start))?;
    let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER_BYTES]);
    loop {
        // Only a body that is read to its end leaves the connection open for another piece.
        let read = body.read(&mut buffer).ok()? as u64;
        let count = Some(read.min(range.end - reached.load(Ordering::Relaxed))).filter(|&count| count > 0)?;
        reached.fetch_add(count, Ordering::Relaxed);
        chunks.send(buffer[..count as usize].to_vec()).ok()?;
    }
}
