//! Joins neighbouring symbols, best pair first, in `O(n log n)`. Both tokenizer models are this loop.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::TokenId;

/// Stands for text that has no token.
pub const NO_TOKEN: TokenId = TokenId::MAX;

/// What two neighbours become. The lowest rank is joined first, and the leftmost among equals.
#[derive(Clone, Copy)]
pub struct Join {
    pub rank: u32,
    pub id: TokenId,
}

/// A run of joined text. It is kept at the offset of its first byte. Every other offset has a `len` of 0.
#[derive(Clone, Copy, Default)]
struct Symbol {
    id: TokenId,
    len: u16,
    previous_len: u16,
}

/// Buffers that are reused from word to word.
#[derive(Default)]
pub struct Merger {
    symbols: Vec<Symbol>,
    /// Each possible join's rank and offset. Entries go stale as their neighbours are joined, and are checked when they
    /// come up.
    queue: BinaryHeap<Reverse<(u32, usize)>>,
}

impl Merger {
    /// Merges `units` (an id and a length in bytes each), and returns the id and byte range of each result.
    ///
    /// `join` is given two neighbours' ids and the bytes that they span.
    pub fn merge(
        &mut self,
        units: impl Iterator<Item = (TokenId, usize)>,
        join: impl Fn(TokenId, TokenId, Range<usize>) -> Option<Join>,
    ) -> impl Iterator<Item = (TokenId, Range<usize>)> {
        let Self { symbols, queue } = self;
        symbols.clear();
        let mut previous_len = 0;
        for (id, len) in units {
            symbols.push(Symbol { id, len: len as u16, previous_len });
            symbols.resize(symbols.len() + len - 1, Symbol::default());
            previous_len = len as u16;
        }

        let join_at = |symbols: &[Symbol], at: usize| {
            let left = Some(symbols[at]).filter(|left| left.len > 0)?;
            let right = symbols.get(at + usize::from(left.len))?;
            join(left.id, right.id, at..at + usize::from(left.len + right.len))
        };
        let entry_at = |symbols: &[Symbol], at| Some(Reverse((join_at(symbols, at)?.rank, at)));
        queue.extend((0..symbols.len()).filter_map(|at| entry_at(symbols, at)));
        while let Some(Reverse((rank, at))) = queue.pop() {
            let Some(Join { id, .. }) = join_at(symbols, at).filter(|join| join.rank == rank) else { continue };
            let Symbol { len: left_len, previous_len, .. } = symbols[at];
            let len = left_len + std::mem::take(&mut symbols[at + usize::from(left_len)].len);
            symbols[at] = Symbol { id, len, previous_len };
            if let Some(next) = symbols.get_mut(at + usize::from(len)) {
                next.previous_len = len;
            }
            queue.extend(entry_at(symbols, at));
            if previous_len > 0 {
                queue.extend(entry_at(symbols, at - usize::from(previous_len)));
            }
        }
        let live = symbols.iter().enumerate().filter(|(_, symbol)| symbol.len > 0);
        live.map(|(at, symbol)| (symbol.id, at..at + usize::from(symbol.len)))
    }
}
