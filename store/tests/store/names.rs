//! From an argument to one file of a repository.

use std::fs;
use std::path::Path;

use onecopy_store::catalog;
use onecopy_testkit::hub::{COMMIT, Hub, REPO, Reply, gguf, sha256};

use crate::user::{fails, user};

fn hub(names: &[&str]) -> Hub {
    Hub::new(names.iter().map(|&name| (name, gguf(name, 8))))
}

#[test]
fn a_missing_path_is_not_looked_for_on_the_hub() {
    let hub = hub(&[]);
    for path in
        ["tiny.gguf", "models/tiny.GGUF", "./acme/tiny", "../tiny", "/acme/tiny", "~/tiny", "a/b/c", r"C:\a/b", ""]
    {
        fails(user(&hub).pull(path), "no such file");
    }
    for address in ["https://hub.invalid/acme/tiny", "hf.co/acme", "hf.co/acme/..", "hf.co/acme/tiny/blob/main/a.gguf"]
    {
        fails(user(&hub).pull(address), "is not a Hugging Face repository");
    }
    assert!(hub.requests().is_empty());
}

#[test]
fn the_quant_is_chosen_and_then_found_with_no_request() {
    let hub = hub(&["tiny-Q4_K_M.gguf", "tiny.q8_0.gguf", "x y/#1-F16.gguf"]);
    for (model, file) in
        [("acme/tiny:Q8_0", "tiny.q8_0.gguf"), (REPO, "tiny-Q4_K_M.gguf"), ("acme/tiny:f16", "x y/#1-F16.gguf")]
    {
        let path = user(&hub).pull(model).unwrap();
        assert_eq!(Path::new(&path), hub.cache().join("snapshots").join(COMMIT).join(file));
        assert_eq!(fs::read(&path).unwrap(), gguf(file, 8));
        assert_eq!(hub.ranges(), [""]);
        for prefix in ["", "hf.co/", "huggingface.co/", "https://huggingface.co/"] {
            assert_eq!(user(&hub).pull(&format!("{prefix}{model}")).unwrap(), path);
        }
        assert!(hub.requests().is_empty());
    }
    assert_eq!(fs::read_to_string(hub.cache().join("refs/main")).unwrap(), COMMIT);
    assert!(hub.cache().join("blobs").join(sha256(&gguf("tiny.q8_0.gguf", 8))).is_file());
}

#[test]
fn a_file_that_only_goes_with_the_model_is_not_taken_for_it() {
    let hub =
        hub(&["mtp-a-Q4_K_M.gguf", "mtp-a-Q8_0.gguf", "a-Q4_K_M.gguf", "a-Q4_K_M-LoRA.gguf", "a-Q4_K_M-vocab.gguf"]);
    assert_eq!(fs::read(user(&hub).pull(REPO).unwrap()).unwrap(), gguf("a-Q4_K_M.gguf", 8));
    fails(user(&hub).pull("acme/tiny:Q8_0"), "has no Q8_0 file");
    assert!(user(&hub).pull("acme/tiny:a-Q4_K_M-vocab.gguf").unwrap().ends_with("vocab.gguf"));
}

#[test]
fn an_absent_or_incomplete_quant_is_explained() {
    let hub = hub(&["a-Q2_K.gguf", "b-Q2_K.gguf", "a-F16-00001-of-00002.gguf", "mmproj-F32.gguf", "odd.gguf"]);
    fails(user(&hub).pull("acme/tiny:Q2"), "has no Q2 file; write acme/tiny:QUANT with one of: F16, Q2_K, odd.gguf");
    fails(user(&hub).pull("acme/tiny:F16"), "lacks the shard \"a-F16-00002-of-00002.gguf\"");
    assert!(hub.ranges().is_empty());
}

