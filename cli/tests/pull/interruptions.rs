//! A full disk and a kill, at each kind of file that is written.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use onecopy_testkit::checkpoint::Checkpoint;
use onecopy_testkit::hub::{COMMIT, Hub, MODEL, REPO, sha256};
use onecopy_testkit::registry;
use onecopy_testkit::tiny::{TinyModel, VOCABULARY};

use super::process::{Processes, fails, kill, listed, succeeds};

type Setup = fn() -> Hub;

/// The first thing left to write is the branch's commit.
fn with_blob() -> Hub {
    let hub = Hub::with_model();
    hub.write(&format!("hub/models--acme--tiny/blobs/{}", sha256(&MODEL)), &*MODEL);
    hub
}

/// The first thing left to write is the conversion.
fn with_other_conversion() -> Hub {
    let hub = Checkpoint::runnable().hub();
    succeeds(&mut hub.pull("acme/tiny:F16"));
    hub
}

/// The hash of each of the user's files.
fn contents(hub: &Hub) -> BTreeMap<PathBuf, String> {
    let hashed = |path: PathBuf| (path.strip_prefix(&hub.home).unwrap().into(), sha256(&fs::read(&path).unwrap()));
    hub.stored("").into_iter().map(hashed).collect()
}

#[test]
fn a_pull_that_stops_at_any_write_ends_as_one_that_never_did() {
    let cases: [(Setup, &str, &[u32]); 5] = [
        (Hub::with_model, REPO, &[0, 8]),
        (with_blob, REPO, &[0]),
        (|| Hub::new(registry::files()), "tiny", &[0, 8]),
        (|| Checkpoint::runnable().hub(), REPO, &[0, 8]),
        (with_other_conversion, REPO, &[0, 8]),
    ];
    for (setup, name, limits) in cases {
        let undisturbed = setup();
        let before = listed(&undisturbed);
        succeeds(&mut undisturbed.pull(name));
        for (blocks, kills) in limits.iter().flat_map(|&blocks| [(blocks, false), (blocks, true)]) {
            let hub = setup();
            let mut stopped = hub.limited(blocks, kills, &["pull", name]);
            match kills {
                true => assert_eq!(stopped.output().unwrap().status.code(), None),
                false => fails(&mut stopped, "free some space"),
            }
            assert_eq!(listed(&hub), before, "{stopped:?}");
            succeeds(&mut hub.pull(name));
            assert_eq!(contents(&hub), contents(&undisturbed), "{stopped:?}");
        }
    }
}

#[test]
fn the_hubs_own_client_finds_an_unfinished_repository_sound() {
    let hub = Hub::with_model();
    kill(hub.stalled_pull(REPO));
    assert!(hub.cache().join("snapshots").is_dir() && !hub.cache().join("refs/main").exists());
}

#[test]
fn drafts_that_a_kill_left_go_with_the_model() {
    let hub = Hub::with_model();
    succeeds(&mut hub.pull(REPO));
    hub.write(&format!("hub/models--acme--tiny/blobs/{}.ref.incomplete", sha256(&MODEL)), COMMIT);
    succeeds(&mut hub.onecopy(&["rm", REPO]));
    assert!(!hub.cache().exists());

    let hub = Hub::new(registry::files());
    let weights = PathBuf::from(succeeds(&mut hub.pull("tiny")));
    hub.limited(0, true, &["pull", "tiny:Twin"]).output().unwrap();
    fs::write(&hub.stored(".draft")[0], &registry::files()["library/tiny/manifests/Twin"]).unwrap();
    succeeds(&mut hub.onecopy(&["rm", "tiny"]));
    assert!(!weights.exists() && hub.stored(".draft").is_empty());
}

#[test]
fn logits_are_saved_whole_or_not_at_all() {
    let hub = Hub::with_model();
    hub.write("tiny.gguf", TinyModel::small().bytes());
    let (file, link) = (hub.write("logits", "earlier"), hub.home.path().join("link"));
    let saving = |to| ["run", "tiny.gguf", "Hi", "-n", "0", "--save-logits", to];
    fails(&mut hub.limited(1, false, &saving("logits")), "cannot write \"logits\"");
    assert!(hub.stored(".partial").is_empty());
    assert_eq!(hub.limited(1, true, &saving("logits")).output().unwrap().status.code(), None);
    assert_eq!(fs::read(&file).unwrap(), b"earlier");

    std::os::unix::fs::symlink(&file, &link).unwrap();
    assert!(hub.onecopy(&saving("link")).output().unwrap().status.success());
    assert!(link.is_symlink() && fs::read(&file).unwrap().len() == 4 * VOCABULARY);
}
