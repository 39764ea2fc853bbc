//! Pulls that are killed, that run out of space, or that meet another process at the same work.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use onecopy_testkit::checkpoint::Checkpoint;
use onecopy_testkit::hub::{Hub, MODEL, REPO, Reply, assert_whole, from, model, sha256};
use onecopy_testkit::registry::{self, files};
use serde_json::json;

use super::process::{Processes, fails, kill, listed, succeeds};

#[test]
fn a_killed_download_leaves_no_model_and_resumes() {
    let hub = Hub::with_model();
    kill(hub.stalled_pull(REPO));
    assert!(hub.stored(".gguf").is_empty());
    assert_whole(&succeeds(&mut hub.pull(REPO)));
    assert_eq!(hub.downloads(), [String::new(), from(30_000)]);
    assert!(hub.stored(".incomplete").is_empty());
}

#[test]
fn a_damaged_part_is_downloaded_again() {
    let hub = Hub::with_model();
    kill(hub.stalled_pull(REPO));
    fs::write(&hub.stored(".incomplete")[0], [0; 1000]).unwrap();
    assert_whole(&succeeds(&mut hub.pull(REPO)));
    assert_eq!(hub.downloads(), [String::new(), from(1000), String::new()]);
}

#[test]
fn a_server_that_ignores_ranges_starts_again() {
    let hub = Hub::with_model();
    kill(hub.stalled_pull(REPO));
    hub.tamper_once(|reply| *reply = Reply::new(200, &[], MODEL.clone()));
    assert_whole(&succeeds(&mut hub.pull(REPO)));
    assert_eq!(hub.downloads().len(), 2);
}

#[cfg(unix)]
#[test]
fn a_full_disk_loses_nothing() {
    let hub = Hub::with_model();
    fails(&mut hub.pull_to_full_disk(REPO), "free some space");
    assert!(hub.stored(".gguf").is_empty());
    let kept = hub.stored(".incomplete")[0].metadata().unwrap().len();
    assert_whole(&succeeds(&mut hub.pull(REPO)));
    assert_eq!(hub.downloads(), [String::new(), from(kept)]);
}

#[test]
fn other_processes_wait_and_one_takes_over() {
    let hub = Hub::with_model();
    let first = hub.stalled_pull(REPO);
    let others = [(); 2].map(|()| {
        let mut child = hub.pull(REPO).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert!(line.starts_with("Waiting for another process"), "{line}");
        child
    });
    kill(first);
    for child in others {
        assert_whole(&String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap());
    }
    assert_eq!(hub.downloads(), [String::new(), from(30_000)]);
}

#[test]
fn a_killed_pull_leaves_no_model_and_those_that_wait_take_over() {
    let hub = Hub::new(files());
    let first = hub.stalled_pull("tiny");
    let others = ["tiny", "tiny:Twin"].map(|name| {
        let mut child = hub.pull(name).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert!(line.starts_with("Waiting for another process to finish pulling tiny:"), "{line}");
        child
    });
    assert_eq!(listed(&hub), json!([]));
    kill(first);
    for child in others {
        assert_whole(&String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap());
    }
    assert_eq!(hub.downloads(), [String::new(), from(30_000)]);
    assert!(hub.stored(".incomplete").is_empty());
}

#[cfg(unix)]
#[test]
fn a_full_disk_loses_nothing_from_the_registry() {
    let hub = Hub::new(files());
    fails(&mut hub.pull_to_full_disk("tiny"), "free some space");
    assert_eq!(listed(&hub), json!([]));
    let kept = hub.stored(".incomplete")[0].metadata().unwrap().len();
    assert_whole(&succeeds(&mut hub.pull("tiny")));
    assert_eq!(hub.downloads(), [String::new(), from(kept)]);
}

#[test]
fn a_conversion_happens_once_and_stands_alone() {
    let hub = Checkpoint::runnable().hub();
    let pulls = [(); 4].map(|()| hub.pull(REPO).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let outputs = pulls.map(|child| child.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()));
    assert_eq!(
        outputs.iter().filter(|output| String::from_utf8_lossy(&output.stderr).contains("Converting")).count(),
        1
    );
    assert_eq!(hub.ranges().iter().filter(|range| range.is_empty()).count(), 1);

    succeeds(hub.pull("acme/tiny:F16").env("HF_HUB_OFFLINE", "1"));
    fs::remove_dir_all(hub.cache()).unwrap();
    assert_eq!(
        std::path::Path::new(&succeeds(&mut hub.pull(REPO))),
        hub.home.path().join("onecopy/v1/models--acme--tiny/tiny-Q8_0.gguf")
    );
    assert!(hub.ranges().is_empty() && !hub.cache().exists());
}

#[cfg(unix)]
#[test]
fn an_interrupted_conversion_leaves_no_model() {
    let hub = Checkpoint::runnable().hub();
    let path = succeeds(&mut hub.pull(REPO));
    let whole = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    fails(&mut hub.pull_to_full_disk(REPO), "free some space");
    assert!(hub.stored(".gguf").is_empty() && hub.stored(".incomplete").is_empty());

    // What a kill leaves.
    fs::write(path.replace(".gguf", ".incomplete"), vec![1; whole.len() * 2]).unwrap();
    assert!(fs::read(succeeds(&mut hub.pull(REPO))).unwrap() == whole);
    assert!(hub.stored(".incomplete").is_empty());
}

#[test]
fn a_pull_under_way_is_left_alone_and_an_abandoned_one_can_go() {
    for (name, busy) in [("tiny", "is being pulled"), (REPO, "is being downloaded")] {
        let mut files = registry::files();
        files.insert("tiny-Q4_K_M.gguf".into(), MODEL.clone());
        registry::push(&mut files, "library/other/manifests/latest", &[("model", &model("llama", "other"))]);
        let hub = Hub::new(files);
        succeeds(&mut hub.pull("other"));
        let pulling = hub.stalled_pull(name);
        fails(&mut hub.onecopy(&["rm", name]), busy);
        succeeds(&mut hub.onecopy(&["rm", "other"]));
        kill(pulling);
        assert!(succeeds(&mut hub.onecopy(&["rm", name])).ends_with("freed 29.30 KiB"));
        assert!(hub.left().is_empty());
    }
}

/// Our part is gone if its hash was wrong, or if the user has cleared such files away.
#[test]
fn a_download_that_another_tool_finished_is_not_ours() {
    for keeps_our_part in [true, false] {
        let hub = Hub::with_model();
        kill(hub.stalled_pull(REPO));
        hub.stored(".incomplete").iter().filter(|_| !keeps_our_part).for_each(|part| fs::remove_file(part).unwrap());
        // The system's clock for files ticks every few milliseconds.
        std::thread::sleep(std::time::Duration::from_millis(30));
        let theirs = hub.write(&format!("hub/models--acme--tiny/blobs/{}", sha256(&MODEL)), &*MODEL);
        let named = succeeds(&mut hub.pull(REPO));
        if keeps_our_part {
            assert!(succeeds(&mut hub.onecopy(&["rm", REPO])).ends_with("freed 29.30 KiB"));
        }
        fails(&mut hub.onecopy(&["rm", REPO]), "by another program");
        assert!(theirs.exists() && fs::read(named).unwrap() == *MODEL && hub.stored(".incomplete").is_empty());
    }
}
