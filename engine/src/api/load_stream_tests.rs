//! Models that are loaded from a stream, against the same bytes loaded as a file.

use std::io;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_io::AsyncRead;

use super::adopted_tests::{BUDGET, adopt};
use super::dialect_tests::fused;
use super::tests::{ON_CPU, all_logits, generated, options, prompt, shape};
use crate::synthetic::{RICHEST_KINDS, Shape};
use crate::{Error, Gguf, LoadEvent, Model, Options, Pooling, Result, Sampling, testing};

/// Gives its bytes as a network does: in odd amounts, and not at every call. Then it ends, or fails with `ending`.
struct Download<'a> {
    left: &'a [u8],
    calls: usize,
    ending: Option<io::ErrorKind>,
}

impl AsyncRead for Download<'_> {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.calls += 1;
        let most = into.len().min(self.calls * 7919 % 20_011 + 1);
        match (self.calls % 5, self.ending) {
            (0, _) => {
                task.waker().wake_by_ref();
                Poll::Pending
            }
            (1, _) => Poll::Ready(Err(io::ErrorKind::Interrupted.into())),
            (_, Some(kind)) if self.left.is_empty() => Poll::Ready(Err(kind.into())),
            _ => Poll::Ready(io::Read::read(&mut self.left, &mut into[..most])),
        }
    }
}

fn stream(bytes: &[u8], ending: Option<io::ErrorKind>, options: &Options) -> Result<Model> {
    // An app can spawn the load on any executor.
    fn sendable<F: Send>(future: F) -> F {
        future
    }
    let download = Download { left: bytes, calls: 0, ending };
    pollster::block_on(sendable(Model::load_stream(download, options, |_| ControlFlow::Continue(()))))
}

fn bytes(shape: &Shape) -> Vec<u8> {
    testing::bytes(shape, |_| (), |_, _| ())
}

#[test]
fn every_kind_of_weight_gives_the_logits_that_it_does_from_a_file() {
    let set_long = |keys: &mut onecopy_loader::gguf::Metadata| {
        keys.set("phi3.rope.scaling.original_context_length", 3_u32);
    };
    let others = [
        ("phi3", testing::bytes(&Shape::small("phi3"), set_long, |_, _| ())),
        ("fused qwen2", fused(&Shape::small("qwen2").build().unwrap(), &["weight", "bias"])),
        ("fused qwen35", fused(&Shape::small("qwen35").build().unwrap(), &["weight"])),
    ];
    for (kind, bytes) in RICHEST_KINDS.map(|kind| (kind, bytes(&Shape::small(kind)))).into_iter().chain(others) {
        let streamed = stream(&bytes, None, &options(1)).unwrap();
        let whole = Model::load(Gguf::from_bytes(bytes).unwrap(), &options(1), |_| ControlFlow::Continue(())).unwrap();
        assert!(all_logits(&streamed, &prompt(4), 1) == all_logits(&whole, &prompt(4), 1), "{kind}");
    }
}

#[test]
fn what_the_host_adds_to_an_encoder_is_kept() {
    let bytes = bytes(&Shape::small("bert-reranker"));
    let streamed = stream(&bytes, None, &options(1)).unwrap();
    let whole = Model::load(Gguf::from_bytes(bytes).unwrap(), &options(1), |_| ControlFlow::Continue(())).unwrap();
    assert_eq!(streamed.embed(&prompt(9), Pooling::Rank).unwrap(), whole.embed(&prompt(9), Pooling::Rank).unwrap());
}

#[test]
fn on_an_apps_device_it_reports_rising_progress_warms_up_and_can_be_cancelled() {
    let (bytes, (_, options)) = (bytes(&shape()), adopt(BUDGET));
    let (mut progress, mut is_warm) = (Vec::new(), false);
    let model = pollster::block_on(Model::load_stream(&bytes[..], &options, |event| {
        match event {
            LoadEvent::Progress { done, total } => progress.push((done, total)),
            LoadEvent::WarmingUp => is_warm = true,
            _ => {}
        }
        ControlFlow::Continue(())
    }));
    assert_eq!(generated(&model.unwrap(), &Sampling::default()), generated(&ON_CPU, &Sampling::default()));
    assert!(is_warm && progress.len() > 10 && progress.is_sorted());
    assert!(matches!(progress.last(), Some(&(done, total)) if done == total && bytes.len() as u64 - total < 32));

    let cancelled = Model::load_stream(&bytes[..], &options, |event| match event {
        LoadEvent::Progress { .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    assert!(matches!(pollster::block_on(cancelled), Err(Error::Cancelled)));
}

#[test]
fn a_stream_that_ends_early_or_cannot_be_placed_says_why() {
    let (bytes, reset) = (bytes(&shape()), Some(io::ErrorKind::ConnectionReset));
    let most = bytes.len() - 100;
    for (len, ending, options, expected) in [
        (0, None, options(1), "the file is empty".into()),
        (200, None, options(1), "truncated inside its header".into()),
        (most, None, options(1), format!("truncated: it has {most} of")),
        (most, reset, options(1), format!("broke off after {most} bytes")),
        (bytes.len(), None, options(0), "needs a GPU".into()),
        (bytes.len(), None, Options { gpu_layers: Some(1), ..options(1) }, "may not spill to the CPU".into()),
        (bytes.len(), None, adopt(1 << 20).1, "may not spill to the CPU".into()),
    ] {
        let message = stream(&bytes[..len], ending, &options).unwrap_err().to_string();
        assert!(message.contains(&expected), "{message}");
    }
}
