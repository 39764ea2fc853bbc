//! Speculation on the fake runner and its clock.

use std::task::Poll;
use std::time::Duration;

use super::{Drafter, Lookup, MAX_DRAFT};
use crate::Sampling;
use crate::schedule::fake::{Fake, KEEPINGS, LIMITS};
use crate::schedule::fake_drafter::Seer;
use crate::schedule::fake_server::{Server, expected, text};
use crate::schedule::{Completion, Ending, Host};

/// Rows are free up to a tile of 8, as on a GPU whose memory sets the pace.
const TILED: fn(usize) -> Duration = |rows| Duration::from_millis(10) * rows.div_ceil(8) as u32;
/// Each row takes half of a step, as on a CPU or with a mixture of experts.
const STEEP: fn(usize) -> Duration = |rows| Duration::from_millis(5 + 5 * rows as u64);
const LINEAR: fn(usize) -> Duration = |rows| Duration::from_millis(10 * rows as u64);

/// Answers `requests` at once, each as the model would alone. Returns the time that took, and the server.
fn answer(batch_time: fn(usize) -> Duration, seer: Option<Seer>, requests: u32) -> (f64, Server) {
    let mut server = Server::new(&KEEPINGS, 32);
    server.fake.batch_time = batch_time;
    seer.into_iter().for_each(|seer| server.draft_with(seer));
    let (started, ids) =
        (server.fake.clock.now(), Vec::from_iter((0..requests).map(|at| server.submit(&[at], 1000, false))));
    server.finish();
    (0..).zip(ids).for_each(|(token, id)| assert_eq!(server.summaries[&id].written, expected(&[token], 1000)));
    ((server.fake.clock.now() - started).as_secs_f64(), server)
}

#[test]
fn the_depth_comes_near_the_best_for_each_cost_and_acceptance() {
    let slow = Duration::from_millis(20);
    // The best gain is worked out by hand, for a drafter whose mistakes cannot be foreseen.
    for (batch_time, wrong_one_in, token_time, best) in [
        (TILED, usize::MAX, Duration::ZERO, 8.0),
        (TILED, 4, Duration::ZERO, 4.0),
        (TILED, 2, Duration::from_millis(1), 2.0 / 1.2),
        (STEEP, usize::MAX, Duration::ZERO, 16.0 / 8.5),
        (STEEP, 1, Duration::ZERO, 1.0),
        (LINEAR, usize::MAX, Duration::ZERO, 1.0),
        (TILED, usize::MAX, slow, 1.0),
        (TILED, 1, Duration::from_millis(3), 1.0),
    ] {
        let seer = Seer { wrong_one_in, token_time, ..Seer::FREE };
        let gain = answer(batch_time, None, 1).0 / answer(batch_time, Some(seer), 1).0;
        let least = if best == 1.0 { 0.97 } else { 0.8 * best };
        assert!(gain >= least, "{gain} for {:?}, {wrong_one_in}, {token_time:?}", batch_time(16));
    }
}

#[test]
fn a_busy_batch_is_no_slower_and_stays_queued_ahead() {
    let seer = Seer { wrong_one_in: 3, token_time: Duration::from_millis(1), ..Seer::FREE };
    for (batch_time, requests) in [(STEEP, 4), (TILED, 8), (TILED, 32)] {
        let (time, server) = answer(batch_time, Some(seer), requests);
        let ahead = server.shapes().iter().filter(|(_, is_ahead)| *is_ahead).count();
        assert!(time <= 1.03 * answer(batch_time, None, requests).0 && ahead > 900, "{requests}: {time}, {ahead}");
    }
}

#[test]
fn each_accepted_token_saves_a_pass_and_none_lies_past_a_limit_or_the_context() {
    for (prompt, limit, ending) in [(5, 77, Ending::Limit), (LIMITS.context - 40, 99, Ending::ContextFull)] {
        let mut server = Server::new(&KEEPINGS, 1);
        server.draft_with(Seer { wrong_one_in: 9, ..Seer::FREE });
        let id = server.submit(&text(1, prompt), limit, false);
        server.finish();
        let summary = &server.summaries[&id];
        assert_eq!(summary.written, expected(&text(1, prompt), limit.min(LIMITS.context + 1 - prompt)));
        let passes = server.fake.log.iter().filter(|(_, batch)| !batch.outputs().is_empty()).count();
        assert_eq!((summary.ending, summary.written.len() - summary.drafts.accepted), (ending, passes));
        assert!(2 * passes < summary.written.len() && summary.drafts.accepted < summary.drafts.drafted);
    }
}

#[test]
fn a_drafter_that_fails_is_named_and_the_text_goes_on() {
    let (_, server) = answer(TILED, Some(Seer { fails: true, ..Seer::FREE }), 1);
    let summary = server.summaries.values().next().unwrap();
    assert!(summary.drafts.failure.as_ref().is_some_and(|cause| cause.contains("not finite")));
}

/// What a lookup that has seen the last `generated` tokens of `text` come one by one drafts, and its first chance.
fn looked_up(text: &[u32], generated: usize) -> (Vec<u32>, f64) {
    let (mut lookup, mut fake) = (Lookup::default(), Fake::new(&KEEPINGS));
    let chances = (text.len() - generated..=text.len()).map(|len| lookup.forecast(&text[..len])).last().unwrap();
    let (completion, state) =
        (Completion::new(&LIMITS, text.to_vec(), Sampling::default(), 99).unwrap(), fake.sequence());
    let Poll::Ready(Ok(draft)) = lookup.draft(&mut fake, &state, &completion, 4) else { panic!("it never waits") };
    assert_eq!(chances.len(), if draft.is_empty() { 0 } else { MAX_DRAFT });
    (draft, chances.first().copied().unwrap_or(0.0))
}

#[test]
fn the_lookup_takes_the_longest_match_and_finds_its_place_again_after_an_edit() {
    let file = Vec::from_iter((100..120).chain([7, 8, 9, 10, 11, 7, 50, 51, 52]));
    let edited = [&file[..], &file[..19], &[99, 7]].concat();
    for (text, generated, draft) in [
        (&[1, 2, 3][..], 0, &[][..]),
        (&[1, 2, 3, 4, 9, 2, 5, 1, 2], 0, &[3, 4, 9, 2]),
        (&[2, 3, 2, 4, 5, 6, 7, 2], 0, &[4, 5, 6, 7]),
        (&[9, 1, 2, 1, 2], 0, &[1, 2, 1, 2]),
        (&edited, 10, &[8, 9, 10, 11]),
    ] {
        assert_eq!(looked_up(text, generated).0, draft, "{text:?}");
    }
}

#[test]
fn the_lookup_learns_how_far_to_trust_a_short_match() {
    let [kept, broken] = [0, 1].map(|shift| {
        let pairs = (0..3).flat_map(|round| {
            (0..20).map(move |at| [at * (1 + 6 * round) % 20, 100 + (at * (1 + 6 * round) + shift * round) % 20])
        });
        looked_up(&[Vec::from_iter(pairs.flatten()), vec![300, 3]].concat(), 80).1
    });
    assert!(kept > 0.3 && broken < 0.1, "{kept}, {broken}");
}
