//! Pulling a model that is already here, and refusing one before it is.

use std::fs;
use std::path::Path;

use onecopy_loader::gguf::Gguf;
use onecopy_store::model::{Preview, family};
use onecopy_store::{Error, Stores};
use onecopy_testkit::checkpoint::Checkpoint;
use onecopy_testkit::hub::{COMMIT, Files, Hub, MODEL, REPO, Reply, assert_whole, gguf, model, shards};
use onecopy_testkit::registry::{TINY_MANIFEST, give_to_ollama, push};

use crate::user::{User, fails, user};

const NEXT: &str = "1111111111111111111111111111111111111111";
/// A name, and the commit under which its next version comes. Some mirrors never change theirs.
const PLACES: [(&str, &str); 3] = [(REPO, NEXT), (REPO, COMMIT), ("tiny", NEXT)];

/// The same weights in the repository and in the registry.
fn files(weights: &[u8]) -> Files {
    let mut files = Files::from([("tiny-Q4_K_M.gguf".into(), weights.to_vec())]);
    push(&mut files, TINY_MANIFEST, &[("model", weights)]);
    files
}

fn with_pulled(name: &str) -> (Hub, User) {
    let hub = Hub::new(files(&MODEL));
    let user = user(&hub);
    user.pull(name).unwrap();
    hub.requests();
    (hub, user)
}

fn count(user: &User) -> usize {
    Stores::scan(&user.environment()).listings().len()
}

#[test]
fn a_changed_model_replaces_the_old_one_only_on_a_pull() {
    let newer = model("llama", "anew");
    for (name, commit) in PLACES {
        let (hub, user) = with_pulled(name);
        hub.publish(commit, files(&newer));
        assert_whole(&user.pull(name).unwrap());
        assert!(hub.requests().is_empty());

        let path = user.update(name).unwrap();
        assert!(fs::read(&path).unwrap() == newer && user.pull(name).unwrap() == path, "{name} {commit}");
        assert!(
            count(&user) == 1 && hub.left().iter().all(|file| fs::read(file).unwrap() != *MODEL),
            "{name} {commit}"
        );
        user.remove(name).unwrap();
        assert!(hub.left().is_empty() && user.notices.borrow().is_empty(), "{name} {commit}");
    }
}

#[test]
fn an_unchanged_model_is_not_downloaded_and_keeps_its_path() {
    for (name, commit) in PLACES {
        let (hub, user) = with_pulled(name);
        let first = user.pull(name).unwrap();
        hub.publish(commit, files(&MODEL).into_iter().chain([("README.md".into(), b"Better.".to_vec())]));
        assert_whole(&user.update(name).unwrap());
        assert_whole(&first);
        assert!(hub.ranges().is_empty() && count(&user) == 1);
        assert!(user.remove(name).unwrap() >= MODEL.len() as u64 && hub.left().is_empty());
    }
}

#[test]
fn an_update_that_fails_leaves_the_old_model_and_both_can_be_removed() {
    for (name, commit) in PLACES {
        let (hub, user) = with_pulled(name);
        hub.publish(commit, files(&model("llama", "anew")));
        hub.tamper_once(|reply| reply.body[9000] ^= 1);
        fails(user.update(name), "the copy that is here is kept");
        hub.tamper(|request, reply| match request.header("range") {
            Some(_) => *reply = Reply::new(404, &[], ""),
            None => reply.cut_at = request.storage.then_some(5000),
        });
        fails(user.update(name), "the copy that is here is kept");
        assert_whole(&user.pull(name).unwrap());
        assert!(user.remove(name).unwrap() == MODEL.len() as u64 + 5000 && hub.left().is_empty(), "{name} {commit}");
    }
}

#[test]
fn shards_of_two_versions_are_never_mixed() {
    let (old, mut new) = (shards("tiny-Q4_K_M"), shards("tiny-Q4_K_M"));
    new[1..].iter_mut().for_each(|(_, bytes)| *bytes.last_mut().unwrap() ^= 1);
    for commit in [NEXT, COMMIT] {
        let hub = Hub::new(old.clone());
        let (user, path) = (user(&hub), user(&hub).pull(REPO).unwrap());
        let holds = |path: &str, files: &[(String, Vec<u8>)]| {
            files.iter().all(|(name, bytes)| fs::read(Path::new(path).with_file_name(name)).unwrap() == *bytes)
        };
        hub.publish(commit, new.clone());
        hub.tamper(|request, reply| {
            if request.target.contains("00003-of") {
                *reply = Reply::new(403, &[], "");
            }
        });
        fails(user.update(REPO), "is kept");
        assert!(user.pull(REPO).unwrap() == path && holds(&path, &old));
        hub.behave();
        hub.requests();
        assert!(holds(&user.update(REPO).unwrap(), &new) && hub.ranges().len() == 1);
        assert_eq!((count(&user), fs::read_dir(hub.cache().join("blobs")).unwrap().count()), (1, 3));
    }
}

