//! How much of one text another may reuse. Whatever a client can observe of the cache follows from this alone.

use std::collections::BTreeSet;

use crate::program::{FIRST_VIEW_TOKEN, VIEW_NAME_TOKENS};

/// A part of another's tokens is reused only in whole blocks of this many. If a client could tell from its count or its
/// speed that one more token was the same, it could read that text by guessing a token at a time.
pub const BLOCK: usize = 16;

/// How many tokens before a prompt's end its checkpoint is. A chat template may rewrite the opening of the last answer,
/// which is a few tokens, and this many take just one more pass of the mat-vec kernels to prefill again.
pub const REWRITTEN_TOKENS: usize = crate::program::MATVEC_TILE;

/// Who a text is from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Author {
    /// Texts with different salts share nothing.
    pub salt: Option<String>,
    /// Texts with the same number are one client's, who may reuse every token of them.
    pub client: Option<u64>,
}

/// Some of a prompt, or all of it and some of its answer.
#[derive(Debug, Clone)]
pub struct Text {
    pub tokens: Vec<u32>,
    /// Whether its keys have RoPE's factors for a long text.
    pub is_long: bool,
    pub prompt_len: usize,
    pub author: Author,
    /// The lengths of the whole prompts and answers that it begins with: its own, and those of texts that it has replaced.
    /// Without those, a client could tell that its text had been replaced, and so that another had gone on from it.
    pub ends: BTreeSet<usize>,
}

impl Text {
    pub fn new(tokens: Vec<u32>, is_long: bool, prompt_len: usize, author: Author) -> Self {
        let ends = if tokens.len() < prompt_len { BTreeSet::new() } else { [prompt_len, tokens.len()].into() };
        Self { tokens, is_long, prompt_len, author, ends }
    }

    /// How many of `tokens` their `author` may take from it. The last is always run, since its logits are needed.
    pub fn shared_with(&self, tokens: &[u32], is_long: bool, author: &Author) -> usize {
        if self.author.salt != author.salt || self.is_long != is_long {
            return 0;
        }
        let (mut same, is_of_view) = (common_len(&self.tokens, tokens), |token: &u32| *token >= FIRST_VIEW_TOKEN);
        // Part of a view's name could be another image's too.
        let named = tokens[..same].iter().rev().take(VIEW_NAME_TOKENS).take_while(|token| is_of_view(token)).count();
        if named < VIEW_NAME_TOKENS && tokens.get(same).is_some_and(is_of_view) {
            same -= named;
        }
        let is_its_own = author.client.is_some() && self.author.client == author.client;
        let last_end = self.ends.range(..=same).next_back().copied().unwrap_or(0);
        // Whoever has the start of a view has its image, and so learns nothing from the rest.
        let in_view = (whole_blocks(same)..same).rfind(|&at| is_of_view(&tokens[at])).map_or(0, |at| at + 1);
        let shared = if is_its_own { same } else { whole_blocks(same).max(last_end).max(in_view) };
        shared.min(tokens.len() - 1)
    }

    /// Whether it begins with the first `len` tokens of `other`, and would have the same pages for them.
    pub fn begins_with(&self, other: &Self, len: usize) -> bool {
        (&self.author.salt, self.is_long) == (&other.author.salt, other.is_long)
            && self.tokens.starts_with(&other.tokens[..len])
    }

    /// Whether its prompt goes on from that of `other`.
    pub fn is_later_turn_of(&self, other: &Self) -> bool {
        let unchanging = other.prompt_len.saturating_sub(REWRITTEN_TOKENS).min(other.tokens.len());
        self.prompt_len > other.prompt_len && self.begins_with(other, unchanging)
    }
}

pub fn whole_blocks(tokens: usize) -> usize {
    tokens / BLOCK * BLOCK
}

/// How many first tokens are the same. Runs are compared first, which is several times as fast as one token at a time.
pub fn common_len(one: &[u32], other: &[u32]) -> usize {
    const RUN: usize = 256;
    let runs = one.chunks_exact(RUN).zip(other.chunks_exact(RUN)).take_while(|(a, b)| a == b).count();
    runs * RUN + one[runs * RUN..].iter().zip(&other[runs * RUN..]).take_while(|(a, b)| a == b).count()
}

#[test]
fn a_view_is_shared_only_if_all_of_its_name_is_the_same() {
    let view = |differing: u32| (0..20).map(move |at| FIRST_VIEW_TOKEN + at % 8 + u32::from(at % 8 >= differing) * 8);
    let prompt = |differing, last| Vec::from_iter([5; 15].into_iter().chain(view(differing)).chain([last, 9]));
    let text = Text::new(prompt(8, 6), false, 37, Author::default());
    let shared = [0, 1, 7, 8].map(|differing| text.shared_with(&prompt(differing, 7), false, &text.author));
    assert_eq!(shared, [0, 0, 0, 35]);
}
