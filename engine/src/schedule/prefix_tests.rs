//! What requests share, and what they do when pages run out. The fake runner checks every page that they are given.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fake::{CAPACITY, Fake, KEEPINGS, Setup};
use super::fake_drafter::Seer;
use super::fake_server::{Server, expected, request, text};
use crate::platform::Instant;
use crate::program::{Capacity, Keeping};
use crate::{Ending, Error, Pooling};

fn growing(keepings: &[Keeping], ram: usize, slots: usize) -> Server {
    Server::on(Fake::with(keepings, Setup::growing(ram)), slots)
}

/// A model of each kind: plain, with a window, and with recurrent state too.
fn every_kind(slots: usize) -> impl Iterator<Item = Server> {
    (1..=KEEPINGS.len()).map(move |kinds| growing(&KEEPINGS[..kinds], 10_000, slots))
}

#[test]
fn an_agent_that_returns_from_subtasks_reads_nothing_twice() {
    for (kinds, mut server) in (1..).zip(every_kind(1)) {
        let (preamble, mut agent) = (text(0, 800), [text(0, 800), text(1, 700)].concat());
        server.reused(&agent, 20);
        agent.extend([expected(&agent, 20), text(2, 30)].concat());
        let subtasks =
            Vec::from_iter((3..43).map(|topic| server.reused(&[&preamble[..], &text(topic, 90)].concat(), 5)));
        // Where there is no checkpoint, the first subtask is what shows that prompts part there.
        assert_eq!(subtasks, [vec![if kinds == 1 { 800 } else { 0 }], vec![800; 39]].concat());
        assert_eq!(server.reused(&agent, 20), 1519);
    }
}

#[test]
fn an_agent_returns_from_a_subtask_that_began_with_its_whole_history() {
    for mut server in every_kind(1) {
        let mut subtask = text(0, 1000);
        for turn in 1..20 {
            server.reused(&subtask, 9);
            subtask.extend([expected(&subtask, 9), text(turn, 30)].concat());
        }
        assert_eq!(server.reused(&[&subtask[..1009], &text(40, 50)].concat(), 1), 1008);
    }
}

#[test]
fn a_client_cannot_tell_which_of_its_texts_another_has_gone_on_from() {
    let (mut server, known) = (growing(&KEEPINGS[..1], 10_000, 1), text(0, 320));
    let guesses = [7, 8, 9].map(|guess| [&known[..], &[guess]].concat());
    guesses.iter().for_each(|guess| _ = server.reused(guess, 1));
    server.reused(&[&guesses[1][..], &text(1, 50)].concat(), 1);
    assert_eq!(guesses.map(|guess| server.reused(&[&guess[..], &[4, 4]].concat(), 1)), [321; 3]);
}

#[test]
fn a_preamble_that_is_known_is_read_once_on_every_kind_of_model() {
    for mut server in every_kind(1) {
        let mut first = request(&[text(0, 810), text(1, 900)].concat(), 1);
        first.preamble = 810;
        server.requests.submit(first, &server.fake.clock).unwrap();
        assert_eq!(server.reused(&[text(0, 810), text(2, 90)].concat(), 1), 800);
    }
}

#[test]
fn requests_that_arrive_together_read_what_they_share_once_and_hold_it_once() {
    for mut server in every_kind(4) {
        let prompts = [1, 2, 3, 4].map(|topic| [text(0, 1030), text(topic, 20)].concat());
        let ids = prompts.clone().map(|prompt| server.submit(&prompt, 9, false));
        server.finish();
        assert_eq!(ids.map(|id| server.summaries[&id].reused_tokens), [0, 1024, 1024, 1024]);
        assert_eq!(ids.map(|id| server.summaries[&id].written.clone()), prompts.map(|prompt| expected(&prompt, 9)));
        assert_eq!((server.rows(), server.fake.pools.usage()[0][0]), (1024 + 4 * (26 + 8), 4 + 4));
    }
}

#[test]
fn a_request_that_waits_for_a_prefill_holds_up_nobody_and_outlives_it() {
    let mut server = growing(&KEEPINGS[..2], 10_000, 4);
    let [first, second, third] =
        [1, 2, 3].map(|topic| server.submit(&[text(0, 1600), text(topic, 9)].concat(), 1, false));
    let stranger = server.submit(&text(4, 5), 1, false);
    (0..4).for_each(|_| server.poll());
    assert!(server.summaries.contains_key(&stranger) && server.requests.waiting() == 2);
    server.requests.cancel(first, &server.fake.clock);
    server.finish();
    assert!(server.summaries[&second].reused_tokens > 0 && server.summaries[&third].reused_tokens == 1600);
    // The cancelled prefill ended 8 tokens into a block.
    assert_eq!(server.rows(), 1600 + 8 + 2 * 9 + 5);
}

