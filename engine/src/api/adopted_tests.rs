//! A model on the caller's device, which has no features and wgpu's default limits.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::scheduler_tests::{assert_serves_as_alone, in_frames};
use super::tests::{ON_CPU, generated, load, options, shape};
use crate::device::Gpu;
use crate::gpu::device::opened::open_as_an_app;
use crate::{Error, LoadEvent, Message, Model, Options, Sampling, testing};

pub const BUDGET: u64 = 48 << 20;

pub fn adopt(budget: u64) -> (wgpu::Device, Options) {
    let adapter = testing::gpu().adapter;
    let (device, queue) = open_as_an_app(&adapter);
    // wgpu frees some of its own buffers only after a first submission.
    queue.submit([]);
    let gpus = vec![Gpu::adopt(&adapter, &device, &queue, budget).unwrap()];
    (device, Options { gpus, ..options(0) })
}

fn allocated(device: &wgpu::Device) -> u64 {
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    device.generate_allocator_report().unwrap().total_allocated_bytes
}

#[test]
fn it_keeps_to_its_budget_frees_all_and_leaves_the_handlers_alone() {
    let (device, options) = adopt(BUDGET);
    let told = Arc::new(Mutex::new(Vec::new()));
    let (errors, losses) = (told.clone(), told.clone());
    device.on_uncaptured_error(Arc::new(move |_| errors.lock().unwrap().push("error")));
    device.set_device_lost_callback(move |_, _| losses.lock().unwrap().push("lost"));
    let before = allocated(&device);

    let model = load(&options);
    assert_eq!(generated(&model, &Sampling::default()), generated(&ON_CPU, &Sampling::default()));
    assert_serves_as_alone(&model, &ON_CPU, in_frames);
    let sessions: Vec<_> = std::iter::from_fn(|| model.session().ok()).take(1000).collect();
    assert!(matches!(model.session(), Err(Error::DoesNotFit(_))) && sessions.len() > 2);
    assert!(allocated(&device) - before <= BUDGET);
    drop(sessions);

    // The model is dropped with work in flight, and more that is queued.
    let mut chat = model.chat().unwrap();
    chat.send(Message::user("x".repeat(100))).unwrap();
    chat.poll(Duration::from_micros(300)).unwrap();
    drop((chat, model));
    assert_eq!(allocated(&device), before);

    // A load that is cancelled at its very end frees all too.
    let cancel = |event: LoadEvent<'_>| match event {
        LoadEvent::WarmingUp => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    assert!(matches!(Model::load(testing::with_text(&shape()), &options, cancel), Err(Error::Cancelled)));
    assert_eq!(allocated(&device), before);

    let model = load(&options);
    let (mut chat, mut session) = (model.chat().unwrap(), model.session().unwrap());
    chat.send(Message::user("x".repeat(100))).unwrap();
    chat.poll(Duration::from_micros(300)).unwrap();
    device.destroy();
    let failure = std::iter::repeat_with(|| chat.poll(Duration::from_micros(300))).find_map(Result::err).unwrap();
    assert!(matches!(failure, Error::DeviceLost { .. }) && !chat.is_writing(), "{failure}");
    assert!(matches!(session.logits(&[1]), Err(Error::DeviceLost { .. })));
    assert!(matches!(session.fork().unwrap().feed(&[1]), Err(Error::DeviceLost { .. })));
    assert!(matches!(Model::load(testing::with_text(&shape()), &options, cancel), Err(Error::DeviceLost { .. })));
    let _ = device.poll(wgpu::PollType::wait_indefinitely());
    assert_eq!(*told.lock().unwrap(), ["lost"]);
}

#[test]
fn what_the_budget_cannot_hold_goes_to_the_cpu_or_is_refused() {
    let file = shape().build().unwrap();
    let layers_on_gpu = |budget, spill| {
        let plan = crate::plan(file.header(), &Options { spill, ..adopt(budget).1 })?;
        Ok(plan.devices.iter().filter(|device| device.index.is_some()).map(|device| device.layers.len()).sum::<usize>())
    };
    assert_eq!([BUDGET, 1 << 20].map(|budget| layers_on_gpu(budget, true).unwrap()), [3, 0]);
    assert!(matches!(layers_on_gpu(1 << 20, false), Err(Error::DoesNotFit(_))));
}
