//! Models that are made of others.

use std::fs;
use std::time::{Duration, SystemTime};

use onecopy_store::created::{Modelfile, Recipe, create};
use onecopy_store::model::{LocalModel, StoreKind};
use onecopy_store::{Error, Stores, catalog};
use onecopy_testkit::hub::{Hub, REPO, gguf, sha256};
use serde_json::json;

use crate::user::{User, fails, user};

const FOLDER: &str = "onecopy/created/v1";

fn from_modelfile(hub: &Hub, user: &User, name: &str, text: &str) -> Result<LocalModel, Error> {
    let (base, recipe) = Modelfile::parse(text)?.resolve(&user.environment(), hub.home.path(), user.observer())?;
    create(&user.environment(), name, &base, &recipe, &user.observer())
}

fn empty_hub() -> Hub {
    Hub::new(None::<(String, _)>)
}

fn blobs(hub: &Hub) -> usize {
    fs::read_dir(hub.home.path().join(FOLDER).join("blobs")).unwrap().count()
}

#[test]
fn a_copy_shares_a_downloads_weights_and_outlives_it() {
    let weights = gguf("tiny", 25_000);
    let hub = Hub::new([("tiny-Q4_K_M.gguf".to_owned(), weights.clone())]);
    let user = user(&hub);
    let copy = from_modelfile(&hub, &user, "Copy", &format!("FROM {REPO}")).unwrap();
    let original = LocalModel::at(user.pull(REPO).unwrap());
    assert_eq!(copy.stamps().unwrap(), original.stamps().unwrap());

    let freed = user.remove(REPO).unwrap();
    assert!(freed < weights.len() as u64 || !cfg!(unix), "{freed}");
    assert_eq!(fs::read(user.update("copy:latest").unwrap()).unwrap(), weights);
    assert_eq!(user.remove("copy").unwrap(), weights.len() as u64);
    assert!(user.has_no_models() && blobs(&hub) == 0);
}

#[test]
fn settings_go_over_those_of_the_base_and_a_failure_changes_nothing() {
    let hub = empty_hub();
    let (user, _) = (user(&hub), hub.write("a.gguf", gguf("tiny", 100)));
    let base = "FROM ~/a.gguf\nSYSTEM one\nPARAMETER stop a\nPARAMETER top_k 3\nPARAMETER num_gpu 1\nMESSAGE user q\nLICENSE A";
    let first = from_modelfile(&hub, &user, "m", base).unwrap();
    assert_eq!(*user.notices.borrow(), ["the parameter \"num_gpu\" means nothing here"]);
    let model = from_modelfile(&hub, &user, "m", "FROM m\nPARAMETER stop b\nPARAMETER num_ctx 64\nLICENSE B").unwrap();
    let messages = json!([{ "role": "user", "content": "q" }]);
    let expected = json!({ "system": "one", "messages": messages, "stop": ["b"], "top_k": 3, "context": 64 });
    assert_eq!((json!(model.preset().to_json()), model.preset().license.as_deref()), (expected, Some("A\nB")));
    // The weights, two licences, and one each of the others: the first parameters are gone.
    assert_eq!(blobs(&hub), 6);

    // A chat saves itself again and again from the model that it began with, whose small layers are gone by then.
    create(&user.environment(), "m", &first, &Recipe::default(), &user.observer()).unwrap();
    assert_eq!(json!(user.preview("m").unwrap().preset.other_parameters), json!({ "num_gpu": 1 }));
    create(&user.environment(), "m", &model, &Recipe::default(), &user.observer()).unwrap();

    hub.write("notes.txt", "text");
    hub.write("folder/model.safetensors", "");
    for (name, text, cause) in [
        ("m", "FROM m\nPARAMETER top_p 7", "top-p is 7"),
        ("m", "FROM m\nPARAMETER temperature hot", "temperature should be a number"),
        ("m", "FROM notes.txt", "GGUF"),
        ("m", "FROM ./absent.gguf", "no such file"),
        ("m", "FROM ./folder", "only of GGUF weights"),
        ("m", "FROM m\nDRAFT notes.txt", "GGUF"),
        ("../m", "FROM m", "invalid model name"),
    ] {
        fails(from_modelfile(&hub, &user, name, text), cause);
    }
    assert_eq!(catalog::find(&user.environment(), "m").unwrap().model.preset(), model.preset());
    assert_eq!(blobs(&hub), 5);
}

#[test]
fn a_file_may_be_deleted_or_replaced_and_one_that_is_rewritten_is_noticed() {
    let (hub, [first, second]) = (empty_hub(), ["one", "two"].map(|name| gguf(name, 100)));
    let (user, path) = (user(&hub), hub.write("a.gguf", &first));
    let again = [(); 2].map(|()| from_modelfile(&hub, &user, "old", "FROM a.gguf").unwrap().path().to_owned());
    assert_eq!(again[0], again[1]);
    fs::remove_file(&path).and_then(|()| fs::write(&path, &second)).unwrap();
    from_modelfile(&hub, &user, "new", "FROM a.gguf").unwrap();
    assert_eq!(["old", "new"].map(|name| fs::read(user.pull(name).unwrap()).unwrap()), [first, second]);

    fs::File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_modified(SystemTime::now() + Duration::from_secs(9))
        .unwrap();
    let warnings = ["old", "new"].map(|name| user.preview(name).unwrap().preset.warnings.concat());
    assert!(warnings[0].is_empty() && warnings[1].contains("rewritten"), "{warnings:?}");
}

/// The manifests are as version 1 writes them. The second is that of weights to which no link could be made.
#[test]
fn version_1_opens_whole() {
    let (hub, weights) = (empty_hub(), gguf("tiny", 100));
    let (user, elsewhere) = (user(&hub), hub.write("other disk/a.gguf", &weights));
    let layer = |kind: &str, bytes: &[u8]| {
        hub.write(&format!("{FOLDER}/blobs/sha256-{}", sha256(bytes)), bytes);
        let media_type = format!("application/vnd.ollama.image.{kind}");
        json!({ "mediaType": media_type, "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len() })
    };
    let mut unlinked = layer("model", b"");
    unlinked["onecopy.path"] = json!(elsewhere);
    for (name, model) in [("linked", layer("model", &weights)), ("unlinked", unlinked)] {
        let manifest = json!({ "schemaVersion": 2, "layers": [model, layer("system", b"Be brief.")] });
        hub.write(&format!("{FOLDER}/manifests/registry.ollama.ai/library/{name}/latest"), manifest.to_string());
        let found = Stores::scan(&user.environment()).find(name).unwrap().unwrap();
        assert_eq!((found.store, found.model.preset().system.as_deref()), (StoreKind::Created, Some("Be brief.")));
        assert_eq!(fs::read(found.model.path()).unwrap(), weights);
    }
    fs::remove_file(&elsewhere).unwrap();
    fails(user.pull("unlinked"), "a.gguf, which is gone");
    user.remove("unlinked").unwrap();
}
