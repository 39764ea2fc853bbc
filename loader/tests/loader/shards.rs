//! The keys are those that `llama-gguf-split` writes: `split.no` counts from 0, and names from 1.

use std::fs;
use std::path::PathBuf;

use onecopy_loader::gguf::{Gguf, ShardName};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Draft, changed, message};

/// The first shard has no tensors, as with `--no-tensor-first-split`.
const TENSORS: [&[&str]; 3] = [&[], &["a", "b"], &["c"]];

/// Each tensor is 32 bytes of its name's letter.
fn shard(index: usize, tensors: &[&str], changes: &Value) -> Vec<u8> {
    let name = (index == 0).then_some("tiny");
    let keys = json!({"general.name": name, "split.no": index, "split.count": 3, "split.tensors.count": 3});
    let listed = tensors.iter().zip(0..);
    let draft = listed
        .fold(Draft::with_keys(&changed(&keys, changes)), |draft, (name, at)| draft.tensor(name, &[8], 0, at * 32));
    let mut bytes = draft.bytes(3);
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    bytes.extend(tensors.iter().flat_map(|name| name.repeat(32).into_bytes()));
    bytes
}

fn model() -> (TempDir, [PathBuf; 3]) {
    let folder = tempfile::tempdir().unwrap();
    let paths = [1, 2, 3].map(|number| folder.path().join(format!("one-of-a-kind-0000{number}-of-00003.gguf")));
    (0..3).for_each(|index| fs::write(&paths[index], shard(index, TENSORS[index], &json!({}))).unwrap());
    (folder, paths)
}

#[track_caller]
fn assert_whole(model: &Gguf) {
    assert_eq!(model.header().metadata().require::<&str>("general.name").unwrap(), "tiny");
    assert_eq!(Vec::from_iter(model.header().tensors().iter().map(|tensor| &tensor.name)), ["a", "b", "c"]);
    for name in ["a", "b", "c"] {
        let mut bytes = [0; 30];
        model.read(model.header().tensor(name).unwrap(), 2, &mut bytes).unwrap();
        assert_eq!(bytes, name.repeat(30).as_bytes());
    }
}

#[test]
fn any_shard_opens_the_whole_model() {
    let (_folder, paths) = model();
    for path in &paths {
        assert_whole(&Gguf::open(path).unwrap());
        let lengths = paths[1..].iter().map(|path| path.metadata().unwrap().len());
        assert_eq!(Gguf::read_header(path).unwrap().data_end(), lengths.sum::<u64>());
    }
}