/// Each row has a tag, the files, the one that `llama-completion -hf` fetches, and whether the name leaves no choice.
#[test]
fn a_name_means_the_file_that_llama_cpp_takes_and_needs_no_second_request() {
    for (tag, files, expected, is_plain) in [
        ("", "a-Q8_0 a-UD-Q4_K_M a-UD-Q4_K_XL", "a-UD-Q4_K_M", false),
        (":q4_k_m", "a-Q8_0 a-UD-Q4_K_M", "a-UD-Q4_K_M", false),
        (":Q4_K_M", "a-Q4_K_M a-UD-Q4_K_M", "a-Q4_K_M", true),
        ("", "a-BF16 a-Q4_0 a-Q8_0 mmproj-a-Q4_K_M", "a-Q8_0", false),
        ("", "a-IQ2_M a-Q2_K a.imatrix", "a-IQ2_M", false),
        ("", "model", "model", true),
        ("", "a-Q8_0 a-imatrix-Q4_K_M a-mtp-Q4_K_M", "a-Q8_0", false),
        (":Q8_0", "a-dflash-Q8_0 a.Q8_0", "a.Q8_0", true),
        (":Q2_K", "a-Q2_K b-Q2_K", "a-Q2_K", false),
        (":Q2_K", "a-Q2_K_L a-Q2_K", "a-Q2_K", true),
        (":F16", "a-BF16 a-Q8_0", "a-BF16", false),
        (":i1-Q6_K", "a.Q6_K a.i1-Q6_K", "a.i1-Q6_K", false),
        (":7B", "a-13b-Q4_0 a-7b-Q4_0", "a-7b-Q4_0", false),
        // llama.cpp takes an earlier and looser match in the first two, and nothing in the last.
        (":F16", "a-BF16 a-F16", "a-F16", true),
        ("", "MTP/a-Q8_0-MTP a-Q8_0", "a-Q8_0", false),
        ("", "a-imatrix-Q4_K_M", "a-imatrix-Q4_K_M", true),
    ] {
        let hub = Hub::new(files.split(' ').map(|file| (format!("{file}.gguf"), gguf(file, 8))));
        let (user, name) = (user(&hub), format!("{REPO}{tag}"));
        let path = user.pull(&name).unwrap();
        assert!(fs::read(&path).unwrap() == gguf(expected, 8), "{tag} of {files} is {path}");
        assert_eq!(user.notices.borrow().is_empty(), is_plain, "{tag} of {files}");
        hub.requests();
        assert_eq!(user.pull(&name).unwrap(), path);
        assert_eq!(
            catalog::find(&user.environment(), &format!("hf.co/{name}")).unwrap().model.path(),
            Path::new(&path)
        );
        user.remove(&name).unwrap();
        assert!(hub.requests().is_empty() && hub.left().is_empty(), "{tag} of {files}");
    }
}

#[test]
fn a_file_that_is_here_does_not_stand_in_for_a_better_one_that_is_not() {
    let hub = hub(&["a-BF16.gguf", "a-F16.gguf", "a-Q4_K_M.gguf", "a-Q8_0.gguf"]);
    let user = user(&hub);
    user.pull("acme/tiny:BF16").and(user.pull("acme/tiny:Q8_0")).unwrap();
    for (name, file) in [(REPO, "a-Q4_K_M.gguf"), ("acme/tiny:F16", "a-F16.gguf")] {
        fails(user.remove(name), "not found");
        assert!(user.pull(name).unwrap().ends_with(file));
    }
}

#[test]
fn lm_studios_settings_are_read_with_a_byte_order_mark() {
    let hub = hub(&[]);
    let (home, folder) = (hub.home.path().join("moved"), hub.home.path().join("big"));
    hub.write(".lmstudio-home-pointer", format!("\u{feff}{}\r\n", home.display()));
    hub.write("moved/settings.json", format!("\u{feff}{}", serde_json::json!({ "downloadsFolder": folder })));
    let file = hub.write("big/acme/tiny/tiny-Q4_K_M.gguf", gguf("theirs", 8));
    assert_eq!(Path::new(&user(&hub).pull(REPO).unwrap()), file);
}

#[test]
fn what_the_server_says_cannot_leave_the_cache() {
    for name in
        ["../../../../Q4_K_M.gguf", "/Q4_K_M.gguf", r"..\a-Q4_K_M.gguf", "C:a-Q4_K_M.gguf", "\x1b[2J-Q4_K_M.gguf"]
    {
        let hub = hub(&[name]);
        fails(user(&hub).pull(REPO), "unsafe name");
        assert!(hub.stored(".gguf").is_empty());
    }
    let hash = sha256(&gguf("Q4_K_M.gguf", 8));
    for (honest, expected) in [(COMMIT.to_owned(), "as the commit"), (hash, "no valid hash")] {
        let hub = hub(&["Q4_K_M.gguf"]);
        hub.tamper(move |request, reply| {
            if request.target.starts_with("/api") {
                reply.body = String::from_utf8_lossy(&reply.body).replace(&honest, "../../../out").into();
            }
        });
        fails(user(&hub).pull(REPO), expected);
        assert!(hub.stored("").is_empty());
    }
}

