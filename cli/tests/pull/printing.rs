//! What `pull` and `rm` print, and the arguments that only the command line takes.

use std::fs;
use std::path::Path;

use onecopy_testkit::checkpoint::Checkpoint;
use onecopy_testkit::hub::{COMMIT, Hub, MODEL, REPO, assert_whole, gguf, model, sha256};
use onecopy_testkit::registry::{self, TINY_MANIFEST, files, folder, give_to_ollama, with_layers};
use onecopy_testkit::seeing;
use onecopy_testkit::tiny::TinyModel;
use serde_json::{Value, json};

use super::process::{Processes, fails, listed, succeeds};

#[test]
fn progress_is_one_plain_line_off_a_terminal() {
    let stderr = Hub::with_model().pull(REPO).output().unwrap().stderr;
    assert_eq!(String::from_utf8(stderr).unwrap(), "Downloading acme/tiny/tiny-Q4_K_M.gguf (103.47 KiB)\n");
}

#[test]
fn an_existing_path_wins() {
    let hub = Hub::with_model();
    fs::create_dir(hub.home.path().join("acme")).unwrap();
    fs::write(hub.home.path().join(REPO), gguf("local", 8)).unwrap();
    assert_eq!(succeeds(&mut hub.pull(REPO)), REPO);
    assert!(hub.requests().is_empty());
}

#[test]
fn a_name_that_would_reorder_the_line_is_spelt_out() {
    let said = Hub::new([("\u{202e}a-Q4_K_M.gguf", MODEL.clone())]).pull(REPO).output().unwrap().stderr;
    assert!(said.starts_with(br"Downloading acme/tiny/\u{202e}a-Q4_K_M.gguf"), "{}", said.escape_ascii());
}

#[test]
fn the_header_is_known_before_the_weights_are_downloaded() {
    let hub = Checkpoint { sharded: true, ..Checkpoint::runnable() }.hub();
    let before = succeeds(hub.pull(REPO).arg("--dry-run"));
    assert!(before.starts_with("llama, 11 tensors") && !hub.ranges().contains(&String::new()));
    let path = succeeds(&mut hub.pull(REPO));
    assert_eq!(succeeds(hub.pull(&path).arg("--dry-run")), before);
}

#[test]
fn a_model_that_cannot_run_is_refused_from_its_header_but_a_drafter_is_pulled() {
    let with =
        |weights: Vec<u8>| [(with_layers(&[("model", &weights)]), "tiny"), (Hub::new([("a.gguf", weights)]), REPO)];
    for (hub, name) in with(model("quagga", "tiny")) {
        for command in [&["pull", name][..], &["run", name, "Hi"]] {
            fails(&mut hub.onecopy(command), "was not downloaded: unsupported model family \"quagga\"");
        }
        assert!(hub.downloads().is_empty() && hub.stored("").is_empty());
    }
    for (hub, name) in with(model("gemma4-assistant", "tiny")) {
        succeeds(&mut hub.pull(name));
    }
}

#[test]
fn a_name_is_pulled_once_and_then_found_in_every_spelling() {
    let (hub, files) = (Hub::new(files()), files());
    let output = hub.pull("tiny").output().unwrap();
    assert_eq!(String::from_utf8(output.stderr).unwrap(), "Downloading tiny:latest (103.47 KiB)\n");
    let path = String::from_utf8(output.stdout).unwrap();
    assert_eq!(Path::new(path.trim_end()), folder(&hub).join(format!("blobs/sha256-{}", sha256(&MODEL))));
    assert_whole(&path);
    assert_eq!(
        fs::read(folder(&hub).join("manifests/registry.ollama.ai/library/tiny/latest")).unwrap(),
        files[TINY_MANIFEST]
    );
    let first = &hub.requests()[0];
    assert_eq!(first.target, "/v2/library/tiny/manifests/latest");
    assert_eq!(first.header("accept"), Some("application/vnd.docker.distribution.manifest.v2+json"));

    for name in ["TINY:Latest", "library/tiny", "registry.ollama.ai/library/tiny", "https://ollama.com/library/tiny"] {
        assert_eq!(succeeds(&mut hub.pull(name)), path.trim_end());
    }
    assert!(hub.ranges().is_empty());
    assert!(!hub.home.path().join("manifests").exists() && !hub.home.path().join("blobs").exists(), "Ollama's store");

    for name in ["tiny:Twin", "ollama.com/me/mine:1b"] {
        assert_eq!(succeeds(&mut hub.pull(name)), path.trim_end());
    }
    assert!(hub.ranges().is_empty(), "the weights are shared");
    assert_eq!(listed(&hub), json!([["me/mine:1b", "cache"], ["tiny:latest", "cache"], ["tiny:Twin", "cache"]]));
}

