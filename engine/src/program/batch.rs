//! A step as plain data. Prefill, decode, many requests and a speculative guess differ only in its numbers.

use std::ops::Range;

use super::{FIRST_VIEW_TOKEN, Keeping, PAGE, Pooling, Sight, Spot};
use crate::sample::{Draw, Logprobs};

/// The tokens in one tile of a GPU's mat-vec kernels, in which a lane keeps each token's sums in registers. A longer
/// prompt goes through the matmul kernels.
pub const MATVEC_TILE: usize = 8;

/// The most rows of logits that one round of the output stage computes. Each row is as long as the vocabulary, and the
/// output stage has only mat-vec kernels. `step.wgsl` has room for just this many.
pub const MAX_LOGIT_ROWS: usize = 8;
const _: () = assert!(MAX_LOGIT_ROWS == 8 && MAX_LOGIT_ROWS <= MATVEC_TILE);

/// The most sequences in a batch. It is also the most tokens that a GPU samples at a time, and the most in a mat-vec batch.
pub const MAX_SEQUENCES: usize = 32;

/// A batch is cut at multiples of this many tokens, so that no tile of attention's queries is divided.
pub const CUT_MULTIPLE: usize = 64;

/// The most tokens in a guess. A page of recurrent state has room for the inputs of this many.
pub const MAX_GUESS: usize = 16;

/// One pass over the weights. Its rows are its sequences' tokens, in order.
#[derive(Debug, Clone)]
pub struct Batch {
    pub sequences: Vec<Sequence>,
    pub arithmetic: Arithmetic,
    /// If it is part of a longer batch of its one sequence, that batch's positions. A GPU computes it as it would have there.
    pub uncut: Option<Range<usize>>,
}

/// The kernels that a batch's projections go through on a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    /// Activations keep at least 16 bits.
    MatVec,
    /// It is faster for many rows, and may round its factors.
    Matmul,
}

/// One sequence's consecutive tokens within a batch.
#[derive(Debug, Clone)]
pub struct Sequence {
    pub input: Input,
    /// The position of the first token. The pages hold the earlier positions; what they hold from here on is stale.
    pub position: usize,
    /// Whether RoPE takes its factors for a long text.
    pub is_long: bool,
    pub sight: Sight,
    pub pages: Pages,
    pub wanted: Wanted,
}

#[derive(Debug, Clone)]
pub enum Input {
    Tokens(Vec<u32>),
    /// One token that the host has yet to see: the one at this index of those that the last batch samples.
    Sampled(usize),
    /// Tokens for the model's [`Head`](super::Head), with the hidden state before each, `[tokens, width]`. Its batch is
    /// either one such token, or only such sequences that want nothing, and then fills the head's KV cache.
    ///
    /// A head that `appends` nothing takes one token, which has no key in the model's cache. The sequence's position is
    /// then that of the last key, and the token is at the one after.
    Paired {
        tokens: Vec<u32>,
        hidden: Vec<f32>,
        appends: bool,
    },
}

/// Where a sequence's state is in the pools.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pages {
    /// A table for each way in which the model keeps keys and values.
    pub tables: Vec<PageTable>,
    pub recurrence: Option<Recurrence>,
}

/// The pages of a KV cache that a step reads or writes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PageTable {
    pub keeping: Keeping,
    /// The first of `pages` has the positions from `first * PAGE` on.
    pub first: usize,
    pub pages: Vec<u32>,
}

/// The pages of recurrent state that a step reads and writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Recurrence {
    /// The page to read. A text starts from zeros, and so has none.
    pub source: Option<u32>,
    /// How many of the inputs that a guess kept in `source` were accepted. They are folded in first.
    pub unfolded: usize,
    pub destination: u32,
    /// Whether `destination` gets the state from before the step's tokens and keeps their inputs, so that any number
    /// of them can be accepted. Otherwise it gets the state after them.
    pub is_guess: bool,
}

/// What a sequence wants back from its batch.
#[derive(Debug, Clone)]
pub enum Wanted {
    Nothing,
    /// A token sampled after each of its last rows, one for each draw.
    Tokens(Vec<Draw>),
    /// The logits of this many of its last rows.
    Logits(usize),
    /// Every row's hidden state.
    Hidden,
    /// One vector: its rows' hidden states, pooled and then put through the model's [`Readout`](super::Readout).
    Pooled(Pooling),
}

/// One result of a batch for one of its sequences. All its numbers are finite.
#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Token(u32),
    /// The token of a draw that asks for its log-probability.
    Scored(Logprobs),
    /// One row's logits.
    Logits(Vec<f32>),
    /// `[tokens, width]`, or the one vector that they were pooled into.
    Hidden(Vec<f32>),
    /// The hidden states of its last rows, which a model with a head adds to what is wanted. They are not checked.
    ForHead(Vec<Vec<f32>>),
}

/// A row of a batch that goes through the output stage.
#[derive(Debug, Clone, Copy)]
pub struct Output<'a> {
    /// The index of its sequence in the batch.
    pub sequence: usize,
    pub row: usize,
    /// How its token is sampled. With none, its logits are wanted.
    pub draw: Option<&'a Draw>,
}

impl Arithmetic {
    /// The faster arithmetic for a prompt of this many tokens.
    pub fn for_tokens(tokens: usize) -> Self {
        Self::Matmul.for_rows(tokens)
    }

