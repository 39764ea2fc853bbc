//! Makes one batch of some sequences' next tokens. Every pass over the weights starts here.

use std::ops::Range;
use std::task::{Poll, ready};

use crate::Result;
use crate::program::{Arithmetic, Batch, Input, MAX_SEQUENCES, Wanted, rows_of_each};
use crate::runtime::{Runner, Ticket};
use crate::state::SequenceState;

/// One sequence's next tokens.
pub struct Feed<'a> {
    pub state: &'a mut SequenceState,
    pub input: Input,
    pub wanted: Wanted,
    /// Whether the tokens are a guess or have yet to be sampled, and so wait for [`SequenceState::commit`]. Known
    /// tokens are committed as the batch is submitted.
    pub is_tentative: bool,
}

/// How many tokens the next batch takes of the first few `sequences`, each of which is the positions that it has yet to
/// cache. They are served in order, up to `most` in all or what the runner allows. The batch has the `arithmetic` that is
/// asked for, unless it is too short for matmul.
pub fn cut(
    runner: &mut impl Runner,
    sequences: &[Range<usize>],
    most: usize,
    arithmetic: Arithmetic,
) -> Result<(Vec<usize>, Arithmetic)> {
    let sequences = &sequences[..sequences.len().min(MAX_SEQUENCES)];
    let rows = runner.batch_limit(sequences, most, arithmetic)?;
    Ok((rows_of_each(sequences, rows).collect(), arithmetic.for_rows(rows)))
}

/// Gets the feeds their pages and submits them. If this is pending or fails, no sequence has gained a token.
pub fn submit(runner: &mut impl Runner, mut feeds: Vec<Feed<'_>>, arithmetic: Arithmetic) -> Poll<Result<Ticket>> {
    let pools = feeds[0].state.pools().clone();
    ready!(pools.with_room(runner, |runner| {
        feeds.iter_mut().try_for_each(|feed| feed.state.prepare(feed.input.tokens(), feed.is_tentative, runner))
    }))?;
    let (mut sequences, mut known) = (Vec::with_capacity(feeds.len()), Vec::new());
    for Feed { state, input, wanted, is_tentative } in feeds {
        let sequence = state.describe(input, wanted);
        if let (Input::Tokens(tokens), false) = (&sequence.input, is_tentative) {
            known.push((state, tokens.clone()));
        }
        sequences.push(sequence);
    }
    let ticket = runner.submit(Batch { sequences, arithmetic, uncut: None })?;
    known.into_iter().for_each(|(state, tokens)| state.commit(&tokens));
    Poll::Ready(Ok(ticket))
}
