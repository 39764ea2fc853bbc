//! Whole models, on the CPU, on a GPU, and split between them.

use std::ops::ControlFlow;
use std::sync::{LazyLock, Mutex};

use onecopy_loader::quant::Format;
use rayon::prelude::*;

use crate::synthetic::Shape;
use crate::{Error, LoadEvent, Model, Options, Pooling, Sampling, testing};

/// The test model is in F16, where the CPU does not round its activations, so that the two executors agree closely.
pub(super) fn shape() -> Shape {
    Shape { family: "qwen2", layers: 3, ..Shape::awkward(Format::F16, Format::F16) }
}

pub(super) fn options(gpus: usize) -> Options {
    let matmul = Some(crate::MatmulStyle::Narrow);
    Options {
        gpus: vec![testing::gpu(); gpus],
        context: Some(320),
        batch: 64,
        tune: false,
        matmul,
        ..Options::default()
    }
}

pub(super) fn load(options: &Options) -> Model {
    Model::load(testing::with_text(&shape()), options, |_| ControlFlow::Continue(())).unwrap()
}

pub(super) static ON_CPU: LazyLock<Model> = LazyLock::new(|| load(&options(0)));
pub(super) static ON_GPU: LazyLock<Model> = LazyLock::new(|| load(&options(1)));

pub(super) fn prompt(len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| (index * index * 31 + 7) % 333).collect()
}

