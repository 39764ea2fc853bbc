//! A quant that is in several files.

use std::fs;
use std::path::Path;

use onecopy_loader::gguf::Gguf;
use onecopy_testkit::hub::{Hub, REPO, Reply, gguf, shard, shards};

use crate::user::{fails, user};

#[test]
fn every_shard_of_the_quant_is_fetched_and_no_other() {
    for (stem, model) in
        [("tiny-Q6_K", "acme/tiny:q6_k"), ("Q4_K_M/tiny", REPO), ("a/b", "acme/tiny:b-00002-of-00003.gguf")]
    {
        let hub = Hub::new([shards(stem), vec![("tiny-Q8_0.gguf".into(), gguf("other", 8))]].concat());
        let path = user(&hub).pull(model).unwrap();
        assert!(Path::new(&path).ends_with(format!("{stem}-00001-of-00003.gguf")), "{path}");
        assert_eq!(Gguf::open(&path).unwrap().header().tensors().len(), 3);
        assert_eq!((hub.ranges().len(), hub.stored(".gguf").len()), (3, 3));
        assert_eq!(user(&hub).pull(model).unwrap(), path);
        assert!(hub.requests().is_empty());
    }
}

#[test]
fn a_pull_that_stopped_between_shards_fetches_the_rest() {
    let hub = Hub::new(shards("tiny-Q4_K_M"));
    hub.tamper(|request, reply| {
        if request.target.contains("00003-of") {
            *reply = Reply::new(401, &[("X-Error-Code", "GatedRepo")], "");
        }
    });
    fails(user(&hub).pull(REPO), "is gated; accept its terms");
    fails(user(&hub).set("HF_HUB_OFFLINE", "1").pull(REPO), "lacks the shard \"tiny-Q4_K_M-00003-of-00003.gguf\"");
    hub.behave();
    hub.requests();
    Gguf::open(user(&hub).pull(REPO).unwrap()).unwrap();
    assert_eq!(hub.ranges().len(), 1);
}

#[test]
fn a_whole_file_is_preferred_to_its_shards() {
    let hub = Hub::new([shards("tiny-Q4_K_M"), vec![("tiny-Q4_K_M.gguf".into(), gguf("whole", 8))]].concat());
    assert_eq!(fs::read(user(&hub).pull(REPO).unwrap()).unwrap(), gguf("whole", 8));
}

#[test]
fn the_headers_are_joined_without_the_weights() {
    let mut files = shards("tiny-Q4_K_M");
    let (hub, bytes) = (Hub::new(files.clone()), files.iter().map(|(_, bytes)| bytes.len()).sum::<usize>());
    assert_eq!(user(&hub).size(REPO), (3, bytes));
    assert_eq!(hub.ranges(), ["bytes=0-1048575"; 3]);
    assert!(hub.stored("").is_empty());

    files[2].1 = shard(1);
    fails(user(&Hub::new(files)).preview(REPO).map(drop), "00003-of-00003.gguf\" is really shard 2 of 3");
}
