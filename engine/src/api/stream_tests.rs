//! Layers that the CPU holds and a GPU prefills, against the same model on one device.

use std::ops::ControlFlow;
use std::time::Duration;

use onecopy_loader::quant::Format;

use super::adopted_tests::{BUDGET, adopt};
use super::guess_tests::verify;
use super::scheduler_tests::{assert_serves_as_alone, in_frames, request};
use super::tests::{ON_CPU, all_logits, assert_close, options, prompt, shape};
use crate::synthetic::Shape;
use crate::{CacheType, Error, LoadEvent, Model, Options, Scheduler, Session, testing};

fn load(shape: &Shape, options: &Options) -> Model {
    Model::load(testing::with_text(shape), options, |_| ControlFlow::Continue(())).unwrap()
}

/// In F16 the CPU does not round its activations, so that both executors choose the same experts.
fn in_halves(kind: &str, layers: u32) -> Shape {
    Shape { layers, format: Format::F16, richer_format: Format::F16, ..Shape::small(kind) }
}

/// Dense stages are streamed from 9 tokens on, and 3 of 10 experts from 14. A context has four pages.
fn streaming(gpu_layers: usize) -> Options {
    Options { gpu_layers: Some(gpu_layers), stream_tokens: Some(4), context: Some(1000), ..options(1) }
}

/// The dispatches of the layers and the output in `work`.
pub(super) fn dispatches(model: &Model, work: impl FnOnce()) -> u64 {
    let work = || {
        work();
        Ok(())
    };
    let times = model.profile(work).unwrap().into_iter();
    times.filter(|time| !time.kernel.starts_with("embed")).map(|time| time.dispatches).sum()
}

fn dispatches_for(model: &Model, tokens: usize) -> u64 {
    dispatches(model, || drop(all_logits(model, &prompt(tokens), tokens)))
}

#[track_caller]
fn assert_rows_close(got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len());
    got.chunks(333).zip(expected.chunks(333)).for_each(|(got, expected)| assert_close(got, expected));
}

/// Steps that are streamed and steps that are not take turns, so each reads pages that the other wrote. They go past two
/// pages, and so past the first that a window lets go of.
fn logits_in_turns(model: &Model) -> Vec<f32> {
    let (mut session, mut all, tokens) = (model.session().unwrap(), Vec::new(), prompt(600));
    for len in [40, 1, 3, 11, 190, 1, 64, 2, 250, 1, 30, 1] {
        let step = &tokens[session.tokens().len()..][..len];
        session.logits_from(step, len.saturating_sub(12), |logits| all.extend_from_slice(logits)).unwrap();
    }
    all
}

fn check(kind: &str, layers: u32, options: Options) -> [Model; 2] {
    let shape = in_halves(kind, layers);
    let on_cpu = Options { gpus: Vec::new(), gpu_layers: None, ..options.clone() };
    let [model, cpu] = [options, on_cpu].map(|options| load(&shape, &options));
    assert!(model.plan().streaming.is_some() && cpu.plan().streaming.is_none());
    assert_eq!(model.plan().devices[0].bytes.total(), model.gpu_bytes());
    assert_rows_close(&logits_in_turns(&model), &logits_in_turns(&cpu));

    // Sequences at different depths share a batch, and two of them a page.
    let shared = |model: &Model| {
        let mut sessions = [(); 2].map(|()| model.session().unwrap());
        sessions[0].feed(&prompt(30)).unwrap();
        let (mut fork, [first, second]) = (sessions[0].fork().unwrap(), &mut sessions);
        let feeds = &mut [(first, &prompt(29)[9..]), (&mut fork, &[7]), (second, &prompt(25))];
        let prefilled = model.logits(feeds).unwrap().concat();
        [prefilled, feeds.iter_mut().flat_map(|(session, _)| session.logits(&[5]).unwrap()).collect()].concat()
    };
    assert_rows_close(&shared(&model), &shared(&cpu));
    assert_serves_as_alone(&model, &cpu, Scheduler::step);
    assert_serves_as_alone(&model, &cpu, in_frames);
    [model, cpu]
}