#[track_caller]
pub(super) fn assert_close(got: &[f32], expected: &[f32]) {
    let distance: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (distance / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
    assert!(got.len() == expected.len() && error < 2e-3, "error {error}");
}

pub(super) fn all_logits(model: &Model, tokens: &[u32], at_once: usize) -> Vec<f32> {
    let (mut session, mut all) = (model.session().unwrap(), Vec::new());
    for step in tokens.chunks(at_once) {
        session.logits_from(step, 0, |logits| all.extend_from_slice(logits)).unwrap();
    }
    all
}

#[test]
fn prefill_equals_decoding_token_by_token() {
    // Past the depth at which one token's attention is split.
    let tokens = prompt(270);
    let expected = all_logits(&ON_CPU, &tokens, 1);
    for (model, at_once) in [(&ON_CPU, 270), (&ON_GPU, 1), (&ON_GPU, 5), (&ON_GPU, 270)] {
        let got = all_logits(model, &tokens, at_once);
        assert_eq!(got.len(), 270 * 333);
        got.chunks(333).zip(expected.chunks(333)).for_each(|(got, expected)| assert_close(got, expected));
    }
}

#[test]
fn sessions_in_one_step_get_what_they_would_alone() {
    for model in [&ON_CPU, &ON_GPU] {
        let prompts = [prompt(280), prompt(30)[7..].to_vec(), prompt(9)[2..].to_vec()];
        // The tokens that each leaves for the shared step: a few in all, many, then more than a batch.
        for held in [[1, 1, 3], [1, 20, 1], [120, 20, 1]] {
            let mut sessions = [0; 3].map(|_| model.session().unwrap());
            let feeds = sessions.iter_mut().zip(&prompts).zip(held).map(|((session, prompt), held)| {
                let (before, now) = prompt.split_at(prompt.len() - held);
                session.feed(before).unwrap();
                (session, now)
            });
            for (got, prompt) in model.logits(&mut feeds.collect::<Vec<_>>()).unwrap().iter().zip(&prompts) {
                assert_close(got, &ON_CPU.session().unwrap().logits(prompt).unwrap());
            }
            assert!(sessions.iter().zip(&prompts).all(|(session, prompt)| session.tokens() == prompt));
        }
    }
}

pub(super) fn generated(model: &Model, rules: &Sampling) -> Vec<u32> {
    model.session().unwrap().generate(&prompt(70), rules, 24).unwrap().collect::<Result<_, _>>().unwrap()
}

#[test]
fn a_gpu_that_runs_ahead_generates_what_the_cpu_does() {
    let penalised = Sampling { repeat_penalty: 3.0, presence_penalty: 1.0, repeat_last_n: 3, ..Sampling::greedy() };
    let all_rules = [
        Sampling::greedy(),
        penalised,
        Sampling { seed: 1, ..Sampling::default() },
        Sampling { seed: 2, ..Sampling::default() },
    ];
    let expected = all_rules.map(|rules| generated(&ON_CPU, &rules));
    assert_eq!(all_rules.map(|rules| generated(&ON_GPU, &rules)), expected);
    assert!(expected[0] != expected[1] && expected[2] != expected[3]);

    let logits = ON_CPU.session().unwrap().logits(&[prompt(70), expected[0][..23].to_vec()].concat()).unwrap();
    assert!(logits.iter().all(|&logit| logit <= logits[expected[0][23] as usize]));
}

#[test]
fn guesses_change_nothing_on_a_gpu() {
    super::guess_tests::assert_guesses_change_nothing(&ON_GPU);
}

#[test]
fn a_generation_that_is_dropped_can_be_continued() {
    let (rules, mut session) = (Sampling::default(), ON_GPU.session().unwrap());
    let mut tokens: Vec<_> = session.generate(&prompt(70), &rules, 100).unwrap().take(10).map(Result::unwrap).collect();
    assert_eq!(session.tokens(), [&prompt(70), &tokens[..9]].concat());
    tokens.extend(session.generate(&[tokens[9]], &rules, 14).unwrap().map(Result::unwrap));
    assert_eq!(tokens, generated(&ON_CPU, &rules));
}

#[test]
fn a_mask_decides_what_is_generated_from_when_it_is_set() {
    for model in [&ON_CPU, &ON_GPU] {
        let mut session = model.session().unwrap();
        let mut generation = session.generate(&prompt(70), &Sampling::default(), 6).unwrap();
        let free: Vec<_> = generation.by_ref().take(2).map(Result::unwrap).collect();
        let count = |written: &[u32], logits: &mut [f32]| {
            logits.fill(f32::NEG_INFINITY);
            logits[written.last().map_or(10, |&last| last as usize + 1)] = -5.0;
        };
        assert_eq!(generation.masked(count).map(Result::unwrap).collect::<Vec<_>>(), [10, 11, 12, 13]);
        let all = [&prompt(70), &free[..], &[10, 11, 12, 13]].concat();
        assert_close(&session.logits(&[13]).unwrap(), &ON_CPU.session().unwrap().logits(&all).unwrap());
    }
}

#[test]
fn a_cancelled_session_keeps_its_steps_and_goes_on() {
    let (mut session, tokens) = (ON_CPU.session().unwrap(), prompt(200));
    let canceller = session.canceller();
    assert!(matches!(session.logits_from(&tokens, 70, |_| canceller.cancel()), Err(Error::Cancelled)));
    assert_eq!(session.tokens(), &tokens[..128]);
    assert_eq!(session.logits(&tokens[128..]).unwrap(), ON_CPU.session().unwrap().logits(&tokens).unwrap());

    let mut generation = session.generate(&[1], &Sampling::default(), 9).unwrap();
    assert!(generation.next().unwrap().is_ok());
    std::thread::spawn(move || canceller.cancel()).join().unwrap();
    assert!(matches!(generation.collect::<Vec<_>>()[..], [Err(Error::Cancelled)]));
}

#[test]
fn threads_share_a_model() {
    let expected = generated(&ON_CPU, &Sampling::default());
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert_eq!(generated(&ON_GPU.clone(), &Sampling::default()), expected));
        }
    });
}