#[test]
fn a_mirror_that_cannot_list_the_commit_it_names_is_asked_for_the_branch() {
    const STALE: &str = "ffffffffffffffffffffffffffffffffffffffff";
    for (served, is_damaged, expected) in [
        (Some(COMMIT), false, Ok(COMMIT)),
        (None, false, Ok(STALE)),
        (Some(COMMIT), true, Err("does not have the hash")),
        (Some("../../../out"), false, Err("as the commit")),
    ] {
        let hub = hub(&["Q4_K_M.gguf"]);
        hub.tamper(move |request, reply| {
            reply.headers.retain(|(name, _)| *name != "X-Repo-Commit");
            if request.target.ends_with("/revision/main") {
                *reply = Reply::new(200, &[], format!(r#"{{"sha":"{STALE}"}}"#));
            } else if request.target.contains("/resolve/main/") {
                reply.headers.extend(served.map(|commit| ("X-Repo-Commit", commit.into())));
            } else if request.storage && is_damaged {
                reply.body[0] ^= 1;
            }
        });
        match expected {
            Ok(commit) => {
                let path = user(&hub).pull(REPO).unwrap();
                assert_eq!(Path::new(&path), hub.cache().join("snapshots").join(commit).join("Q4_K_M.gguf"));
                assert_eq!(fs::read(path).unwrap(), gguf("Q4_K_M.gguf", 8));
            }
            Err(cause) => fails(user(&hub).pull(REPO), cause),
        }
    }
}

#[test]
fn what_another_tool_fetched_is_reused_unless_it_is_another_branch() {
    let hub = hub(&["tiny-Q4_K_M.gguf"]);
    let shared = hub.home.path().join("elsewhere");
    let (repo, commit) = (shared.join("models--acme--tiny"), "f".repeat(40));
    let file = repo.join("snapshots").join(&commit).join("tiny-Q4_K_M.gguf");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(&file, gguf("theirs", 8)).unwrap();
    assert_eq!(Path::new(&user(&hub).set("HF_HUB_CACHE", &shared).pull(REPO).unwrap()), file);
    assert_eq!(Path::new(&user(&hub).set("HUGGINGFACE_HUB_CACHE", &shared).pull(REPO).unwrap()), file);
    assert!(hub.requests().is_empty());

    fs::create_dir_all(repo.join("refs/pr")).unwrap();
    fs::write(repo.join("refs/pr/1"), commit).unwrap();
    assert!(user(&hub).set("HF_HUB_CACHE", &shared).pull(REPO).unwrap().contains(COMMIT));
}

#[test]
fn lm_studios_copy_is_reused_unless_an_address_is_given() {
    let hub = hub(&["tiny-Q4_K_M.gguf"]);
    let file = hub.home.path().join(".lmstudio/models/acme/tiny/tiny-Q4_K_M.gguf");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(&file, gguf("theirs", 8)).unwrap();
    assert_eq!(Path::new(&user(&hub).pull("hf.co/acme/tiny:latest").unwrap()), file);
    assert!(hub.requests().is_empty());
    assert!(user(&hub).pull("https://huggingface.co/acme/tiny").unwrap().contains(COMMIT));
}

#[test]
fn a_repository_that_is_here_is_found_in_any_letter_case() {
    let hub = hub(&["tiny-Q4_K_M.gguf"]);
    let ours = user(&hub).pull(REPO).unwrap();
    let theirs = hub.write(".lmstudio/models/Them/Tiny-GGUF/tiny-Q4_K_M.gguf", gguf("theirs", 8));
    hub.requests();
    assert!(user(&hub).pull("HF.CO/Acme/TINY").unwrap().eq_ignore_ascii_case(&ours));
    assert_eq!(Path::new(&user(&hub).pull("them/tiny-gguf").unwrap()), theirs);
    assert!(hub.requests().is_empty());
}

#[test]
fn offline_mode_makes_no_request() {
    let hub = hub(&["tiny-Q4_K_M.gguf"]);
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        fails(user(&hub).set(variable, "1").pull(REPO), &format!("unset {variable}"));
    }
    assert!(hub.requests().is_empty());
}

#[test]
fn a_header_is_read_without_the_weights() {
    let file = gguf(&"long ".repeat(300_000), 1 << 20);
    let expected = (1, file.len());
    let hub = Hub::new([("tiny-Q4_K_M.gguf", file.clone())]);
    assert_eq!(user(&hub).size(REPO), expected);
    assert_eq!(hub.ranges(), ["bytes=0-1048575", "bytes=1048576-2097151"]);
    assert!(hub.stored("").is_empty());

    hub.tamper(move |request, reply| {
        if request.storage {
            (reply.status, reply.body) = (200, file.clone());
        }
    });
    assert_eq!(user(&hub).size(REPO), expected, "from a server without ranges");
    user(&hub).pull(REPO).unwrap();
    hub.requests();
    assert_eq!(user(&hub).size(REPO), expected);
    assert!(hub.requests().is_empty());
}