#[test]
fn run_pulls_a_model_and_plan_only_looks_at_it() {
    let model = TinyModel::small().bytes();
    let projector = seeing::projector(256).bytes();
    let hub = with_layers(&[("model", &model), ("params", br#"{"num_ctx":48}"#), ("projector", &projector)]);
    let plan: Value = serde_json::from_str(&succeeds(&mut hub.onecopy(&["plan", "tiny", "--json"]))).unwrap();
    assert_eq!(plan["context"], 48);
    assert!(hub.stored("").is_empty());

    fails(&mut hub.onecopy(&["run", "tiny", &"x ".repeat(60), "--raw"]), "holds 48");
    hub.write("plain.gguf", &model);
    let answer = |name| hub.onecopy(&["run", name, "Hi", "--raw", "--temp", "0", "-n", "8"]).output().unwrap();
    let (pulled, plain) = (answer("tiny"), answer("plain.gguf"));
    assert!(pulled.status.success() && pulled.stdout.len() > 1 && pulled.stdout == plain.stdout);
    assert_eq!(hub.stored(&format!("blobs/sha256-{}", sha256(&projector))).len(), 1);
}

#[test]
fn a_blob_goes_with_the_last_model_that_uses_it() {
    let hub = Hub::new(registry::files());
    let [path, _] = ["tiny", "tiny:Twin"].map(|name| succeeds(&mut hub.pull(name)));
    assert_eq!(
        succeeds(&mut hub.onecopy(&["rm", "TINY"])),
        format!("removed TINY, which freed {} B", registry::PARAMETERS.len())
    );
    assert_eq!(listed(&hub), json!([["tiny:Twin", "cache"]]));
    assert!(fs::read(path).unwrap() == *MODEL);
    fails(&mut hub.onecopy(&["rm", "tiny"]), "model \"tiny\" not found");
    succeeds(&mut hub.pull("ollama.com/me/mine:1b"));
    succeeds(&mut hub.onecopy(&["rm", "tiny:twin", "me/mine:1b"]));
    assert!(hub.left().is_empty());
}

#[test]
fn other_programs_models_are_refused() {
    let hub = Hub::new([("tiny-Q8_0.gguf", MODEL.clone())]);
    give_to_ollama(&hub);
    hub.write(".lmstudio/models/them/tiny/tiny-Q4_K_M.gguf", &*MODEL);
    hub.write(&format!("hub/models--acme--tiny/snapshots/{COMMIT}/tiny-Q4_K_M.gguf"), &*MODEL);
    // We only give a name to bytes that another tool fetched.
    hub.write(&format!("hub/models--acme--tiny/blobs/{}", sha256(&MODEL)), &*MODEL);
    succeeds(&mut hub.pull("acme/tiny:Q8_0"));
    let (file, before) = (hub.write("models/tiny.gguf", &*MODEL), hub.left());
    for (name, expected) in [
        ("tiny", "is in Ollama's store; use `ollama rm`"),
        ("them/tiny", "is in LM Studio's folder"),
        (REPO, "by another program"),
        ("acme/tiny:Q8_0", "by another program"),
        ("models/tiny.gguf", "is a file"),
        ("acme/tiny:../../../../models/tiny.gguf", "not found"),
        ("./models/tiny.gguf", "not a path"),
        (file.to_str().unwrap(), "not a path"),
    ] {
        fails(&mut hub.onecopy(&["rm", name]), expected);
    }
    assert_eq!(hub.left(), before);
}

#[test]
fn our_copy_goes_even_where_ollamas_has_taken_its_name() {
    let hub = Hub::new(registry::files());
    let ours = succeeds(&mut hub.pull("tiny"));
    give_to_ollama(&hub);
    assert_eq!(listed(&hub), json!([[ours, "cache"], ["tiny:latest", "ollama"]]));
    let output = hub.onecopy(&["rm", "tiny"]).output().unwrap();
    assert!(output.status.success() && String::from_utf8(output.stderr).unwrap().contains("another copy remains"));
    assert_eq!(listed(&hub), json!([["tiny:latest", "ollama"]]));
}

#[test]
fn a_projector_is_downloaded_only_if_it_can_be_used_and_is_wanted() {
    let (model, mut llava) = (seeing::model().bytes(), seeing::projector(256));
    llava.metadata.set("clip.projector_type", "mlp");
    for (tower, flags, words) in [
        (llava.bytes(), &[][..], Some("is not downloaded: unsupported vision tower")),
        (seeing::projector(256).bytes(), &["--no-mmproj"], None),
    ] {
        let repository = Hub::new([("a.gguf", model.clone()), ("mmproj-F16.gguf", tower.clone())]);
        for (hub, name) in [(repository, REPO), (with_layers(&[("model", &model), ("projector", &tower)]), "tiny")] {
            let output = hub.onecopy(&["run", name, "a", "-n", "1"]).args(flags).output().unwrap();
            let said = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.success() && words.is_none_or(|words| said.contains(words)), "{said}");
            assert!(hub.stored(&sha256(&tower)).is_empty());
            succeeds(&mut hub.pull(name));
            assert_eq!(hub.stored(&sha256(&tower)).is_empty(), words.is_some());
        }
    }
}
