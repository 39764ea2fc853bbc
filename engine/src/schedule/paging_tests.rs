//! Sequences that feed, guess, fork and rewind, on the fake runner, which checks every page that they are given.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fake::{CAPACITY, Fake, KEEPINGS, next_token};
use super::{Feed, submit};
use crate::program::{Arithmetic, Input, Keeping, MAX_GUESS, Outcome, Wanted};
use crate::runtime::Runner;
use crate::sample::Draw;
use crate::state::{Pools, SequenceState};
use crate::{Error, Result, Sampling};

/// Runs `tokens` in one batch, and asserts that the runner saw them after just the sequence's own.
fn step(fake: &mut Fake, state: &mut SequenceState, tokens: &[u32], is_tentative: bool) -> Result<()> {
    let (text, draw) = ([state.tokens(), tokens].concat(), Draw::after(Sampling::default(), &[], 0));
    let ticket = fake.block_on(|fake| {
        let (input, wanted) = (Input::Tokens(tokens.to_vec()), Wanted::Tokens(vec![draw.clone()]));
        submit(fake, vec![Feed { state, input, wanted, is_tentative }], Arithmetic::Matmul)
    })?;
    let mut outcomes = Vec::new();
    fake.block_on(|fake| fake.poll(&ticket, &mut |_, outcome| outcomes.push(outcome.unwrap())))?;
    assert_eq!(outcomes, [Outcome::Token(next_token(&text, &draw))]);
    Ok(())
}

fn feed(fake: &mut Fake, state: &mut SequenceState, count: usize) -> Result<()> {
    let tokens = Vec::from_iter((fake.log.len() as u32 * 1000..).take(count));
    tokens.chunks(CAPACITY.batch).try_for_each(|tokens| step(fake, state, tokens, false))
}

fn used(fake: &Fake) -> Vec<usize> {
    fake.pools.usage().into_iter().map(|[used, ..]| used).collect()
}

#[test]
fn a_fork_copies_one_page_of_each_cache_and_only_when_it_is_written() {
    let fake = &mut Fake::new(&KEEPINGS[..1]);
    let mut first = fake.sequence();
    feed(fake, &mut first, 1100).unwrap();
    let mut forks = vec![first; 3];
    assert_eq!((used(fake), fake.copies), (vec![5], 0));
    for _ in 0..2 {
        forks.iter_mut().for_each(|fork| feed(fake, fork, 10).unwrap());
    }
    // The last of the three found the page its own. All are still within the room of one context.
    assert_eq!((used(fake), fake.copies, fake.pages[&Keeping::Everything].len()), (vec![7], 2, 8));
}

#[test]
fn a_window_lets_go_of_its_pages_and_a_checkpoint_leaves_the_pool_only_when_it_must() {
    let fake = &mut Fake::new(&KEEPINGS[..2]);
    let mut state = fake.sequence();
    feed(fake, &mut state, 500).unwrap();
    state.checkpoint(500);
    feed(fake, &mut state, 268).unwrap();
    assert_eq!((used(fake), fake.stores), (vec![3, 3], 0));
    feed(fake, &mut state, 1200).unwrap();
    assert_eq!((used(fake), fake.stores), (vec![8, 3], 2));
    assert_eq!([1768, 1200, 499].map(|len| state.rewind_point(len)), [1768, 500, 499]);
    state.go_back(1200);
    feed(fake, &mut state, 1).unwrap();
    assert_eq!((used(fake), state.tokens().len()), (vec![2, 2], 501));
    // Of the checkpoint's two pages, only the one that has been written since is stored again.
    feed(fake, &mut state, 1200).unwrap();
    assert_eq!(fake.stores, 3);
}

#[test]
fn forks_that_run_out_of_memory_lose_nothing_and_take_nothing_from_another_sequence() {
    let fake = &mut Fake::new(&KEEPINGS[..1]);
    fake.room = 16;
    let (mut first, mut other) = (fake.sequence(), fake.sequence());
    feed(fake, &mut first, 1900).unwrap();
    let mut fork = first.clone();
    assert!(matches!(feed(fake, &mut fork, 1), Err(Error::DoesNotFit(_))));
    feed(fake, &mut other, CAPACITY.context).unwrap();
    drop(other);
    feed(fake, &mut fork, 100).unwrap();
    assert_eq!(fork.tokens()[..1900], *first.tokens());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_step_sees_its_own_text_and_every_page_comes_back(
        kinds in 1..=KEEPINGS.len(),
        stalls: bool,
        acts in prop::collection::vec((0..12, 0..8_usize, 1..600_usize), 0..100),
    ) {
        let fake = &mut Fake::new(&KEEPINGS[..kinds]);
        fake.stalls = stalls;
        // Each sequence comes with its last checkpoint, or 0.
        let mut all = vec![(fake.sequence(), 0)];
        for (act, which, amount) in acts {
            let (count, which) = (all.len(), which % all.len());
            let (state, checkpoint) = &mut all[which];
            let (len, room) = (state.tokens().len(), CAPACITY.context - state.tokens().len());
            match act {
                0 => {
                    state.checkpoint(len);
                    *checkpoint = len;
                }
                1 | 2 => {
                    state.go_back(len.saturating_sub(amount));
                    prop_assert!(state.tokens().len() <= len.saturating_sub(amount));
                    *checkpoint = if state.tokens().len() < *checkpoint { 0 } else { *checkpoint };
                }
                3 => all.push(all[which].clone()),
                4 if amount < 200 => all.push((fake.sequence(), 0)),
                4 if count > 1 => drop(all.swap_remove(which)),
                5 | 6 if room >= MAX_GUESS => {
                    let guess = Vec::from_iter((amount as u32..).take(1 + amount % MAX_GUESS));
                    step(fake, state, &guess, true).unwrap();
                    if act == 5 {
                        state.commit(&guess[..amount / MAX_GUESS % (guess.len() + 1)]);
                    }
                }
                7 => feed(fake, state, room.min(1)).unwrap(),
                _ => feed(fake, state, room.min(amount)).unwrap(),
            }
            fake.shrink(Pools::trim);
            prop_assert!(all.iter().all(|(state, checkpoint)| state.rewind_point(*checkpoint) == *checkpoint));
            for (keeping, [used, owed, size]) in KEEPINGS.iter().zip(fake.pools.usage()) {
                prop_assert!(used + owed <= size.min(all.len() * keeping.share(CAPACITY)));
            }
        }
        drop(all);
        fake.shrink(Pools::trim);
        prop_assert!(fake.pools.usage().iter().all(|[used, owed, _]| used + owed == 0));
        prop_assert!(fake.pages.iter().all(|(keeping, pages)| pages.len() < 2 * keeping.share(CAPACITY)));
    }
}
