//! Drafts by looking the end of the text up in the text itself, which foresees edits, quotations and tool calls.

use std::cmp::Reverse;
use std::task::Poll;

use super::{Completion, Drafter, MAX_DRAFT, Record};
use crate::Result;
use crate::runtime::Runner;
use crate::state::SequenceState;

/// The chance that a match goes on, until the text has shown better: for a length of 1, 2 to 3, 4 to 7, and so on.
const PRIORS: [f64; 5] = [0.15, 0.35, 0.6, 0.85, 0.95];
/// All matches of this length or more are alike.
const LONGEST: usize = 1 << (PRIORS.len() - 1);

/// It needs no index. A search is one pass over the tokens, which is far less than a step's attention is.
pub struct Lookup {
    /// The length of the text that it has seen.
    len: usize,
    found: Option<Match>,
    /// Where the last long match broke off. After an edit, a copy goes on from near there.
    left_at: Option<usize>,
    /// A record for each of the [`PRIORS`]. Every token is a verdict, whether or not it was drafted.
    records: [Record; PRIORS.len()],
}

/// The `len` tokens before `end` are the same as the text's last.
#[derive(Clone, Copy)]
struct Match {
    end: usize,
    len: usize,
}

impl Default for Lookup {
    fn default() -> Self {
        Self { len: 0, found: None, left_at: None, records: PRIORS.map(Record::assuming) }
    }
}

fn class_of(len: usize) -> usize {
    len.min(LONGEST).ilog2() as usize
}

impl Lookup {
    /// The longest match, and of those the nearest to where the last one was left, or else to the end.
    fn search(&self, text: &[u32]) -> Option<Match> {
        let (last, earlier) = text.split_last()?;
        let ends = earlier.iter().enumerate().filter(|(_, token)| *token == last).map(|(index, _)| index + 1);
        let matches = ends.map(|end| {
            let pairs = text[..end].iter().rev().zip(text.iter().rev()).take(LONGEST);
            Match { end, len: pairs.take_while(|(then, now)| then == now).count() }
        });
        matches.max_by_key(|found| (found.len, Reverse(found.end.abs_diff(self.left_at.unwrap_or(text.len())))))
    }

    /// Takes in the last token of `text`.
    fn follow(&mut self, text: &[u32]) {
        if let Some(Match { end, len }) = self.found {
            let is_right = text[end] == text[text.len() - 1];
            self.records[class_of(len)].note(Some(is_right));
            if is_right {
                self.found = Some(Match { end: end + 1, len: len + 1 });
                return;
            }
            self.left_at = (len >= LONGEST / 2).then_some(end).or(self.left_at);
        }
        self.found = self.search(text);
    }
}

impl Drafter for Lookup {
    fn forecast(&mut self, text: &[u32]) -> Vec<f64> {
        let first = if self.len == 0 { text.len() } else { self.len + 1 };
        (first..=text.len()).for_each(|len| self.follow(&text[..len]));
        self.len = text.len();
        let lens = self.found.into_iter().flat_map(|found| found.len..found.len + MAX_DRAFT);
        lens.map(|len| self.records[class_of(len)].chance()).collect()
    }

    /// A match near the end is a repetition, which goes round again.
    fn draft(
        &mut self,
        _: &mut dyn Runner,
        _: &SequenceState,
        completion: &Completion,
        depth: usize,
    ) -> Poll<Result<Vec<u32>>> {
        let following = self.found.map_or(&[][..], |found| &completion.tokens()[found.end..]);
        Poll::Ready(Ok(following.iter().copied().cycle().take(depth).collect()))
    }
}