#[test]
fn nobody_waits_long_for_a_scheduler_that_is_not_called() {
    let mut server = growing(&KEEPINGS[..1], 10_000, 1);
    server.submit(&text(0, 1900), 1, false);
    server.poll();
    let _paused = server.take_another_scheduler();
    server.submit(&text(0, 1900), 1, false);
    server.poll();
    assert_eq!((server.requests.waiting(), server.fake.log.len()), (1, 1));
    server.fake.clock.pass(std::time::Duration::from_secs(2));
    server.finish();
    assert_eq!(server.summaries.len(), 1);
}

#[test]
fn salts_part_prefixes_and_prefills() {
    let mut server = growing(&KEEPINGS[..1], 10_000, 4);
    let ids = [Some("a"), Some("b"), None, Some("a")].map(|salt| {
        let mut salted = request(&text(0, 330), 1);
        salted.cache_salt = salt.map(Into::into);
        server.requests.submit(salted, &server.fake.clock).unwrap()
    });
    server.finish();
    assert_eq!(ids.map(|id| server.summaries[&id].reused_tokens), [0, 0, 0, 329]);
}

#[test]
fn the_least_recently_used_pages_go_first_and_a_prefix_loses_its_end() {
    // One layer in eight is held twice as the pool grows, so there is room for 12 pages.
    let mut server = growing(&KEEPINGS[..1], 14, 1);
    for topic in [0, 1, 2, 0] {
        server.reused(&text(topic, 1000), 1);
    }
    server.reused(&text(3, 500), 1);
    assert_eq!([1, 0].map(|topic| server.reused(&text(topic, 1000), 1)), [512, 999]);
}

#[test]
fn old_prefixes_take_half_of_the_memory_and_a_conversation_only_so_many_checkpoints() {
    let mut server = growing(&KEEPINGS[..1], 1000, 1);
    (0..200).for_each(|topic| _ = server.reused(&text(topic, 700), 1));
    assert!((400..=500).contains(&server.fake.pools.usage()[0][2]), "{:?}", server.fake.pools.usage());

    let (mut server, mut chat) = (growing(&KEEPINGS, 10_000, 1), text(0, 300));
    for turn in 1..43 {
        assert_eq!(server.reused(&chat, 9), if turn == 1 { 0 } else { chat.len() - 31 });
        chat.extend([expected(&chat, 9), text(turn, 30)].concat());
    }
    assert!(server.fake.pools.prefixes().0.len() <= 66);
}

#[test]
fn the_newest_request_gives_way_and_goes_on_with_the_same_text() {
    let mut server = growing(&KEEPINGS[..1], 8, 2);
    let ids = [0, 1].map(|topic| server.submit(&text(topic, 500), 1000, false));
    server.finish();
    assert_eq!(
        ids.map(|id| server.summaries[&id].written.clone()),
        [0, 1].map(|topic| expected(&text(topic, 500), 1000))
    );
    assert!(server.shapes().contains(&(2, true)) && server.rows() > 2 * 1499);
    assert!(server.summaries[&ids[0]].decode < server.summaries[&ids[1]].decode);
}

#[test]
fn only_what_cannot_fit_alone_is_refused_and_that_costs_no_prefix() {
    let mut server = growing(&KEEPINGS[..1], 6, 2);
    server.reused(&text(0, 600), 1);
    let refused = server.submit(&text(1, 1281), 1, false);
    assert_eq!(server.reused(&text(0, 600), 1), 599);
    assert!(matches!(server.failures[&refused], Error::ContextFull { needed: 1281, context: 1280 }));

    let filling = server.submit(&text(1, 1270), 100, false);
    server.finish();
    let summary = &server.summaries[&filling];
    assert_eq!((summary.ending, &summary.written), (Ending::ContextFull, &expected(&text(1, 1270), 11)));
}

#[test]
fn an_answer_of_eight_pages_has_its_pool_copied_twice() {
    let mut server = growing(&KEEPINGS[..1], 10_000, 1);
    server.reused(&text(0, 10), 1900);
    assert_eq!(server.fake.resizes, 2);
}

#[test]
fn a_full_reservation_needs_no_page_for_a_copy() {
    for kinds in 1..=KEEPINGS.len() {
        let ram = KEEPINGS[..kinds].iter().map(|keeping| keeping.share(CAPACITY)).sum();
        let mut server = Server::on(Fake::with(&KEEPINGS[..kinds], Setup { capacity: CAPACITY, ram, disk: None }), 2);
        let first = text(0, 1900);
        server.reused(&first, 9);
        assert_eq!(server.reused(&[&first[..], &expected(&first, 9), &text(1, 50)].concat(), 9), 1908);
    }
}

#[test]
fn a_chat_that_has_reserved_its_context_loses_no_text_to_another() {
    let fake = Fake::with(&KEEPINGS[..1], Setup { capacity: CAPACITY, ram: 18, disk: None });
    let mut server = Server::on(fake, 1);
    server.reused(&text(0, 1900), 1);
    let first = server.take_another_scheduler();
    (1..4).for_each(|topic| _ = server.reused(&text(topic, 1900), 1));
    server.requests = first;
    server.summaries.clear();
    assert_eq!(server.reused(&text(0, 1900), 1), 1899);
}