#[cfg(unix)]
#[test]
fn a_link_to_a_shard_opens_the_whole_model() {
    let ((_folder, paths), elsewhere) = (model(), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(&paths[1], elsewhere.path().join("current")).unwrap();
    assert_whole(&Gguf::open(elsewhere.path().join("current")).unwrap());
}

#[test]
fn renamed_shards_open_only_together() {
    let (folder, paths) = model();
    let [x, y, z] = ["x", "y", "z"].map(|name| folder.path().join(name));
    paths.iter().zip([&x, &y, &z]).for_each(|(from, to)| fs::rename(from, to).unwrap());
    assert!(message(Gguf::open(&y)).contains("it is shard 2 of 3; name it NAME-00002-of-00003.gguf"));
    let open = |paths: &[&PathBuf]| Gguf::open_files(&Vec::from_iter(paths.iter().copied().cloned()));
    assert_whole(&open(&[&z, &x, &y]).unwrap());
    assert!(message(open(&[&x, &y])).contains("\"x\" is one of 3 shards, not of 2"));
    assert!(message(open(&[&x, &y, &y])).contains("are both shard 2"));
    assert!(message(open(&[])).contains("there are none"));
}

#[test]
fn a_missing_shard_is_named() {
    let (_folder, paths) = model();
    fs::remove_file(&paths[2]).unwrap();
    assert!(
        message(Gguf::open(&paths[0])).contains("\"one-of-a-kind-00003-of-00003.gguf\" is missing; download all 3")
    );
    fs::remove_file(&paths[0]).unwrap();
    assert!(message(Gguf::read_header(&paths[1])).contains("00001-of-00003.gguf\" is missing, and 1 more"));
}

#[test]
fn a_shard_that_does_not_belong_is_named() {
    let last = |changes| shard(2, &["c"], &changes);
    for (bytes, cause) in [
        (shard(1, &["c"], &json!({})), "is really shard 2 of 3"),
        (last(json!({"split.count": 4})), "is really shard 3 of 4"),
        (last(json!({"split.no": 3})), "split.no is 3"),
        (last(json!({"split.no": null})), "no key \"split.no\""),
        (last(json!({"split.count": null})), "is not a shard"),
        (last(json!({"split.tensors.count": 9})), "is from a model of 9 tensors"),
        (shard(2, &["a"], &json!({})), "both have tensor \"a\""),
        (last(json!({})).split_last().unwrap().1.into(), "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS pointer"),
    ] {
        let (_folder, paths) = model();
        fs::write(&paths[2], bytes).unwrap();
        let said = message(Gguf::open(&paths[0]));
        assert!(said.contains(cause) && said.contains("00003-of-00003.gguf"), "{cause}: {said}");
    }
    let (_folder, paths) = model();
    fs::write(&paths[2], shard(2, &[], &json!({}))).unwrap();
    assert!(message(Gguf::open(&paths[1])).contains("they have 2 tensors"));
}

#[test]
fn a_merged_file_is_whole_whatever_its_name() {
    let (_folder, paths) = model();
    fs::write(&paths[0], shard(0, &["a", "b", "c"], &json!({"split.count": 0}))).unwrap();
    assert_whole(&Gguf::open(&paths[0]).unwrap());
}

#[test]
fn names_are_shards_only_in_the_exact_form() {
    let siblings = |name| ShardName::parse(name).map(|shard| Vec::from_iter(shard.siblings()));
    assert_eq!(siblings("a/é-00002-of-00002.GGUF").unwrap(), ["a/é-00001-of-00002.GGUF", "a/é-00002-of-00002.GGUF"]);
    for name in [
        "a-1-of-2.gguf",
        "a-00000-of-00002.gguf",
        "a-00003-of-00002.gguf",
        "a-+0001-of-00002.gguf",
        "a-00001-of-000020.gguf",
        "a-00001-of-0000é.gguf",
        "a-00001-of-00002.d/b.gguf",
    ] {
        assert_eq!(siblings(name), None, "{name}");
    }
}

/// Each change keeps the length, but for the last, and each sets the time back as `cp -p` does.
#[cfg(unix)]
#[test]
fn a_shard_that_changes_while_it_is_open_gives_an_error() {
    for (index, cut) in [(1, 0), (2, 0), (2, 40)] {
        let (_folder, paths) = model();
        let (model, before) = (Gguf::open(&paths[0]).unwrap(), Gguf::stamps(&paths[..1]).unwrap());
        let (mut bytes, modified) = (fs::read(&paths[index]).unwrap(), paths[index].metadata().unwrap().modified());
        bytes.truncate(bytes.len() - cut);
        *bytes.last_mut().unwrap() ^= 1;
        // The system's clock for files ticks every few milliseconds.
        std::thread::sleep(std::time::Duration::from_millis(30));
        fs::write(&paths[index], bytes).unwrap();
        fs::File::open(&paths[index]).unwrap().set_modified(modified.unwrap()).unwrap();
        let refusal = message(model.read(model.header().tensor(TENSORS[index][0]).unwrap(), 0, &mut [0; 8]));
        assert!(refusal.contains(&format!("0000{}-of-00003.gguf changed", index + 1)), "{refusal}");
        assert_ne!(Gguf::stamps(&paths[..1]).unwrap(), before);
    }
}

#[cfg(unix)]
#[test]
fn a_shard_that_is_deleted_or_replaced_is_still_read_as_it_was() {
    let (folder, paths) = model();
    let (model, other) = (Gguf::open(&paths[0]).unwrap(), folder.path().join("other"));
    fs::write(&other, "other").unwrap();
    fs::rename(other, &paths[1]).unwrap();
    fs::remove_file(&paths[2]).unwrap();
    assert_whole(&model);
}

#[cfg(unix)]
#[test]
fn a_shard_whose_names_come_and_go_is_still_read() {
    let (folder, paths) = model();
    let (model, [a, b, c]) = (Gguf::open(&paths[0]).unwrap(), ["a", "b", "c"].map(|name| folder.path().join(name)));
    std::thread::sleep(std::time::Duration::from_millis(30));
    fs::hard_link(&paths[1], &a).unwrap();
    assert_whole(&model);
    fs::hard_link(&paths[1], &b).and_then(|()| fs::remove_file(a)).and_then(|()| fs::remove_file(b)).unwrap();
    fs::hard_link(&paths[2], c).and_then(|()| fs::remove_file(&paths[2])).unwrap();
    assert_whole(&model);
}
