//! Prefixes that outlive their model, on the fake runner.

use std::fs;
use std::path::{Path, PathBuf};

use super::fake::{Fake, KEEPINGS, PAGE_BYTES, Setup};
use super::fake_drafter::Seer;
use super::fake_server::{Server, expected, request, text};
use crate::state::{Disk, ModelKey};

const ROOMY: u64 = 1 << 30;

/// A model that has just been loaded. Those with the same `key` are the same.
fn start(folder: &Path, bytes: u64, kinds: usize, key: &str) -> Server {
    let disk = Disk::open(folder.join("prompts"), bytes, ModelKey::new((key, kinds), &[]));
    Server::on(Fake::with(&KEEPINGS[..kinds], Setup { disk: Some(disk), ..Setup::growing(10_000) }), 4)
}

fn save(server: &mut Server) -> std::io::Result<()> {
    let pools = server.fake.pools.clone();
    while server.fake.block_on(|fake| pools.disk.as_ref().unwrap().save_next(&pools, fake)).unwrap()? {
        std::thread::yield_now();
    }
    Ok(())
}

/// How many tokens of each prompt one run of a model reuses.
fn run<const N: usize>(mut server: Server, prompts: [&[u32]; N]) -> [usize; N] {
    let reused = prompts.map(|prompt| server.reused(prompt, 9));
    save(&mut server).unwrap();
    reused
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder.join("prompts")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| !path.ends_with("lock")).collect()
}

#[test]
fn a_restart_keeps_conversations_and_where_they_part() {
    for (kinds, repeated) in [(1, 1099), (2, 1099), (3, 1088)] {
        let folder = tempfile::tempdir().unwrap();
        let start = |key| start(folder.path(), ROOMY, kinds, key);
        let [first, second, third] = [1, 2, 3].map(|topic| [text(0, 800), text(topic, 300)].concat());
        run(start("a"), [&first, &second]);
        let next_turn = [&first[..], &expected(&first, 9), &text(4, 20)].concat();
        assert_eq!(run(start("a"), [&next_turn, &second, &third]), [1108, repeated, 800]);
        assert_eq!(run(start("b"), [&first]), [0]);
    }
}

#[test]
fn recurrent_state_comes_back_with_the_tokens_of_a_guess_that_it_has_yet_to_fold_in() {
    let (folder, first) = (tempfile::tempdir().unwrap(), text(0, 300));
    let mut server = start(folder.path(), ROOMY, 3, "");
    server.draft_with(Seer::FREE);
    server.reused(&first, 30);
    assert!(server.fake.log.last().unwrap().1.sequences[0].pages.recurrence().is_guess);
    save(&mut server).unwrap();
    let next_turn = [&first[..], &expected(&first, 30), &text(4, 20)].concat();
    assert_eq!(run(start(folder.path(), ROOMY, 3, ""), [&next_turn]), [329]);
}

#[test]
fn requests_that_arrive_together_read_the_disk_once() {
    let folder = tempfile::tempdir().unwrap();
    let prompts = [1, 2, 3].map(|topic| [text(0, 1024), text(topic, 9)].concat());
    run(start(folder.path(), ROOMY, 1, ""), [&prompts[0]]);
    let mut server = start(folder.path(), ROOMY, 1, "");
    let ids = prompts.map(|prompt| server.submit(&prompt, 1, false));
    server.finish();
    assert_eq!(ids.map(|id| server.summaries[&id].reused_tokens), [1032, 1024, 1024]);
    assert_eq!(server.fake.pools.usage()[0][0], 4 + 3);
}

#[test]
fn any_damage_costs_only_time_and_is_mended() {
    let damages: [fn(&Path, &Path); 5] = [
        |path, _| fs::remove_file(path).unwrap(),
        |path, _| fs::write(path, []).unwrap(),
        |path, _| fs::File::options().write(true).open(path).unwrap().set_len(100).unwrap(),
        |path, other| _ = fs::copy(other, path).unwrap(),
        |path, _| {
            let mut bytes = fs::read(path).unwrap();
            bytes.iter_mut().skip(90).take(1).for_each(|byte| *byte ^= 1);
            fs::write(path, bytes).unwrap();
        },
    ];
    for (kinds, whole) in [(1, 599), (3, 592)] {
        let (folder, prompt) = (tempfile::tempdir().unwrap(), text(0, 600));
        let run = || run(start(folder.path(), ROOMY, kinds, ""), [&prompt])[0];
        run();
        let all = files(folder.path());
        for (damage, index) in damages.iter().flat_map(|damage| (0..all.len()).map(move |index| (damage, index))) {
            let Some(other) = all.iter().find(|other| **other != all[index] && other.exists()) else { unreachable!() };
            all[index].exists().then(|| damage(&all[index], other));
            fs::write(folder.path().join("prompts/next.partial"), "left by a kill").unwrap();
            run();
            assert_eq!(run(), whole);
        }
        assert!(!folder.path().join("prompts/next.partial").exists());
    }
}

#[test]
fn it_keeps_to_its_size_and_the_oldest_text_loses_its_end_first() {
    let folder = tempfile::tempdir().unwrap();
    let held = || files(folder.path()).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>();
    // The file of a text's tokens is as large as its pages, so this holds two texts but for two pages.
    let bytes = 14 * PAGE_BYTES + 300;
    run(start(folder.path(), bytes, 1, ""), [&text(0, 1000), &text(1, 1000)]);
    assert!(held() <= bytes);
    let mut server = start(folder.path(), bytes, 1, "");
    assert_eq!([0, 1].map(|topic| server.reused(&text(topic, 1000), 1)), [512, 999]);
    drop(server);
    run(start(folder.path(), 100, 1, ""), [&text(2, 1000)]);
    assert_eq!(held(), 0);
}

#[test]
fn a_folder_that_cannot_be_written_is_told_of_and_costs_only_time() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("prompts"), "not a folder").unwrap();
    let mut server = start(folder.path(), ROOMY, 1, "");
    server.reused(&text(0, 600), 1);
    assert!(save(&mut server).is_err());
    assert_eq!(server.reused(&text(0, 600), 1), 599);
}

#[test]
fn salts_part_the_disk_too_and_its_files_are_private() {
    let folder = tempfile::tempdir().unwrap();
    let reused = [Some("a secret"), None, Some(""), Some("a secret")].map(|salt| {
        let (mut server, mut salted) = (start(folder.path(), ROOMY, 1, ""), request(&text(0, 600), 1));
        salted.cache_salt = salt.map(Into::into);
        let id = server.requests.submit(salted, &server.fake.clock).unwrap();
        server.finish();
        save(&mut server).unwrap();
        server.summaries[&id].reused_tokens
    });
    assert_eq!(reused, [0, 0, 0, 599]);
    for path in files(folder.path()) {
        assert!(!fs::read(&path).unwrap().windows(8).any(|bytes| bytes == b"a secret"));
        #[cfg(unix)]
        for (path, mode) in [(path.as_path(), 0o600), (path.parent().unwrap(), 0o700)] {
            assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, mode);
        }
    }
}