/// A thread of rayon's that waits takes up its pool's next job, which would wait for the lock that the thread holds.
#[test]
fn rayons_threads_share_a_model() {
    let embed = |model: &Model, token| model.embed(&[token], Pooling::Mean).unwrap();
    for (model, threads) in [(&ON_CPU, 1), (&ON_CPU, 3), (&ON_GPU, 3)] {
        let (model, pool) = (&**model, rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
        let all: Vec<_> = pool.install(|| (0..16).into_par_iter().map(|token| embed(model, token)).collect());
        (0..16).for_each(|token| assert_close(&all[token as usize], &embed(&ON_CPU, token)));
    }
}

#[test]
fn both_executors_give_the_same_embeddings() {
    for pooling in [Pooling::Mean, Pooling::First, Pooling::Last] {
        assert_close(&ON_GPU.embed(&prompt(150), pooling).unwrap(), &ON_CPU.embed(&prompt(150), pooling).unwrap());
    }
}

#[test]
fn decoding_allocates_nothing() {
    let model = load(&options(1));
    let mut session = model.session().unwrap();
    let mut generation = session.generate(&[1], &Sampling::default(), 40).unwrap();
    assert_eq!(generation.by_ref().take(3).count(), 3);
    let allocations = || {
        let report = model.runner().devices.gpus().next().unwrap().allocator_report().unwrap();
        let mut places: Vec<_> =
            report.allocations.iter().map(|allocation| (allocation.offset, allocation.size)).collect();
        places.sort_unstable();
        (model.peak_gpu_bytes(), places)
    };
    let before = allocations();
    for token in generation {
        assert!(token.is_ok() && allocations() == before);
    }
}

#[test]
fn a_model_split_across_devices_says_the_same() {
    let (file, options) = (testing::with_text(&shape()), options(2));
    let one_layer = crate::plan(file.header(), &Options { gpu_layers: Some(1), ..options.clone() }).unwrap().devices[0]
        .bytes
        .total();
    let mut planner = testing::planner_alone(file.header(), &options);
    planner.machine.gpus.iter_mut().for_each(|gpu| gpu.limit(one_layer));
    let model = planner.load(file, &|_| ControlFlow::Continue(())).unwrap();
    assert_eq!(model.plan().devices.iter().map(|device| device.layers.clone()).collect::<Vec<_>>(), [2..3, 1..2, 0..1]);
    assert_close(&all_logits(&model, &prompt(70), 70), &all_logits(&ON_CPU, &prompt(70), 70));
    assert_eq!(generated(&model, &Sampling::default()), generated(&ON_CPU, &Sampling::default()));
    assert_close(&model.embed(&prompt(70), Pooling::Mean).unwrap(), &ON_CPU.embed(&prompt(70), Pooling::Mean).unwrap());
    super::scheduler_tests::assert_serves_as_alone(&model, &ON_CPU, super::scheduler_tests::in_frames);
}

/// This is how Metal's unified memory is filled. wgpu maps lavapipe's in the same way.
#[test]
fn weights_that_wgpu_maps_say_the_same() {
    let (file, options) = (testing::with_text(&shape()), options(1));
    let mut planner = testing::planner_alone(file.header(), &options);
    planner.profiles[0].maps_weights = true;
    let model = planner.load(file, &|_| ControlFlow::Continue(())).unwrap();
    assert_eq!(generated(&model, &Sampling::default()), generated(&ON_CPU, &Sampling::default()));
    assert_eq!(model.plan().devices[0].bytes.total(), model.peak_gpu_bytes() + crate::gpu::FIXED_BYTES);
}

#[test]
fn the_plan_is_what_is_allocated() {
    let model = load(&options(1));
    let planned = model.plan().devices[0].bytes;
    assert_eq!(planned.total(), model.peak_gpu_bytes() + crate::gpu::FIXED_BYTES);
    let sessions = [(); 3].map(|()| model.session().unwrap());
    assert_eq!(model.gpu_bytes(), planned.total() + 2 * planned.cache);
    drop(sessions);
    assert_eq!(model.gpu_bytes(), planned.total());
    let mut session = model.session().unwrap();
    session.feed(&prompt(9)).unwrap();
    session.fork().unwrap().feed(&[1]).unwrap();
    assert_eq!(model.gpu_bytes(), planned.total());
}

#[test]
fn a_pool_that_outgrows_a_binding_is_cut_anew_and_keeps_its_pages() {
    let (file, options) = (testing::with_text(&Shape { layers: 1, heads: 3, kv_heads: 3, ..shape() }), options(1));
    let mut planner = testing::planner_alone(file.header(), &options);
    // One head has 96 KiB of keys for each session, so the three are in one piece, then in two, and then in three.
    planner.profiles[0].max_binding = 600 << 10;
    // The partial results of more splits would not fit such a binding.
    planner.profiles[0].compute_units = 1;
    let model = planner.load(file, &|_| ControlFlow::Continue(())).unwrap();
    let mut first = model.session().unwrap();
    let expected = first.logits(&prompt(300)).unwrap();
    let mut others = Vec::new();
    for _ in 0..5 {
        others.push(model.session().unwrap());
        first.rewind(299).unwrap();
        assert_close(&first.logits(&prompt(300)[299..]).unwrap(), &expected);
    }
    assert!(matches!(model.session(), Err(Error::DoesNotFit(_))));
    drop(others);
    first.rewind(299).unwrap();
    assert_close(&first.logits(&prompt(300)[299..]).unwrap(), &expected);
}

#[test]
fn a_refused_allocation_leads_to_a_smaller_plan() {
    let shape = Shape { layers: 6, vocabulary: 333, hidden: 16_384, ..shape() };
    let (file, mut options) = (shape.build().unwrap(), Options { batch: 8, ..options(1) });
    let promised = testing::planner_alone(file.header(), &options).machine;
    // The planner is promised all of the device, which then grants four layers' worth.
    let heaps = &mut options.gpus[0].info.heaps;
    heaps.iter_mut().for_each(|heap| (heap.free, heap.dedicated) = (0, 0));
    let first = options.gpus[0].info.usable_heaps()[0];
    options.gpus[0].info.heaps[first].free = 75 << 20;
    let mut planner = testing::planner_alone(file.header(), &options);
    planner.machine = promised;

    let told = Mutex::new(Vec::new());
    let model = planner.load(file, &|event| {
        match event {
            LoadEvent::Planned(plan) => told.lock().unwrap().push(plan.devices[0].layers.len()),
            LoadEvent::Refused { .. } => told.lock().unwrap().push(0),
            _ => {}
        }
        ControlFlow::Continue(())
    });
    assert!(model.unwrap().plan().overflow.is_some());
    let told = told.into_inner().unwrap();
    assert!(matches!(told[..], [6, 0, 2..=4]), "{told:?}");
}

#[test]
fn misuse_is_an_error_and_changes_nothing() {
    for model in [&ON_CPU, &ON_GPU] {
        let mut session = model.session().unwrap();
        assert!(matches!(session.feed(&[]), Err(Error::EmptyPrompt)));
        assert!(matches!(session.logits(&[1, 333]), Err(Error::NoSuchToken { token: 333, vocabulary: 333 })));
        assert!(matches!(session.feed(&prompt(321)), Err(Error::ContextFull { needed: 321, context: 320 })));
        assert!(matches!(model.logits(&mut [(&mut session, &[])]), Err(Error::EmptyPrompt)));
        assert!(session.tokens().is_empty());

        let results: Vec<_> = session.generate(&prompt(318), &Sampling::greedy(), 9).unwrap().collect();
        assert!(
            matches!(results[..], [Ok(_), Ok(_), Ok(_), Err(Error::ContextFull { needed: 321, .. })]),
            "{results:?}"
        );
    }
    assert!(ON_CPU.logits(&mut [(&mut ON_GPU.session().unwrap(), &[1])]).is_err());
}

#[test]
fn a_load_can_be_cancelled_and_counts_every_byte() {
    let last = Mutex::new((0, 1));
    let follow = |event: LoadEvent<'_>| {
        if let LoadEvent::Progress { done, total } = event {
            let mut last = last.lock().unwrap();
            *last = (done.max(last.0), total);
        }
        ControlFlow::Continue(())
    };
    let untied = Shape { tied: false, ..shape() };
    for gpus in [0, 1] {
        Model::load(untied.build().unwrap(), &options(gpus), follow).unwrap();
        let (done, total) = *last.lock().unwrap();
        assert_eq!(done, total);
        let cancel = |event: LoadEvent<'_>| {
            if let LoadEvent::Progress { .. } = event { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        assert!(matches!(Model::load(untied.build().unwrap(), &options(gpus), cancel), Err(Error::Cancelled)));
    }
}
