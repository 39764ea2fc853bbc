//! Loads that an app polls.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::adopted_tests::{BUDGET, adopt};
use super::tests::{ON_CPU, generated, options, shape};
use crate::{Error, LoadEvent, LoadStatus, Loading, Model, Options, Result, Sampling, testing};

const FRAME: Duration = Duration::from_millis(1);

fn start(options: &Options) -> Loading {
    Loading::load(testing::with_text(&shape()), options, |_| ControlFlow::Continue(()))
}

fn finish(loading: &mut Loading, mut between_polls: impl FnMut()) -> Result<Model> {
    loop {
        if let Some(model) = loading.poll(FRAME)? {
            return Ok(model);
        }
        between_polls();
        std::thread::sleep(FRAME);
    }
}

#[test]
fn it_submits_to_the_apps_device_only_while_it_is_polled() {
    let (device, options) = adopt(BUDGET);
    let (_, queue) = options.gpus[0].adopted.clone().unwrap();
    // Submissions are numbered in order, and the number is public only as debugging text.
    let submit =
        || format!("{:?}", queue.submit([])).replace(|c: char| !c.is_ascii_digit(), "").parse::<u64>().unwrap();
    let (first, mut own) = (submit(), 0);
    let mut loading = start(&options);
    let model = finish(&mut loading, || {
        let before = submit();
        // This is what `Surface::configure` does, and requires.
        assert!(device.poll(wgpu::PollType::wait_indefinitely()).unwrap().is_queue_empty());
        std::thread::sleep(FRAME);
        assert_eq!(submit(), before + 1);
        own += 2;
    });
    assert!(submit() > first + own + 10);
    assert_eq!(loading.status(), LoadStatus::WarmingUp);
    // The model needs no more polls of its load.
    assert_eq!(generated(&model.unwrap(), &Sampling::default()), generated(&ON_CPU, &Sampling::default()));
}

#[test]
fn an_allowance_of_zero_pauses_it_and_dropping_it_cancels_it() {
    let warmed = Arc::new(Mutex::new(false));
    let flag = warmed.clone();
    let mut loading = Loading::load(testing::with_text(&shape()), &adopt(BUDGET).1, move |event| {
        *flag.lock().unwrap() |= matches!(event, LoadEvent::WarmingUp);
        ControlFlow::Continue(())
    });
    while loading.status() == LoadStatus::Preparing {
        std::thread::sleep(FRAME);
    }
    for _ in 0..100 {
        assert!(loading.poll(Duration::ZERO).unwrap().is_none());
        std::thread::sleep(FRAME);
    }
    assert!(matches!(loading.status(), LoadStatus::Reading(share) if share < 1.0), "{}", loading.status());
    drop(loading);
    // The thread has ended, and has dropped its callback.
    assert!(!Arc::into_inner(warmed).unwrap().into_inner().unwrap());
}

#[test]
fn it_warms_up_any_gpu_but_not_the_cpu() {
    for (gpus, last) in [(0, "Reading the weights: 100%"), (1, "Warming up")] {
        let mut loading = start(&options(gpus));
        assert!(finish(&mut loading, || ()).unwrap().0.tokenizer.get().is_some());
        assert_eq!(loading.status().to_string(), last);
    }
}

#[test]
fn every_poll_after_a_failure_returns_it() {
    let mut loading = Loading::open("no such file.gguf", &options(0));
    for _ in 0..2 {
        assert!(matches!(finish(&mut loading, || ()), Err(Error::Loader(_))));
    }
    let mut loading = Loading::load(testing::with_text(&shape()), &options(0), |_| ControlFlow::Break(()));
    assert!(matches!(finish(&mut loading, || ()), Err(Error::Cancelled)));
}
