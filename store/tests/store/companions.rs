//! Fetching, finding and removing a model's own drafter and its vision projector.

use std::fs;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;

use onecopy_loader::gguf::{Metadata, Writer};
use onecopy_loader::quant::Format;
use onecopy_store::created::{self, Modelfile};
use onecopy_store::model::LocalModel;
use onecopy_store::{Error, Event, Observer, Stores, catalog};
use onecopy_testkit::hub::{Files, Hub, MODEL, REPO, Reply, gguf, sha256};
use onecopy_testkit::registry::{TINY_MANIFEST, push, with_layers};

use crate::user::{User, fails, user};

/// A repository in which each file holds its own name, so that a test can tell them apart.
fn hub(names: &[&str]) -> Hub {
    Hub::new(names.iter().map(|&name| (name, gguf(name, 8))))
}

fn resolve(user: &User, model: &str) -> LocalModel {
    onecopy_store::resolve(&user.environment(), model.as_ref(), user.observer()).unwrap()
}

/// The model's drafter, which every way of asking must agree on.
fn drafter(user: &User, model: &str) -> Option<PathBuf> {
    let local = resolve(user, model);
    let presets = [local.open().unwrap().1, local.outline().unwrap().preset, user.preview(model).unwrap().preset];
    assert!(presets.iter().all(|preset| preset.drafter == local.preset().drafter), "{model}: {presets:?}");
    local.preset().drafter.clone()
}

fn drafter_bytes(user: &User, model: &str) -> Option<Vec<u8>> {
    drafter(user, model).map(|path| fs::read(path).unwrap())
}