#[test]
fn dense_layers() {
    let [model, _] = check("qwen2", 3, streaming(1));
    let whole = load(&in_halves("qwen2", 3), &streaming(3));
    assert_eq!(whole.plan().streaming, None);
    assert_eq!(dispatches_for(&model, 9), dispatches_for(&whole, 9));
    assert!(dispatches_for(&model, 8) < dispatches_for(&whole, 8));

    // The ring has room for four pages, so with six the CPU attends, and the GPU still has the feed-forward networks.
    let deep = |model: &Model| {
        let (mut sessions, mut logits) = ([(); 2].map(|()| model.session().unwrap()), Vec::new());
        sessions.iter_mut().for_each(|session| session.feed(&prompt(520)).unwrap());
        let [first, second]: &mut [Session; 2] = &mut sessions;
        let step = || logits = model.logits(&mut [(first, &prompt(20)), (second, &prompt(9))]).unwrap().concat();
        (dispatches(model, step), logits)
    };
    let [(fewer, got), (all, expected)] = [&model, &whole].map(deep);
    assert!(all / 2 < fewer && fewer < all, "{fewer} of {all}");
    assert_rows_close(&got, &expected);
}

/// The CPU would round these formats' inputs, so the reference is the whole model on the GPU.
#[test]
fn codebooks_travel_with_their_matrices_and_experts() {
    let dense = Shape { layers: 2, ..Shape::awkward(Format::IQ2_XS, Format::IQ3_S) };
    let shape = Shape { family: "qwen3moe", experts: 4, used_experts: 2, expert_hidden: 256, ..dense };
    let [streamed, whole] = [1, 2].map(|gpu_layers| load(&shape, &streaming(gpu_layers)));
    assert!(streamed.plan().streaming.is_some() && whole.plan().streaming.is_none());
    let [got, expected] = [streamed, whole].map(|model| all_logits(&model, &prompt(20), 20));
    assert_rows_close(&got, &expected);
}

#[test]
fn windows_sinks_and_experts_with_biases() {
    check("gpt-oss", 3, streaming(1));
}

#[test]
fn latent_keys_and_a_router_with_groups() {
    check("deepseek2", 3, streaming(1));
}

#[test]
fn shared_caches_and_layer_inputs() {
    // The first two layers are on the CPU, and read tables that stay in the file.
    check("gemma4-e", 6, streaming(4));
}

#[test]
fn recurrent_state_and_experts_whose_attention_is_on_the_gpu() {
    let [model, cpu] = check("qwen35moe", 4, Options { cpu_expert_layers: 4, ..streaming(2) });
    let streaming = model.plan().streaming.unwrap();
    assert_eq!((streaming.layer_tokens, streaming.expert_tokens), (Some(9), Some(14)));
    // A prompt after a guess folds in the inputs that the CPU kept.
    let [got, expected] = [&model, &cpu].map(|model| {
        let mut session = model.session().unwrap();
        session.feed(&prompt(20)).unwrap();
        verify(&mut session, &[3, 4, 5, 6], Default::default());
        session.state.commit(&[3, 4, 5]);
        session.logits(&prompt(20)).unwrap()
    });
    assert_close(&got, &expected);
}

#[test]
fn a_q8_0_cache_with_several_heads_or_of_latent_keys() {
    // No layer has experts, whose choice the cache's rounding could change.
    let shapes =
        [Shape { heads: 4, kv_heads: 2, ..in_halves("qwen3", 2) }, Shape { period: 3, ..in_halves("deepseek2", 2) }];
    let [got, expected] = [1, 2].map(|layers| {
        let options = Options { cache_type: CacheType::Q8_0, ..streaming(layers) };
        shapes.each_ref().map(|shape| logits_in_turns(&load(shape, &options))).concat()
    });
    // The executors' keys differ in their last digits, so a few round to another byte.
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
    for (got, expected) in got.chunks(333).zip(expected.chunks(333)) {
        let error = squares(&mut got.iter().zip(expected).map(|(a, b)| a - b)) / squares(&mut expected.iter().copied());
        assert!(error.sqrt() < 1e-2, "error {}", error.sqrt());
    }
}

