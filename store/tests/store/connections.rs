//! A large file, which comes on several connections.

use std::fs;
use std::ops::ControlFlow;
use std::sync::{LazyLock, mpsc};

use onecopy_store::{Error, Event, Observer};
use onecopy_testkit::hub::{Hub, REPO, Reply, Request, sha256};

use crate::user::{fails, user};

const PIECE: usize = 4 << 20;

/// Ten pieces and a bit, of which no two are alike.
static LARGE: LazyLock<Vec<u8>> = LazyLock::new(|| Vec::from_iter(0..251).repeat(10 * PIECE / 251 + 9));

fn hub() -> Hub {
    Hub::new([("tiny-Q4_K_M.gguf", LARGE.clone())])
}

/// The first byte that a request for the file asks for.
fn start(request: &Request) -> Option<usize> {
    request.header("range").filter(|_| request.storage)?.strip_prefix("bytes=")?.split('-').next()?.parse().ok()
}

fn starts(requests: &[Request]) -> Vec<usize> {
    let mut starts = Vec::from_iter(requests.iter().filter_map(start));
    starts.sort_unstable();
    starts
}

#[track_caller]
fn assert_whole(path: Result<String, Error>) {
    assert!(fs::read(path.unwrap()).unwrap() == *LARGE);
}

#[test]
fn a_part_from_one_connection_is_resumed_in_pieces_that_skip_the_hub() {
    let hub = hub();
    hub.write(&format!("hub/models--acme--tiny/blobs/{}.onecopy.incomplete", sha256(&LARGE)), &LARGE[..1000]);
    assert_whole(user(&hub).set("HF_TOKEN", "secret").pull(REPO));
    let requests = hub.requests();
    assert_eq!(starts(&requests), Vec::from_iter((1000..LARGE.len()).step_by(PIECE)));
    assert_eq!(requests.iter().filter(|request| request.target.contains("/resolve/")).count(), 1);
    assert!(requests.iter().all(|request| request.header("authorization").is_none() == request.storage));
}

#[test]
fn pieces_arrive_while_an_earlier_one_stalls_and_only_the_files_start_is_kept() {
    let (hub, (sender, reports)) = (hub(), mpsc::channel());
    hub.tamper(|request, reply| {
        if start(request) == Some(PIECE) {
            (reply.cut_at, reply.stall) = (Some(500), true);
        }
    });
    // The first piece is whole, and the six after the stalled one wait in memory.
    let most = 7 * PIECE as u64 + 500;
    let cancel = Observer::new(move |event| match event {
        Event::Advanced { completed, .. } if sender.send(completed).is_err() || completed == most => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    });
    let cancelled = onecopy_store::resolve(&user(&hub).environment(), REPO.as_ref(), cancel);
    assert!(matches!(cancelled, Err(Error::Cancelled)) && reports.try_iter().is_sorted());
    assert_eq!(hub.ranges().len(), 8);
    assert!(LARGE.starts_with(&fs::read(&hub.stored(".incomplete")[0]).unwrap()));
    hub.behave();
    assert_whole(user(&hub).pull(REPO));
}

#[test]
fn only_what_a_piece_failed_to_bring_is_asked_for_again() {
    let (hub, mut seen) = (hub(), Vec::new());
    hub.tamper(move |request, reply| {
        let Some(start) = start(request).filter(|start| !seen.contains(start)) else { return };
        seen.push(start);
        match (start / PIECE, start % PIECE) {
            (0 | 2, 0) => reply.cut_at = Some(700),
            (3, 0) => *reply = Reply::new(403, &[], "the address has expired"),
            (5, 0) => *reply = Reply::new(200, &[], &LARGE[..PIECE]),
            (9, 0) => *reply = Reply::new(206, &[("Content-Range", "bytes 1-9/10")], &LARGE[1..10]),
            _ => {}
        }
    });
    assert_whole(user(&hub).pull(REPO));
    let again = [700, 2 * PIECE + 700, 3 * PIECE, 5 * PIECE, 9 * PIECE];
    let mut expected = Vec::from_iter((0..LARGE.len()).step_by(PIECE).chain(again));
    expected.sort_unstable();
    assert_eq!(starts(&hub.requests()), expected);
}

#[test]
fn a_server_that_ignores_ranges_is_asked_once() {
    let hub = hub();
    hub.tamper(|request, reply| {
        if request.storage {
            *reply = Reply::new(200, &[], LARGE.clone());
        }
    });
    assert_whole(user(&hub).pull(REPO));
    assert_eq!(hub.ranges().len(), 1);
}

#[test]
fn a_server_that_keeps_refusing_pieces_is_asked_for_the_rest_on_one_connection() {
    let hub = hub();
    hub.tamper(|request, reply| {
        if start(request).is_some_and(|start| start > 0) && reply.body.len() <= PIECE {
            *reply = Reply::new(429, &[], "");
        }
    });
    assert_whole(user(&hub).pull(REPO));
    assert_eq!(hub.ranges().pop(), Some(format!("bytes={PIECE}-{}", LARGE.len() - 1)));
}

#[test]
fn a_wrong_byte_in_a_piece_never_becomes_a_model() {
    let hub = hub();
    hub.tamper(|request, reply| {
        if start(request) == Some(4 * PIECE) {
            reply.body[9] ^= 1;
        }
    });
    fails(user(&hub).pull(REPO), "does not have the hash");
    assert!(hub.stored(".gguf").is_empty() && hub.stored(".incomplete").is_empty());
}