/// The same model and drafter in a repository and in the registry, each with the name that pulls it.
fn in_both_places(draft: &[u8]) -> [(Hub, &'static str); 2] {
    let repository = Hub::new([("tiny-Q4_K_M.gguf", MODEL.clone()), ("mtp-tiny.gguf", draft.to_vec())]);
    [(repository, "hf.co/acme/tiny"), (with_layers(&[("model", &MODEL), ("draft", draft)]), "tiny")]
}

fn refuse(hub: &Hub, bytes: &[u8]) {
    let bytes = bytes.to_vec();
    hub.tamper(move |_, reply| {
        if reply.body == bytes {
            *reply = Reply::new(404, &[], "");
        }
    });
}

#[test]
fn a_drafter_is_pulled_with_progress_found_offline_and_removed() {
    // It is larger than any layer of settings may be.
    let draft = vec![7; 17 << 20];
    for (hub, name) in in_both_places(&draft) {
        assert!(user(&hub).preview(name).unwrap().preset.drafter.is_none() && hub.stored("").is_empty());
        let (sender, totals) = std::sync::mpsc::channel();
        let observer = Observer::new(move |event| {
            if let Event::Started { total, .. } = event {
                sender.send(total as usize).unwrap();
            }
            ControlFlow::Continue(())
        });
        let entry = catalog::pull(&user(&hub).environment(), name, &observer).unwrap();
        assert_eq!(Vec::from_iter(totals.try_iter()), [draft.len(), MODEL.len()]);
        assert!(fs::read(entry.model.preset().drafter.as_ref().unwrap()).unwrap() == draft);
        assert!(entry.model.preset().unused.is_empty());

        hub.requests();
        let offline = user(&hub).set("HF_HUB_OFFLINE", "1");
        assert_eq!(drafter(&offline, name), entry.model.preset().drafter);
        let listings = Stores::scan(&offline.environment()).listings();
        assert!(listings.len() == 1 && listings[0].model.as_ref().unwrap().preset() == entry.model.preset());
        assert_eq!(offline.remove(name).unwrap() as usize, MODEL.len() + draft.len());
        assert!(hub.left().is_empty() && hub.requests().is_empty());
    }
}

#[test]
fn a_model_is_usable_without_its_drafter_and_the_next_pull_fetches_only_that() {
    let draft = gguf("draft", 5000);
    for (hub, name) in in_both_places(&draft) {
        refuse(&hub, &draft);
        let user = user(&hub);
        assert_eq!(drafter(&user, name), None);
        let notices = user.notices.take();
        assert!(notices.len() == 1 && notices[0].contains("drafter did not arrive"), "{notices:?}");

        hub.behave();
        hub.requests();
        user.update(name).unwrap();
        assert_eq!((drafter_bytes(&user, name), hub.ranges().len()), (Some(draft.clone()), 1));
        user.remove(name).unwrap();
        assert!(hub.left().is_empty());
    }
}

#[test]
fn an_update_whose_drafter_fails_to_arrive_keeps_the_old_drafter() {
    let (old, new) = (gguf("old", 8), gguf("new", 8));
    let mut files = Files::from([("tiny-Q4_K_M.gguf".into(), MODEL.clone()), ("mtp-tiny.gguf".into(), new.clone())]);
    push(&mut files, TINY_MANIFEST, &[("model", &MODEL), ("draft", &new)]);
    for (hub, name) in in_both_places(&old) {
        let user = user(&hub);
        user.pull(name).unwrap();
        hub.publish(&"1".repeat(40), files.clone());
        refuse(&hub, &new);
        fails(user.update(name), "is kept");
        assert_eq!(drafter_bytes(&user, name), Some(old.clone()));
        hub.behave();
        user.update(name).unwrap();
        assert_eq!(drafter_bytes(&user, name), Some(new.clone()));
    }
}

#[test]
fn a_pull_that_is_cut_short_is_resumed_or_removed_with_its_drafter() {
    let draft = gguf("draft", 5000);
    for (hub, name) in in_both_places(&draft) {
        // It cancels only once, so the pull must not take that for a failure of the drafter and go on.
        let mut size = Some(draft.len() as u64);
        let cancel = Observer::new(move |event| match event {
            Event::Advanced { completed, .. } if size.take_if(|size| *size == completed).is_some() => {
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        });
        assert!(matches!(catalog::pull(&user(&hub).environment(), name, &cancel), Err(Error::Cancelled)));
        assert_eq!(user(&hub).remove(name).unwrap() as usize, draft.len());
        assert!(hub.left().is_empty());

        refuse(&hub, &MODEL);
        fails(user(&hub).pull(name), "cannot download");
        hub.behave();
        hub.requests();
        assert_eq!(drafter_bytes(&user(&hub), name), Some(draft.clone()));
        assert_eq!(hub.ranges().len(), 1, "only the weights are left to fetch");
    }
}

#[test]
fn a_draft_layer_is_used_if_its_blob_is_there_and_explained_if_not() {
    let mut files = Files::new();
    let manifest = push(&mut files, TINY_MANIFEST, &[("model", &MODEL), ("draft", b"no GGUF")]).to_string();
    for store in ["", "onecopy/registry/v1/"] {
        let hub = Hub::new(files.clone());
        hub.write(&format!("{store}manifests/registry.ollama.ai/library/tiny/latest"), &manifest);
        hub.write(&format!("{store}blobs/sha256-{}", sha256(&MODEL)), &*MODEL);
        let preset = resolve(&user(&hub), "tiny").open().unwrap().1;
        assert!(preset.drafter.is_none() && preset.warnings.is_empty());
        assert_eq!(preset.unused, ["the model's drafter is not here; pull the model to fetch it"]);

        let blob = hub.write(&format!("{store}blobs/sha256-{}", sha256(b"no GGUF")), b"no GGUF");
        assert_eq!(drafter(&user(&hub), "tiny"), Some(blob));
        assert!(hub.requests().is_empty());
    }
}

#[test]
fn of_a_repositorys_drafters_only_the_best_is_fetched() {
    let quants = ["mtp-a-BF16.gguf", "MTP/mtp-a-Q4_0.gguf", "MTP/mtp-a-Q4_K_M.gguf", "MTP/mtp-a-Q8_0.gguf"];
    for (model, others, expected) in [
        ("a-Q4_K_M.gguf", &quants[..], Some("MTP/mtp-a-Q4_K_M.gguf")),
        ("a-UD-IQ3_XXS.gguf", &quants, Some("MTP/mtp-a-Q4_0.gguf")),
        ("a-Q6_K.gguf", &quants, Some("MTP/mtp-a-Q4_0.gguf")),
        ("a-F16.gguf", &quants, Some("mtp-a-BF16.gguf")),
        ("a-Q4_0.gguf", &["mtp-a.gguf", "MTP/mtp-a-Q8_0.gguf", "MTP/mtp-a-F16.gguf"], Some("mtp-a.gguf")),
        ("chat/a-Q4_0.gguf", &["base/mtp-a-Q4_0.gguf", "chat/mtp-a-Q8_0.gguf"], Some("chat/mtp-a-Q8_0.gguf")),
        ("a-Q4_0.gguf", &["mtp-a-other-Q4_0.gguf", "mtp-a-Q8_0.gguf"], Some("mtp-a-Q8_0.gguf")),
        ("a-qat-Q4_0.gguf", &["a-qat-Q8_0.gguf", "mtp-a.gguf", "MTP/a-F16-MTP.gguf"], Some("mtp-a.gguf")),
        ("a-Q4_0.gguf", &["b-Q4_0.gguf", "mtp-b-Q4_0.gguf"], None),
        ("a-Q4_0.gguf", &["mtp-a-Q4_0-00001-of-00002.gguf", "mtp-a.txt"], None),
        ("a-Q4_0.gguf", &["eagle3-a-Q4_0.gguf", "dflash-a-Q4_0.gguf"], None),
    ] {
        let hub = hub(&[&[model], others].concat());
        let found = drafter_bytes(&user(&hub), &format!("{REPO}:{model}"));
        assert!(found == expected.map(|name| gguf(name, 8)), "{model} among {others:?}");
        assert_eq!(hub.stored(".gguf").len(), 1 + expected.iter().len(), "{model} among {others:?}");
    }
}

#[test]
fn every_shard_of_a_drafter_comes_and_goes() {
    let hub = hub(&["a-Q4_K_M.gguf", "mtp-a-00001-of-00002.gguf", "mtp-a-00002-of-00002.gguf"]);
    assert!(drafter(&user(&hub), REPO).unwrap().ends_with("mtp-a-00001-of-00002.gguf"));
    assert_eq!(hub.stored(".gguf").len(), 3);
    user(&hub).remove(REPO).unwrap();
    assert!(hub.left().is_empty());
}

#[test]
fn other_kinds_of_drafter_are_not_taken_for_models() {
    let hub = hub(&["a-Q4_K_M.gguf", "eagle3-a-Q4_K_M.gguf", "DFlash-a-Q4_K_M.gguf", "dspark-a-Q8_0.gguf"]);
    assert!(user(&hub).pull(REPO).unwrap().ends_with("a-Q4_K_M.gguf"));
    fails(user(&hub).pull("acme/tiny:Q8_0"), "has no Q8_0 file");
}

#[test]
fn a_drafter_goes_with_the_last_model_that_uses_it() {
    let hub = hub(&["a-Q4_0.gguf", "a-Q8_0.gguf", "a-F16.gguf", "b-Q2_K.gguf", "mtp-a-Q8_0.gguf", "mtp-a-F16.gguf"]);
    let (user, name) = (user(&hub), |quant: &str| format!("{REPO}:{quant}"));
    let [shared, same, own, none] = ["Q4_0", "Q8_0", "F16", "Q2_K"].map(|quant| drafter(&user, &name(quant)));
    assert!(shared == same && shared != own && none.is_none());
    let are_there = || [&shared, &own].map(|path| path.as_ref().unwrap().exists());
    for (quant, expected) in [("Q8_0", [true, true]), ("F16", [true, false]), ("Q4_0", [false, false])] {
        user.remove(&name(quant)).unwrap();
        assert_eq!(are_there(), expected, "{quant}");
    }
    assert_eq!(hub.stored(".gguf").len(), 1);
}

#[test]
fn a_drafter_that_another_tool_fetched_is_used_and_never_removed() {
    let hub = Hub::with_model();
    let theirs = PathBuf::from(user(&hub).pull(REPO).unwrap()).with_file_name("mtp-tiny.gguf");
    fs::write(&theirs, "theirs").unwrap();
    assert_eq!(drafter(&user(&hub), REPO).as_ref(), Some(&theirs));
    user(&hub).remove(REPO).unwrap();
    assert!(theirs.exists());
}

#[test]
fn a_file_is_paired_only_with_a_drafter_of_its_name_beside_it() {
    let hub = hub(&[]);
    let drafters = ["mtp-gemma-4-31B-it.gguf", "MTP-Qwen3.5-9B-Q4_0.gguf", "mtp-qwen3.5-9b.bf16.gguf"];
    let [gemma, small, large] = drafters.map(|name| hub.write(&format!("models/{name}"), "x"));
    for other in ["MTP/mtp-llama.gguf", "mtp-llama.gguf/x", "eagle3-llama.gguf", "mtp-llama-2.gguf", "mtp-.gguf"] {
        hub.write(&format!("models/{other}"), "x");
    }
    for (model, expected) in [
        ("gemma-4-31b-it-UD-Q4_K_XL.gguf", Some(&gemma)),
        ("gemma-4-31B-it.gguf", Some(&gemma)),
        ("gemma-4-31B-it-Q8_0-00002-of-00003.gguf", Some(&gemma)),
        ("Qwen3.5-9B.Q5_K_M.gguf", Some(&small)),
        ("Qwen3.5-9B-F16.gguf", Some(&large)),
        ("gemma-4-31B-Q4_0.gguf", None),
        ("gemma-4-31B-it-tuned-Q4_0.gguf", None),
        ("gemma-4-31B-it-Q4_0-tuned.gguf", None),
        ("Qwen3.5-4B-Q4_0.gguf", None),
        ("llama-Q4_0.gguf", None),
        ("mtp-gemma-4-31B-it.gguf", None),
    ] {
        let path = hub.write(&format!("models/{model}"), "x");
        assert_eq!(resolve(&user(&hub), path.to_str().unwrap()).preset().drafter.as_ref(), expected, "{model}");
    }
}

#[test]
fn lm_studios_model_is_paired_as_a_file_is() {
    let hub = hub(&[]);
    let write = |name: &str| hub.write(&format!(".lmstudio/models/acme/tiny/{name}"), &*MODEL);
    for name in ["tiny-Q4_K_M.gguf", "mtp-other.gguf", "MTP/mtp-tiny.gguf"] {
        write(name);
    }
    assert_eq!(drafter(&user(&hub), REPO), None);
    let beside = write("mtp-tiny-Q8_0.gguf");
    assert_eq!(drafter(&user(&hub), REPO), Some(beside));
    assert!(hub.requests().is_empty());
}

fn projector_bytes(user: &User, model: &str) -> Option<Vec<u8>> {
    resolve(user, model).preset().projector.as_ref().map(|path| fs::read(path).unwrap())
}

#[test]
fn a_model_that_lacks_its_projector_is_usable_and_pull_completes_it() {
    // It is larger than any layer of settings may be.
    let tower = vec![7; 17 << 20];
    let repository = Hub::new([("tiny-Q4_K_M.gguf", MODEL.clone()), ("mmproj-F16.gguf", tower.clone())]);
    for (hub, name) in
        [(repository, "hf.co/acme/tiny"), (with_layers(&[("model", &MODEL), ("projector", &tower)]), "tiny")]
    {
        refuse(&hub, &tower);
        let user = user(&hub);
        assert!(projector_bytes(&user, name).is_none());
        assert!(user.notices.take()[0].contains("vision projector did not arrive"));

        hub.behave();
        hub.requests();
        assert!(projector_bytes(&user, name).is_none() && hub.requests().is_empty());
        user.update(name).unwrap();
        assert!(projector_bytes(&user, name).as_ref() == Some(&tower) && hub.ranges().len() == 1);
        let both = (MODEL.len() + tower.len()) as u64;
        assert_eq!(catalog::find(&user.environment(), name).unwrap().size, both);
        assert!(user.remove(name).unwrap() == both && hub.left().is_empty());
    }
}

#[test]
fn an_update_replaces_the_projector_only_once_the_new_one_has_arrived() {
    let (hub, new) = (hub(&["a-Q4_K_M.gguf", "mmproj-F16.gguf"]), gguf("new", 8));
    let (user, old) = (user(&hub), gguf("mmproj-F16.gguf", 8));
    user.pull(REPO).unwrap();
    hub.publish(&"1".repeat(40), [("a-Q4_K_M.gguf", gguf("a-Q4_K_M.gguf", 8)), ("mmproj-F16.gguf", new.clone())]);
    refuse(&hub, &new);
    fails(user.update(REPO), "is kept");
    assert_eq!(projector_bytes(&user, REPO).as_ref(), Some(&old));
    hub.behave();
    user.update(REPO).unwrap();
    assert!(projector_bytes(&user, REPO) == Some(new) && hub.stored(&sha256(&old)).is_empty());
}

/// The names are spelt as unsloth, ggml-org, bartowski and mradermacher spell them.
#[test]
fn of_a_repositorys_projectors_only_the_best_is_fetched() {
    let precisions = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"];
    for (model, others, expected) in [
        ("a-Q4_K_M.gguf", &precisions[..], Some("mmproj-BF16.gguf")),
        ("F16/a-F16.gguf", &precisions, Some("mmproj-F16.gguf")),
        ("a-Q4_0.gguf", &["mmproj-a-f16.gguf", "mmproj-a-Q8_0.gguf"], Some("mmproj-a-Q8_0.gguf")),
        ("a.Q4_0.gguf", &["b.Q4_0.gguf", "b.mmproj-Q8_0.gguf", "a.mmproj-f16.gguf"], Some("a.mmproj-f16.gguf")),
        ("a-Q4_0.gguf", &["a-qat-Q4_0.gguf", "mmproj-model-f16.gguf"], Some("mmproj-model-f16.gguf")),
        (
            "a-12b-Q4_0.gguf",
            &["mmproj-model-f16-04B.gguf", "mmproj-model-f16-12B.gguf"],
            Some("mmproj-model-f16-12B.gguf"),
        ),
        ("a-Q4_0.gguf", &["b-Q4_0.gguf", "mmproj-b-f16.gguf", "b/mmproj-F16.gguf", "._mmproj.gguf"], None),
    ] {
        let hub = hub(&[&[model], others].concat());
        let (user, name) = (user(&hub), format!("{REPO}:{model}"));
        for way in ["downloaded", "found again"] {
            let found = projector_bytes(&user, &name);
            assert!(found == expected.map(|name| gguf(name, 8)), "{model} among {others:?}, {way}");
        }
        assert_eq!(hub.stored(".gguf").len(), 1 + expected.iter().len(), "{model} among {others:?}");
    }
}

#[test]
fn a_projector_goes_with_the_last_model_that_uses_it() {
    let hub = hub(&["a-Q4_0.gguf", "a-Q8_0.gguf", "mmproj-F16.gguf"]);
    let (user, names) = (user(&hub), ["Q4_0", "Q8_0"].map(|quant| format!("{REPO}:{quant}")));
    names.iter().for_each(|name| drop(user.pull(name).unwrap()));
    user.remove(&names[1]).unwrap();
    assert_eq!(projector_bytes(&user.set("HF_HUB_OFFLINE", "1"), &names[0]), Some(gguf("mmproj-F16.gguf", 8)));
    crate::user::user(&hub).remove(&names[0]).unwrap();
    assert!(hub.left().is_empty());
}

#[test]
fn a_file_is_paired_with_a_projector_only_if_their_names_leave_no_doubt() {
    for (folder, others, expected) in [
        ("models", &["mmproj-F16.gguf", "gemma-4b-Q8_0.gguf"][..], Some("mmproj-F16.gguf")),
        ("models", &["mmproj-F16.gguf", "llama-Q8_0.gguf"], None),
        ("models", &["mmproj-qwen-F16.gguf"], None),
        ("models", &["mmproj-F16.gguf", "llama.gguf", "Gemma-4B-mmproj.gguf"], Some("Gemma-4B-mmproj.gguf")),
        (".lmstudio/models/acme/tiny", &["mmproj-Gemma3-F16.gguf"], Some("mmproj-Gemma3-F16.gguf")),
    ] {
        let hub = hub(&[]);
        others.iter().for_each(|name| drop(hub.write(&format!("{folder}/{name}"), name)));
        let path = hub.write(&format!("{folder}/gemma-4b-Q4_K_M.gguf"), &*MODEL);
        let name = if folder == "models" { path.to_str().unwrap() } else { REPO };
        assert_eq!(projector_bytes(&user(&hub), name), expected.map(Vec::from), "{others:?}");
    }
}

#[test]
fn a_created_model_keeps_the_projector_of_its_files_or_its_base() {
    let (hub, mut metadata, mut tower) = (hub(&[]), Metadata::default(), Vec::new());
    metadata.set("general.architecture", "clip");
    let mut writer = Writer::new(&mut tower, &metadata, [("v.post_ln.bias", [8], Format::F32)]).unwrap();
    writer.write_all(&[0; 32]).and_then(|()| writer.finish()).unwrap();
    let (user, folder) = (user(&hub), hub.write("files/a.gguf", &*MODEL).with_file_name(""));
    hub.write("files/eyes.gguf", &tower);
    for (name, text) in [
        ("first", "FROM a.gguf\nFROM eyes.gguf"),
        ("second", "FROM ."),
        ("third", "FROM first"),
        ("fourth", "FROM eyes.gguf\nFROM first"),
    ] {
        let (environment, observer) = (user.environment(), user.observer());
        let (base, recipe) = Modelfile::parse(text).unwrap().resolve(&environment, &folder, user.observer()).unwrap();
        created::create(&environment, name, &base, &recipe, &observer).unwrap();
        assert!(projector_bytes(&user, name).as_ref() == Some(&tower), "{text}");
    }
}

#[test]
fn a_model_does_not_take_the_projector_of_one_that_has_not_arrived() {
    let hub = hub(&["a-Q4_K_M.gguf", "b-Q8_0.gguf", "mmproj-a-F16.gguf"]);
    refuse(&hub, &gguf("a-Q4_K_M.gguf", 8));
    fails(user(&hub).pull("acme/tiny:Q4_K_M"), "cannot download");
    for way in ["downloaded", "found again"] {
        assert_eq!(projector_bytes(&user(&hub), "acme/tiny:Q8_0"), None, "{way}");
    }
}

#[test]
fn a_projector_is_kept_for_a_model_whose_own_has_not_arrived() {
    let hub = hub(&["a-Q8_0.gguf", "a-F16.gguf", "mmproj-Q8_0.gguf", "mmproj-F16.gguf"]);
    refuse(&hub, &gguf("mmproj-Q8_0.gguf", 8));
    ["acme/tiny:Q8_0", "acme/tiny:F16"].iter().for_each(|name| drop(user(&hub).pull(name).unwrap()));
    user(&hub).remove("acme/tiny:F16").unwrap();
    assert_eq!(projector_bytes(&user(&hub), "acme/tiny:Q8_0"), Some(gguf("mmproj-F16.gguf", 8)));
}

#[test]
fn a_projector_with_no_size_is_left_out() {
    let mut files = Files::new();
    let mut manifest = push(&mut files, TINY_MANIFEST, &[("model", &MODEL), ("projector", b"x")]);
    manifest["layers"][1]["size"].take();
    files.insert(TINY_MANIFEST.into(), manifest.to_string().into());
    let hub = Hub::new(files);
    let user = user(&hub);
    assert!(projector_bytes(&user, "tiny").is_none() && user.notices.take()[0].contains("no size"));
}