    /// This arithmetic, unless a batch of this many rows is too short for matmul.
    pub fn for_rows(self, rows: usize) -> Self {
        if rows <= MATVEC_TILE { Self::MatVec } else { self }
    }
}

/// How many of a batch's `rows` the first few `sequences` get, if each in turn takes all of its positions that it can.
pub fn rows_of_each(sequences: &[Range<usize>], rows: usize) -> impl Iterator<Item = usize> {
    sequences.iter().scan(rows, |left, positions| {
        let count = positions.len().min(*left);
        *left -= count;
        (count > 0).then_some(count)
    })
}

/// The positions that those sequences then have in the batch.
pub fn first_rows(sequences: &[Range<usize>], rows: usize) -> impl Iterator<Item = Range<usize>> {
    sequences.iter().zip(rows_of_each(sequences, rows)).map(|(own, count)| own.start..own.start + count)
}

impl Batch {
    /// A batch of one sequence.
    pub fn of(sequence: Sequence) -> Self {
        Self { arithmetic: Arithmetic::for_tokens(sequence.tokens()), sequences: vec![sequence], uncut: None }
    }

    pub fn is_for_head(&self) -> bool {
        matches!(self.sequences[0].input, Input::Paired { .. })
    }

    pub fn rows(&self) -> usize {
        self.sequences.iter().map(Sequence::tokens).sum()
    }

    /// Each sequence with its rows.
    pub fn with_rows(&self) -> impl Iterator<Item = (&Sequence, Range<usize>)> {
        self.sequences.iter().scan(0, |end, sequence| {
            *end += sequence.tokens();
            Some((sequence, *end - sequence.tokens()..*end))
        })
    }

    /// Each row's token, with 0 in place of a view's, and of one that is yet to be sampled.
    pub fn tokens(&self) -> Vec<u32> {
        let each = self.sequences.iter().map(|sequence| match &sequence.input {
            Input::Tokens(tokens) | Input::Paired { tokens, .. } => &tokens[..],
            Input::Sampled(_) => &[0],
        });
        each.flatten().map(|&token| if token < FIRST_VIEW_TOKEN { token } else { 0 }).collect()
    }

    /// The rows that go through the output stage: all that are sampled, and then those whose logits are wanted.
    pub fn outputs(&self) -> Vec<Output<'_>> {
        let mut outputs = Vec::new();
        for (index, (sequence, rows)) in self.with_rows().enumerate() {
            let draws = match &sequence.wanted {
                Wanted::Nothing | Wanted::Hidden | Wanted::Pooled(_) => continue,
                Wanted::Tokens(draws) => draws.iter().map(Some).collect(),
                Wanted::Logits(count) => vec![None; *count],
            };
            assert!(draws.len() <= rows.len(), "a sequence wants more rows than it has");
            let each = (rows.end - draws.len()..).zip(draws);
            outputs.extend(each.map(|(row, draw)| Output { sequence: index, row, draw }));
        }
        outputs.sort_by_key(|output| output.draw.is_none());
        outputs
    }
}

impl Wanted {
    /// How many of a sequence's `rows` are needed after its last layer.
    pub fn last_rows(&self, rows: usize) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Tokens(draws) => draws.len(),
            Self::Logits(count) => *count,
            Self::Pooled(Pooling::Last) => 1,
            Self::Hidden | Self::Pooled(_) => rows,
        }
    }
}

impl Input {
    pub fn tokens(&self) -> usize {
        match self {
            Self::Tokens(tokens) | Self::Paired { tokens, .. } => tokens.len(),
            Self::Sampled(_) => 1,
        }
    }
}

impl Sequence {
    /// A sequence of zeros at `positions` that wants nothing back, and has the first pages of each of `keepings` in
    /// order. It is for callers that run kernels without a model, or only ask what a step would cost.
    pub fn in_first_pages(positions: Range<usize>, keepings: impl IntoIterator<Item = Keeping>) -> Self {
        let mut pages = Pages::default();
        for keeping in keepings {
            if keeping == Keeping::Recurrent {
                pages.recurrence = Some(Recurrence { source: None, unfolded: 0, destination: 0, is_guess: false });
            } else {
                let all = 0..positions.end.div_ceil(PAGE) as u32;
                pages.tables.push(PageTable { keeping, first: 0, pages: all.collect() });
            }
        }
        let input = Input::Tokens(vec![0; positions.len()]);
        Self {
            input,
            position: positions.start,
            is_long: false,
            sight: Sight::default(),
            pages,
            wanted: Wanted::Nothing,
        }
    }

    pub fn tokens(&self) -> usize {
        self.input.tokens()
    }

    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens()
    }

    /// How far its tokens are ahead of the last key that each sees. RoPE and a sliding window go by the token.
    pub fn lead(&self) -> usize {
        usize::from(matches!(self.input, Input::Paired { appends: false, .. }))
    }

    /// Where RoPE puts its token at `position`.
    pub fn spot(&self, position: usize) -> Spot {
        self.sight.spot(position + self.lead())
    }
}

impl Pages {
    pub fn table(&self, keeping: Keeping) -> &PageTable {
        self.tables.iter().find(|table| table.keeping == keeping).expect("a sequence has a table for each KV cache")
    }

    pub fn recurrence(&self) -> Recurrence {
        self.recurrence.expect("a recurrent model's sequence has pages of state")
    }
}

impl PageTable {
    /// The page that has the positions from `key * PAGE` on.
    #[inline(always)]
    pub fn page(&self, key: usize) -> u32 {
        self.pages[key - self.first]
    }
}