#[test]
fn an_update_spares_other_quants_and_other_tools_files() {
    let version = |text: &str| {
        ["a-Q4_K_M.gguf", "a-Q8_0.gguf", "a-F16.gguf"].map(|name| (name, gguf(&format!("{text} {name}"), 8)))
    };
    let hub = Hub::new(version("old"));
    let user = user(&hub);
    let [replaced, other] = [REPO, "acme/tiny:Q8_0"].map(|name| user.pull(name).unwrap());
    let theirs = hub.write(&format!("hub/models--acme--tiny/snapshots/{COMMIT}/a-F16.gguf"), gguf("theirs", 8));
    hub.write("hub/models--acme--tiny/refs/v1.0", COMMIT);
    hub.publish(NEXT, version("new"));
    assert!(["ACME/Tiny", "acme/tiny:F16"].iter().all(|name| user.update(name).unwrap().contains(NEXT)));
    assert!(!Path::new(&replaced).exists() && theirs.exists() && user.pull("acme/tiny:Q8_0").unwrap() == other);

    // The branch goes back, to a commit whose file is still here.
    hub.publish(COMMIT, version("old"));
    assert_eq!(Path::new(&user.update("acme/tiny:Q8_0").unwrap()), Path::new(&other));
    assert_eq!(fs::read_to_string(hub.cache().join("refs/main")).unwrap(), COMMIT);
}

#[test]
fn a_new_default_leaves_the_old_one_under_its_quant() {
    let hub = Hub::new([("a-Q8_0.gguf", gguf("eight", 8))]);
    let (user, eight) = (user(&hub), user(&hub).pull(REPO).unwrap());
    hub.publish(NEXT, [("a-Q4_K_M.gguf", gguf("four", 8))]);
    assert!(user.update(REPO).unwrap().ends_with("a-Q4_K_M.gguf"));
    assert!(user.notices.borrow().last().unwrap().contains("a-Q8_0.gguf\" stays"));
    user.remove(REPO).unwrap();
    fails(user.remove(REPO), "not found");
    assert_eq!(user.pull("acme/tiny:Q8_0").unwrap(), eight);
}

#[test]
fn a_renamed_or_moved_file_replaces_the_old_one() {
    for commit in [NEXT, COMMIT] {
        for (file, weights) in [("v2-q4_k_m.gguf", gguf("anew", 8)), ("moved/tiny-Q4_K_M.gguf", MODEL.clone())] {
            let (hub, user) = with_pulled(REPO);
            hub.publish(commit, [(file, weights.clone())]);
            assert!(fs::read(user.update(REPO).unwrap()).unwrap() == weights);
            assert_eq!(hub.stored(".gguf").len(), 1, "{file} {commit}");
            user.remove(REPO).unwrap();
            assert!(hub.left().is_empty() && user.notices.borrow().is_empty(), "{file} {commit}");
        }
    }
}

#[test]
fn the_name_that_is_listed_updates_the_same_model() {
    let hub = Hub::new(["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"].map(|name| (name, gguf(name, 8))));
    let (user, second) = (user(&hub), user(&hub).pull("acme/tiny:b-Q4_K_M.gguf").unwrap());
    assert_eq!(user.update(&Stores::scan(&user.environment()).listings()[0].name).unwrap(), second);
    fails(user.remove("acme/tiny:Q4_K_M"), "not found");
    assert!(user.pull("acme/tiny:Q4_K_M").unwrap().ends_with("a-Q4_K_M.gguf"));
}

#[test]
fn what_an_interrupted_update_left_goes_when_a_later_commit_arrives() {
    let (hub, mut new) = (Hub::new(shards("tiny-Q4_K_M")), shards("tiny-Q4_K_M"));
    let user = user(&hub);
    user.pull(REPO).unwrap();
    *new[1].1.last_mut().unwrap() ^= 1;
    hub.publish(NEXT, new.clone());
    hub.tamper(|request, reply| {
        if request.target.contains("00002-of") {
            *reply = Reply::new(403, &[], "");
        }
    });
    fails(user.update(REPO), "is kept");
    hub.behave();
    hub.publish(&"2".repeat(40), new.clone());
    let path = user.update(REPO).unwrap();
    assert_eq!((count(&user), hub.stored(".gguf").len()), (1, 3));
    assert!(new.iter().all(|(name, bytes)| fs::read(Path::new(&path).with_file_name(name)).unwrap() == *bytes));
}

#[test]
fn a_silent_server_is_asked_only_once_about_a_model_that_is_here() {
    for name in [REPO, "tiny"] {
        let (hub, user) = with_pulled(name);
        // This takes connections, and never answers.
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", silent.local_addr().unwrap());
        let user = user.set("HF_ENDPOINT", &url).set("ONECOPY_REGISTRY", &url).set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
        assert_whole(&user.update(name).unwrap());
        let notices = user.notices.take();
        assert!(notices.len() == 1 && notices[0].ends_with("timed out") && hub.requests().is_empty(), "{notices:?}");
    }
}

