//! Every family under the planner: what is allocated, and what a split model computes.

use std::ops::ControlFlow;

use onecopy_loader::quant::Format;

use super::scheduler_tests::{assert_serves_as_alone, in_frames, request};
use super::stream_tests::dispatches;
use super::tests::{ON_CPU, ON_GPU, all_logits, assert_close, options, prompt};
use crate::synthetic::{KINDS, POOLED_KINDS, Shape};
use crate::{Model, Options, Scheduler, testing};

fn load(shape: &Shape, options: &Options) -> Model {
    Model::load(testing::with_text(shape), options, |_| ControlFlow::Continue(())).unwrap()
}

/// A shape in F16, where the CPU does not round its activations, so that both executors choose the same experts.
fn exact(kind: &str, layers: u32) -> Shape {
    Shape { layers, format: Format::F16, richer_format: Format::F16, ..Shape::small(kind) }
}

/// Compares them over a prefill that passes the window, and three steps of decode.
fn assert_says_what_the_cpu_does(shape: &Shape, split: &Model) {
    let [got, expected] = [split, &load(shape, &options(0))].map(|model| {
        let (mut session, mut all) = (model.session().unwrap(), Vec::new());
        let tokens = prompt(43);
        for step in [&tokens[..40]].into_iter().chain(tokens[40..].chunks(1)) {
            session.logits_from(step, 0, |logits| all.push(logits.to_vec())).unwrap();
        }
        all
    });
    assert_eq!(got.len(), 43);
    got.iter().zip(&expected).for_each(|(got, expected)| assert_close(got, expected));
}

#[test]
fn the_plan_is_what_is_allocated_for_every_family() {
    for kind in KINDS.iter().chain(POOLED_KINDS) {
        let shape = Shape::small(kind);
        for cpu_expert_layers in 0..=usize::from(shape.experts > 0) {
            let model = load(&shape, &Options { cpu_expert_layers, ..options(1) });
            let planned = model.plan().devices[0].bytes.total();
            assert_eq!(planned, model.peak_gpu_bytes() + crate::gpu::FIXED_BYTES, "{kind}, {cpu_expert_layers}");
        }
    }
}

#[test]
fn experts_on_another_gpu_and_the_cpu_change_nothing() {
    let (shape, options) = (exact("qwen35moe", 3), Options { cpu_expert_layers: 1, ..options(2) });
    let file = shape.build().unwrap();
    let one_layers_experts = crate::plan(file.header(), &Options { cpu_expert_layers: 2, ..options.clone() }).unwrap();
    let mut planner = testing::planner_alone(file.header(), &options);
    planner.machine.gpus[0].limit(one_layers_experts.devices[0].bytes.total());
    let model = planner.load(file, &|_| ControlFlow::Continue(())).unwrap();
    let parts = model.plan().devices.iter().map(|device| (device.layers.clone(), device.experts.clone()));
    assert_eq!(parts.collect::<Vec<_>>(), [(0..3, 2..3), (0..0, 1..2), (0..0, 0..1)]);
    assert_says_what_the_cpu_does(&shape, &model);
}

#[test]
fn a_split_before_the_shared_caches_changes_nothing() {
    let shape = exact("gemma4-e", 6);
    let model = load(&shape, &Options { gpu_layers: Some(4), ..options(1) });
    assert_eq!(model.plan().devices.iter().map(|device| device.layers.clone()).collect::<Vec<_>>(), [2..6, 0..2]);
    assert_says_what_the_cpu_does(&shape, &model);

    // Between any two frames, another session's step comes, with its own rows of the tables.
    let mut other = model.session().unwrap();
    assert_serves_as_alone(&model, &load(&shape, &options(0)), |scheduler| {
        other.rewind(0).and_then(|()| other.feed(&[9])).unwrap();
        in_frames(scheduler)
    });

    // Schedulers that are polled in the same frames take turns, so a short reply does not wait for a long one.
    let mut schedulers = [300, 300, 3].map(|limit| {
        let (mut scheduler, mut request) = (Scheduler::new(&model, 1).unwrap(), request(&model, &[5], limit));
        request.mask =
            Some(Box::new(|_: &[u32], logits: &mut [f32]| logits[testing::END as usize] = f32::NEG_INFINITY));
        scheduler.submit(request).unwrap();
        scheduler
    });
    let mut events = [0; 3];
    while !schedulers[2].is_idle() {
        schedulers.iter_mut().zip(&mut events).for_each(|(scheduler, events)| *events += in_frames(scheduler).len());
    }
    assert!(events.iter().all(|&events| events <= 5), "{events:?}");
}

#[test]
fn the_last_feed_forward_network_runs_only_for_the_rows_that_are_wanted() {
    let (tokens, session) = (prompt(40), || ON_GPU.session().unwrap());
    let all = dispatches(&ON_GPU, || drop(ON_GPU.embed(&tokens, crate::Pooling::Mean).unwrap()));
    assert!(dispatches(&ON_GPU, || session().feed(&tokens).unwrap()) + 2 <= all);

    // With all 40 rows wanted, none is left out.
    let expected = all_logits(&ON_CPU, &tokens, 40);
    for first in [39, 29] {
        let [on_cpu, on_gpu] = [&ON_CPU, &ON_GPU].map(|model| {
            let mut got = Vec::new();
            model.session().unwrap().logits_from(&tokens, first, |logits| got.extend_from_slice(logits)).unwrap();
            got
        });
        assert_eq!(on_cpu, expected[first * 333..]);
        assert_close(&on_gpu, &on_cpu);
    }
}

#[test]
fn a_token_reads_only_the_experts_that_it_uses() {
    let model = load(&exact("qwen3moe", 1), &options(0));
    // In halves: attention with 3 + 1 + 1 + 3 heads of 96, 3 experts of 96, and the output. The router is in f32.
    assert_eq!(model.bytes_per_token(), 160 * (2 * (8 * 96 + 3 * 3 * 96 + 333) + 4 * 10));
}
