//! Loads during which a kernel takes the device with it.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use super::adopted_tests::{BUDGET, adopt};
use super::tests::{ON_CPU, generated, options, shape};
use crate::gpu::{Context, Profile};
use crate::{Error, LoadEvent, Model, Options, Result, Sampling, testing};

/// Destroys the device of `lost` just before the first variant is compiled. Returns the kernels that were dropped too.
fn load(options: &Options, context: Option<Context>, lost: Option<wgpu::Device>) -> (Result<Model>, Vec<String>) {
    let (file, lost, dropped) = (testing::with_text(&shape()), Mutex::new(lost), Mutex::new(Vec::new()));
    let events = |event: LoadEvent<'_>| {
        match event {
            LoadEvent::Tuning { done: 1.., .. } => _ = lost.lock().unwrap().take().inspect(wgpu::Device::destroy),
            LoadEvent::KernelDropped { check, .. } => dropped.lock().unwrap().push(check.kernel.clone()),
            _ => {}
        }
        ControlFlow::Continue(())
    };
    let model = testing::planner_alone(file.header(), options).load_on(vec![context.map(Arc::new)], file, &events);
    (model, dropped.into_inner().unwrap())
}

#[test]
fn our_own_device_is_opened_again_and_the_load_goes_on() {
    let (folder, gpu) = (tempfile::tempdir().unwrap(), testing::gpu());
    let context = Context::open(&gpu, Profile::of(&gpu)).unwrap();
    let options = Options { tune: true, tuning_folder: Some(folder.path().into()), gpus: vec![gpu], ..options(0) };
    let device = context.device.clone();
    let (model, dropped) = load(&options, Some(context), Some(device));
    assert!(matches!(&dropped[..], [kernel] if kernel.contains("mat-vec")), "{dropped:?}");
    assert_eq!(generated(&model.unwrap(), &Sampling::default()), generated(&ON_CPU, &Sampling::default()));
}

#[test]
fn on_the_callers_device_the_next_load_goes_on_even_if_nothing_can_be_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let tuned = |options| Options { tune: true, tuning_folder: Some(file.path().join("under a file")), ..options };
    let (device, options) = adopt(BUDGET);
    let (failure, dropped) = load(&tuned(options), None, Some(device));
    assert!(matches!(failure, Err(Error::DeviceLost { .. })) && dropped.len() == 1, "{dropped:?}");
    let (model, dropped_again) = load(&tuned(adopt(BUDGET).1), None, None);
    assert_eq!((model.map(drop).ok(), dropped_again), (Some(()), dropped));
}
