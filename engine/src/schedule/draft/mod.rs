//! Speculation. A drafter proposes the next few tokens, and one batch verifies them all.
//!
//! Each row of that batch is sampled with the draw that it would have had alone, so a draft changes only the speed.
//!
//! | File | Holds |
//! |---|---|
//! | `lookup.rs`, `head.rs` | Two drafters. The third, a small model, is in `api/drafter.rs` |
//! | `acceptance.rs`, `times.rs` | What is measured |
//! | `depth.rs` | How many tokens are worth drafting |

mod acceptance;
mod depth;
mod head;
mod lookup;
#[cfg(test)]
mod tests;
mod times;

use std::collections::BTreeMap;
use std::task::{Poll, ready};

pub use self::acceptance::Acceptance;
use self::acceptance::Record;
use self::depth::{Offer, Source, Wish, choose};
pub use self::head::{HeadDrafter, HeadUpdate};
use self::lookup::Lookup;
pub use self::times::StepTimes;
use super::{Completion, Host};
use crate::Result;
use crate::platform::Instant;
use crate::program::{MAX_GUESS, MAX_SEQUENCES};
use crate::runtime::Runner;
use crate::state::{SequenceState, is_shortage};

/// The most tokens in a draft. A guess has the last known token before them.
pub const MAX_DRAFT: usize = MAX_GUESS - 1;

/// Proposes tokens for one completion.
pub trait Drafter: Send + Sync {
    /// Learns from what `text` has gained since the last call. Returns the chance that each token of its next draft is
    /// right if those before it are, for as many as it could draft.
    fn forecast(&mut self, text: &[u32]) -> Vec<f64>;

    /// Up to `depth` tokens to follow the completion's, for which `state` has pages. It is asked again while it is pending.
    fn draft(
        &mut self,
        runner: &mut dyn Runner,
        state: &SequenceState,
        completion: &Completion,
        depth: usize,
    ) -> Poll<Result<Vec<u32>>>;

    /// Gives back any memory that it has taken, since the model is short of it.
    fn release(&mut self) {}
}

/// One completion's drafters.
#[derive(Default)]
pub struct Drafters {
    each: BTreeMap<Source, Box<dyn Drafter>>,
    round: Round,
}

/// How far the draft for the next step is.
#[derive(Default, Clone, Copy)]
enum Round {
    #[default]
    Undecided,
    Wished(Wish),
    Drafting(Wish, Instant),
    Done,
}

impl Drafters {
    /// The lookup, and a drafter that has `weights` if there is one.
    pub fn beside_lookup(weights: Option<Box<dyn Drafter>>) -> Self {
        let mut each = BTreeMap::from_iter(weights.map(|drafter| (Source::Weights, drafter)));
        each.insert(Source::Lookup, Box::<Lookup>::default());
        Self { each, round: Round::Undecided }
    }

    /// Lets the next step have a draft of its own.
    pub fn end_round(&mut self) {
        self.round = Round::Undecided;
    }

    /// Has the next step go without a draft, and the drafters without their memory. Returns whether that could help.
    pub fn give_way(&mut self) -> bool {
        self.each.values_mut().for_each(|drafter| drafter.release());
        self.round = Round::Done;
        !self.each.is_empty()
    }
}

/// A completion that is to decode, with what it drafts by.
pub struct Decoding<'a> {
    pub completion: &'a mut Completion,
    pub state: &'a mut SequenceState,
    pub drafters: &'a mut Drafters,
}

/// Whether any of a batch's completions should draft, going by their texts as they are now.
pub fn would_pay(lanes: &mut [Decoding<'_>], host: &impl Host) -> bool {
    wishes(lanes, host).iter().any(Option::is_some)
}

fn wishes(lanes: &mut [Decoding<'_>], host: &impl Host) -> Vec<Option<Wish>> {
    let most_rows = lanes.first().map_or(0, |lane| lane.state.pools().capacity.batch.min(MAX_SEQUENCES));
    let offers = lanes.iter_mut().map(|Decoding { completion, state, drafters }| {
        let room = completion.room_for_draft(state);
        let each = drafters.each.iter_mut().map(|(&source, drafter)| (source, drafter.forecast(completion.tokens())));
        each.map(|(source, chances)| (source, Offer::new(&chances[..room.min(chances.len())]))).collect()
    });
    let offers: Vec<Vec<_>> = offers.collect();
    let has_any = offers.iter().any(|own| !own.is_empty());
    let costs = has_any.then(|| host.step_times().costs(lanes.len()..=most_rows)).flatten();
    costs.map_or(vec![None; lanes.len()], |costs| choose(&offers, &costs))
}

/// Gives each of a batch's completions the draft that is worth its time. An error is the model's, and not a drafter's.
pub fn draft<R: Runner>(lanes: &mut [Decoding<'_>], runner: &mut R, host: &impl Host) -> Poll<Result<()>> {
    if lanes.iter().all(|lane| matches!(lane.drafters.round, Round::Undecided)) {
        for (wish, lane) in wishes(lanes, host).into_iter().zip(&mut *lanes) {
            lane.drafters.round = wish.map_or(Round::Done, Round::Wished);
        }
    }
    for Decoding { completion, state, drafters } in lanes {
        if let Round::Wished(wish) = drafters.round {
            let pools = state.pools().clone();
            ready!(pools.with_room(runner, |runner| state.prepare(1 + wish.depth, true, runner)))?;
            drafters.round = Round::Drafting(wish, host.now());
        }
        let Round::Drafting(Wish { source, depth }, started) = drafters.round else { continue };
        let drafter = drafters.each.get_mut(&source).expect("it has made an offer");
        match ready!(drafter.draft(runner, state, completion, depth)) {
            Ok(tokens) => {
                if source == Source::Weights && !tokens.is_empty() {
                    host.step_times().drafted((host.now() - started) / tokens.len() as u32);
                }
                completion.set_draft(tokens);
            }
            // The text does not depend on a drafter, so the completion goes on without this one.
            Err(error) => {
                drafters.each.remove(&source);
                completion.drafts.failure = (!is_shortage(&error)).then(|| error.to_string());
            }
        }
        drafters.round = Round::Done;
    }
    Poll::Ready(Ok(()))
}