/// Prints the scheduler's own time, for a prompt that is new and then for its next turn. Nothing is computed.
#[test]
#[ignore = "a benchmark, for a release build"]
fn scheduling_time() {
    let capacity = Capacity { context: 1 << 17, reserved: 1024, batch: 512, ..CAPACITY };
    let time = |keepings: &[Keeping], len: usize| {
        let mut server = Server::on(Fake::with(keepings, Setup { capacity, ram: 10_000, disk: None }), 4);
        server.fake.is_hollow = true;
        [(text(0, len), 0), (text(0, len + 50), len)].map(|(prompt, reused)| {
            let started = Instant::now();
            let id = server.submit(&prompt, 1, false);
            server.finish();
            assert_eq!(server.summaries[&id].reused_tokens, reused);
            started.elapsed()
        })
    };
    for keepings in [&KEEPINGS[..1], &KEEPINGS] {
        // The lengths take turns, so that a slow spell of the machine falls on both.
        let rounds = Vec::from_iter((0..500).map(|_| [10_000, 100_000].map(|len| time(keepings, len))));
        for (turn, name) in ["a new prompt", "its next turn"].into_iter().enumerate() {
            let [short, long] = [0, 1].map(|len| rounds.iter().map(|round| round[len][turn]).min().unwrap());
            println!("{keepings:?}, {name}: {short:.0?} at 10,000 tokens, {long:.0?} at 100,000");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 192, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The least memory holds just one whole context.
    #[test]
    fn every_request_gets_its_own_text_however_scarce_memory_is_and_every_page_comes_back(
        kinds in 1..=KEEPINGS.len(),
        slots in 1..6_usize,
        (stalls, reserves, device_refuses, drafts) in any::<(bool, bool, bool, bool)>(),
        spare in prop::sample::select(vec![0, 0, 1, 3, 8, 1000]),
        acts in prop::collection::vec((0..9, 1..900_usize, 0..40_usize), 0..40),
    ) {
        let keepings = &KEEPINGS[..kinds];
        let whole: usize = keepings.iter().map(|keeping| keeping.share(CAPACITY)).sum();
        let setup = match reserves {
            true => Setup { capacity: CAPACITY, ram: whole + spare, disk: None },
            false => Setup::growing(whole + 1 + spare),
        };
        let mut server = Server::on(Fake::with(keepings, setup), slots);
        (server.fake.stalls, server.fake.room) = (stalls, if device_refuses { 9 } else { usize::MAX });
        if drafts {
            server.draft_with(Seer { wrong_one_in: 7, ..Seer::FREE });
        }
        let (mut texts, mut wanted, mut embeddings) = (vec![vec![5]], Vec::new(), 0);
        for (act, long, short) in acts {
            match act {
                // A prompt continues or rewrites an earlier text.
                0..=4 => {
                    let earlier = &texts[long % texts.len()];
                    let kept = earlier.len().min(1000).saturating_sub(if act == 0 { 9 * short } else { 0 });
                    let added = text(long as u32, if act == 1 { long } else { 1 + long % 12 });
                    let (prompt, limit) = ([&earlier[..kept], &added].concat(), if act == 4 { long } else { short });
                    let reply = if act == 3 { vec![10; limit] } else { expected(&prompt, limit) };
                    texts.push([&prompt[..], &reply].concat());
                    wanted.push((server.submit(&prompt, limit, act == 3), reply));
                }
                5 if !wanted.is_empty() => {
                    let (id, _) = wanted.swap_remove(long % wanted.len());
                    server.requests.cancel(id, &server.fake.clock);
                }
                6 => {
                    server.requests.submit_embedding(text(0, long), Pooling::First, &server.fake.clock).unwrap();
                    embeddings += 1;
                }
                7 => server.fake.shrink(|pools, fake| _ = pools.give_back(0.0, fake)),
                _ => (0..short).for_each(|_| server.poll()),
            }
        }
        server.finish();
        prop_assert!(server.failures.is_empty(), "{:?}", server.failures);
        for (id, reply) in wanted {
            prop_assert_eq!(&server.summaries[&id].written, &reply);
        }
        prop_assert_eq!(server.embeddings, vec![vec![3.0]; embeddings]);
        drop(server.requests);
        server.fake.pools.prefixes().0.clear();
        server.fake.shrink(|pools, fake| _ = pools.tighten(fake));
        let least = keepings.iter().map(|keeping| [0, 0, keeping.least_pages(server.fake.pools.capacity)]);
        prop_assert_eq!(server.fake.pools.usage(), Vec::from_iter(least));
        prop_assert_eq!(server.fake.pools.account.stored(), 0);
        prop_assert!(server.fake.pools.spare().0.iter().all(|(_, bytes)| bytes == 0));
    }
}
