//! Encoders and rerankers: the GPU against the CPU, and texts that share a pass against each alone.

use std::ops::ControlFlow;

use onecopy_loader::quant::Format;

use super::scheduler_tests::in_frames;
use super::tests::{assert_close, options, prompt};
use crate::plan::ContextChoice;
use crate::synthetic::{POOLED_KINDS, Shape};
use crate::{Error, EventKind, Gguf, Model, Options, Pooling, Sampling, Scheduler, testing};

fn file(kind: &str) -> Gguf {
    testing::with_text(&Shape { layers: 2, format: Format::F16, richer_format: Format::F16, ..Shape::small(kind) })
}

fn load(kind: &str, options: &Options) -> Model {
    Model::load(file(kind), options, |_| ControlFlow::Continue(())).unwrap()
}

/// More texts than a pass takes. One is longer than a page, and than the batch that is asked for.
fn texts() -> Vec<Vec<u32>> {
    let lens = [5, 1, 270, 2, 40].into_iter().chain([3; 34]);
    lens.enumerate().map(|(skipped, len)| prompt(skipped + len)[skipped..].to_vec()).collect()
}

fn vectors(model: &Model) -> Vec<f32> {
    model.embed_all(texts(), model.pooling().unwrap()).unwrap().concat()
}

#[test]
fn texts_that_share_a_pass_on_any_device_get_what_each_does_alone_on_the_cpu() {
    for kind in POOLED_KINDS {
        let [cpu, gpu] = [0, 1].map(|gpus| load(kind, &options(gpus)));
        let alone = Vec::from_iter(texts().iter().flat_map(|text| cpu.embed(text, cpu.pooling().unwrap()).unwrap()));
        assert_eq!(alone.len(), texts().len() * cpu.width(), "{kind}");
        assert!(vectors(&cpu) == alone, "{kind}");
        assert_close(&vectors(&gpu), &alone);
    }
}

#[test]
fn an_encoder_may_be_split_and_polled_in_frames_that_are_shorter_than_a_text() {
    let expected = vectors(&load("bert", &options(0)));
    let split = load("bert", &Options { gpu_layers: Some(1), ..options(1) });
    let (mut scheduler, mut got) = (Scheduler::new(&split, 1).unwrap(), Vec::new());
    texts().into_iter().for_each(|text| _ = scheduler.submit_embedding(text, Pooling::Mean).unwrap());
    while !scheduler.is_idle() {
        for event in in_frames(&mut scheduler) {
            if let EventKind::Embedding(vector) = event.kind {
                got.push((event.id, vector));
            }
        }
    }
    got.sort_by_key(|(id, _)| *id);
    assert_close(&Vec::from_iter(got.into_iter().flat_map(|(_, vector)| vector)), &expected);
    split.warm_up().unwrap();
    assert_close(&vectors(&split), &expected);
}

#[test]
fn an_encoders_first_token_sees_its_last() {
    for kind in ["bert", "nomic-bert", "gemma-embedding"] {
        let model = load(kind, &options(0));
        let [one, other] =
            [7, 8].map(|last| model.embed(&[&prompt(30)[..], &[last]].concat(), Pooling::First).unwrap());
        assert!(one != other, "{kind}");
    }
}

#[test]
fn an_encoder_reads_what_it_was_trained_for_and_takes_no_memory_for_a_text() {
    let model = load("bert", &Options { context: None, ..options(1) });
    assert_eq!((model.plan().context, model.plan().devices[0].bytes.cache), (512, 0));
    let error = model.embed(&prompt(513), Pooling::Mean).unwrap_err();
    assert!(matches!(error, Error::ContextFull { needed: 513, context: 512, .. }), "{error}");
    let error = crate::plan(model.header(), &Options { context: Some(513), ..options(0) }).unwrap_err();
    assert!(error.to_string().contains("reads at most 512 tokens"), "{error}");
}

#[test]
fn a_model_that_is_asked_for_what_it_does_not_give_says_so() {
    let [embedder, reranker] = ["bert", "qwen3-reranker"].map(|kind| load(kind, &options(0)));
    let refusals = [
        (embedder.session().unwrap().logits(&[1]).err(), "makes embeddings and not logits"),
        (embedder.session().unwrap().generate(&[1], &Sampling::greedy(), 1).err(), "makes embeddings and not text"),
        (embedder.rerank("a", &["b"]).err(), "not a reranker"),
        (reranker.embed(&[1], Pooling::Last).err(), "makes a reranker's scores and not embeddings"),
    ];
    for (error, words) in refusals {
        assert!(error.as_ref().is_some_and(|error| error.to_string().contains(words)), "{error:?}");
    }
}

#[test]
fn an_encoder_has_the_context_that_is_asked_for_or_else_what_fits() {
    let file = testing::with_text(&Shape { context: 8192, ..Shape::small("nomic-bert") });
    let plan = |context, room: Option<u64>| {
        let options = Options { context, outgrows_context: true, ..options(1) };
        let mut planner = testing::planner_alone(file.header(), &options);
        room.inspect(|&room| planner.machine.gpus[0].limit(room));
        planner.plan().unwrap()
    };
    let asked = plan(Some(1024), None);
    assert_eq!((asked.context, plan(None, None).context), (1024, 8192));
    let fitted = plan(None, Some(asked.devices[0].bytes.total()));
    assert_eq!((fitted.context, fitted.reserved_context, fitted.context_choice), (1024, 1024, ContextChoice::Default));
    // Its output stage alone would fit there, and computes nothing.
    let least = plan(Some(512), None).devices[0].bytes;
    assert!(
        plan(None, Some(least.total() - least.weights))
            .devices
            .iter()
            .all(|device| !device.output || !device.layers.is_empty())
    );
}