#[test]
fn a_truncated_upload_replaces_nothing() {
    let newer = model("llama", "anew");
    for (name, commit) in PLACES {
        let (hub, user) = with_pulled(name);
        hub.publish(commit, files(&newer[..newer.len() - 1]));
        let environment = user.environment().checking(|_, _| Ok(()));
        fails(onecopy_store::pull(&environment, name.as_ref(), user.observer()), "is truncated on its server");
        assert_whole(&user.pull(name).unwrap());
    }
}

#[test]
fn the_check_sees_what_would_be_replaced() {
    let refused = |user: &User, name: &str| {
        let environment = user.environment().checking(|_, replaced| replaced.map_or(Ok(()), |_| Err("worse".into())));
        fails(onecopy_store::pull(&environment, name.as_ref(), user.observer()), "worse");
    };
    // Only the template changes.
    let (hub, user) = with_pulled("tiny");
    let mut changed = Files::new();
    push(&mut changed, TINY_MANIFEST, &[("model", &MODEL), ("template", b"{{ if }}")]);
    hub.publish(NEXT, changed);
    refused(&user, "tiny");

    // The name leads to nothing here, but its file does.
    let hub = Hub::new(["a-Q4_K_M.gguf", "a-Q8_0.gguf"].map(|name| (name, gguf(name, 8))));
    crate::user::user(&hub).pull("acme/tiny:Q8_0").unwrap();
    hub.publish(NEXT, [("a-Q8_0.gguf", gguf("anew", 8))]);
    refused(&crate::user::user(&hub), REPO);
}

#[test]
fn a_model_that_is_here_is_pulled_with_a_warning_when_its_server_does_not_answer() {
    for name in [REPO, "tiny"] {
        let (hub, user) = with_pulled(name);
        let offline = crate::user::user(&hub).set("HF_HUB_OFFLINE", "1");
        assert_whole(&offline.update(name).unwrap());
        assert!(hub.requests().is_empty());
        hub.tamper(|_, reply| *reply = Reply::new(404, &[], ""));
        assert_whole(&user.update(name).unwrap());
        assert!([&user, &offline].iter().all(|user| user.notices.borrow()[0].contains("not checked for a newer")));

        fs::write(user.pull(name).unwrap(), &MODEL[..9000]).unwrap();
        fails(user.update(name), "was not found");
    }
}

#[test]
fn another_programs_model_is_left_to_it() {
    let hub = Hub::new(files(&model("llama", "anew")));
    give_to_ollama(&hub);
    hub.write(".lmstudio/models/acme/tiny/tiny-Q4_K_M.gguf", &*MODEL);
    for (name, keeper) in [("tiny", "`ollama pull`"), (REPO, "LM Studio")] {
        let user = user(&hub);
        assert_whole(&user.update(name).unwrap());
        assert!(user.notices.borrow()[0].contains(keeper) && hub.requests().is_empty());
    }
}

#[test]
fn a_checkpoint_is_converted_again_only_if_what_was_converted_has_changed() {
    let mut checkpoint = Checkpoint::llama();
    let hub = checkpoint.hub();
    let (user, path) = (user(&hub), user(&hub).pull(REPO).unwrap());
    let before = fs::read(&path).unwrap();
    checkpoint.other.insert("README.md".into(), b"Better.".into());
    hub.publish(NEXT, checkpoint.files());
    hub.requests();
    assert!(fs::read(user.update(REPO).unwrap()).unwrap() == before && hub.ranges().is_empty());

    checkpoint.other.insert("chat_template.jinja".into(), "\u{feff}{{ messages }}".into());
    hub.publish(&"2".repeat(40), checkpoint.files());
    let converted = Gguf::open(user.update(REPO).unwrap()).unwrap();
    assert_eq!(converted.header().metadata().require::<&str>("tokenizer.chat_template").unwrap(), "{{ messages }}");
    assert!(hub.stored(".safetensors").len() == 1 && !hub.ranges().contains(&String::new()));
    user.remove(REPO).unwrap();
    assert!(hub.left().is_empty());
}

#[test]
fn a_model_that_the_check_refuses_is_not_downloaded_and_replaces_nothing() {
    fn only_llama(model: &Preview, _: Option<&Preview>) -> Result<(), String> {
        family(&model.header).filter(|family| *family == "llama").map(drop).ok_or("no llama".into())
    }
    let refused = |hub: &Hub, name: &str| {
        let before = hub.stored(".gguf");
        let result =
            onecopy_store::pull(&user(hub).environment().checking(only_llama), name.as_ref(), user(hub).observer());
        assert!(
            matches!(&result, Err(Error::Unsupported(why)) if why.ends_with("not downloaded: no llama")),
            "{result:?}"
        );
        assert!(!hub.ranges().contains(&String::new()) && hub.stored(".gguf") == before);
    };
    refused(&Checkpoint::qwen2().hub(), REPO);
    for (name, commit) in PLACES {
        let other = files(&model("other", "tiny"));
        let fresh = Hub::new(other.clone());
        refused(&fresh, name);
        assert!(fresh.stored("").is_empty());

        let (hub, user) = with_pulled(name);
        hub.publish(commit, other);
        refused(&hub, name);
        assert_whole(&user.pull(name).unwrap());
    }
}
