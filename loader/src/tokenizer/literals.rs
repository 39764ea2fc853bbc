//! Tokens that are found by their whole spelling, before any merging.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::TokenId;
use super::vocabulary::{Kind, Vocabulary};
use crate::{Error, Result};

/// The most bytes in all the spellings. The automaton takes some tens of bytes for each.
const MAX_TOTAL_BYTES: usize = 1 << 20;

pub struct Literals {
    /// The tokens, sorted by spelling, in the order of the automaton's patterns.
    tokens: Vec<(Box<str>, TokenId)>,
    longest: usize,
    automaton: AhoCorasick,
}

impl Literals {
    pub(super) fn check_size(vocabulary: &Vocabulary, kinds: &[Kind]) -> Result<()> {
        let total: usize = of_kinds(vocabulary, kinds).map(|(spelling, _)| spelling.len()).sum();
        if total > MAX_TOTAL_BYTES {
            let why = format!("its special tokens have {total} bytes, and the limit is {MAX_TOTAL_BYTES}");
            return Err(Error::Vocabulary(why));
        }
        Ok(())
    }

    /// The tokens of `kinds`, which have passed [`Self::check_size`].
    pub(super) fn new(vocabulary: &Vocabulary, kinds: &[Kind]) -> Result<Self> {
        let mut tokens: Vec<(Box<str>, _)> =
            of_kinds(vocabulary, kinds).map(|(spelling, id)| (spelling.into(), id)).collect();
        tokens.sort_unstable();
        let automaton = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(tokens.iter().map(|(spelling, _)| spelling.as_bytes()))
            .map_err(|cause| Error::Vocabulary(cause.to_string()))?;
        let longest = tokens.iter().map(|(spelling, _)| spelling.len()).max().unwrap_or(0);
        Ok(Self { tokens, longest, automaton })
    }

    /// Each token in `text` with the text before it, then the text that remains.
    ///
    /// A spelling is left as text unless `is_token` accepts what follows it.
    pub fn split<'a>(
        &self,
        text: &'a str,
        is_token: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = (&'a str, Option<TokenId>)> {
        let found = self.automaton.find_iter(text).filter(move |found| is_token(&text[found.end()..]));
        let found = found.map(|found| (found.range(), Some(self.tokens[found.pattern().as_usize()].1)));
        found
            .chain([(text.len()..text.len(), None)])
            .scan(0, move |start, (range, id)| Some((&text[std::mem::replace(start, range.end)..range.start], id)))
    }

    /// Where each spelling in `text` ends.
    pub fn ends(&self, text: &str) -> impl Iterator<Item = usize> {
        self.automaton.find_iter(text).map(|found| found.end())
    }

    /// Where the first spelling in `text` starts.
    pub fn find(&self, text: &str) -> Option<usize> {
        self.automaton.find(text).map(|found| found.start())
    }

    /// Each place from which the rest of `text` is the beginning of a spelling.
    pub fn unfinished(&self, text: &str) -> impl Iterator<Item = usize> {
        (text.len().saturating_sub(self.longest)..text.len()).filter(|&start| {
            text.get(start..).is_some_and(|tail| {
                let next = self.tokens.partition_point(|(spelling, _)| &**spelling < tail);
                self.tokens.get(next).is_some_and(|(spelling, _)| spelling.starts_with(tail))
            })
        })
    }
}

fn of_kinds<'a>(vocabulary: &'a Vocabulary, kinds: &[Kind]) -> impl Iterator<Item = (&'a str, TokenId)> {
    let chosen = vocabulary.iter().filter(move |(_, spelling, kind)| kinds.contains(kind) && !spelling.is_empty());
    chosen.map(|(id, spelling, _)| (spelling, id))
}