/// The CPU would round the activations of these formats to bytes, and be out by far more than is allowed here.
#[test]
fn quantized_matrices_in_many_pieces_pass_the_first_use_check_and_give_what_resident_ones_do() {
    let dense = Shape::awkward(Format::Q4_K, Format::Q6_K);
    let shape = Shape { family: "qwen3moe", experts: 32, used_experts: 2, expert_hidden: 256, layers: 2, ..dense };
    let [model, whole] = [1, 2].map(|layers| {
        let options = Options { tune: layers == 1, stream_tokens: Some(1), ..streaming(layers) };
        let file = shape.build().unwrap();
        let mut planner = testing::planner_alone(file.header(), &options);
        (planner.profiles[0].max_binding, planner.profiles[0].max_buffer) = (1 << 20, 1 << 20);
        let events = |event: LoadEvent<'_>| {
            assert!(!matches!(event, LoadEvent::KernelDropped { .. }), "{event:?}");
            ControlFlow::Continue(())
        };
        planner.load(file, &events).unwrap()
    });
    // Sixteen tokens leave some experts out, and the window then has others' weights in their place.
    for (tokens, at_once) in [(48, 16), (128, 64)] {
        let [got, expected] = [&model, &whole].map(|model| all_logits(model, &prompt(tokens), at_once));
        assert_rows_close(&got, &expected);
    }
}

#[test]
fn a_software_device_streams_only_if_asked_and_a_full_one_never() {
    let file = shape().build().unwrap();
    let plan = |software, stream_tokens, room| {
        let options = Options { stream_tokens, ..streaming(1) };
        let mut planner = testing::planner_alone(file.header(), &options);
        planner.profiles[0].software = software;
        planner.machine.gpus[0].limit(room);
        planner.plan().unwrap()
    };
    let [plain, streamed] = [true, false].map(|software| plan(software, None, u64::MAX));
    assert_eq!((plain.streaming, streamed.streaming.unwrap().layer_tokens), (None, Some(16)));
    let [without, with] = [&plain, &streamed].map(|plan| plan.devices[0].bytes.total());
    assert_eq!(with - without, streamed.streaming.unwrap().ring_bytes);
    assert!(plan(false, None, with).streaming.is_some());
    for never in [plan(false, None, without), plan(false, Some(65), with), plan(false, Some(usize::MAX), with)] {
        assert_eq!((never.streaming, never.devices[0].bytes.total()), (None, without));
    }
}

#[test]
fn on_the_callers_device_a_stream_can_be_cancelled_and_lost() {
    let (device, options) = adopt(BUDGET);
    let model = load(&shape(), &Options { gpus: options.gpus, ..streaming(1) });
    assert!(model.plan().streaming.is_some() && model.gpu_bytes() <= BUDGET);
    let mut scheduler = Scheduler::new(&model, 1).unwrap();
    // With so little time a frame does one task, and a batch has dozens.
    let mut begin = |frames| {
        let id = scheduler.submit(request(&model, &prompt(200)[frames..], 1)).unwrap();
        (0..frames).for_each(|_| assert!(scheduler.poll(Duration::from_nanos(1)).is_empty()));
        scheduler.cancel(id);
    };
    for frames in [1, 3, 8] {
        begin(frames);
        let [got, expected] = [&model, &ON_CPU].map(|model| all_logits(model, &prompt(40), 40));
        assert_rows_close(&got, &expected);
    }
    let mut session = model.session().unwrap();
    begin(4);
    device.destroy();
    assert!(matches!(session.logits(&prompt(40)), Err(Error::DeviceLost { .. })));
}
