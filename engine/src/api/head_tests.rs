//! Qwen3.5's draft block and Gemma 4's assistant, against the logits that llama.cpp gives for them.

use std::ops::ControlFlow;
use std::sync::Arc;

use serde_json::Value;

use super::draft_tests::assert_drafts_change_nothing;
use super::tests::{assert_close, options, prompt};
use crate::plan::{DrafterKind, Target};
use crate::program::{Batch, Input, Outcome, Wanted};
use crate::runtime::Runner;
use crate::schedule::Host;
use crate::schedule::draft::StepTimes;
use crate::synthetic::drafters::{Layout, gemma, qwen};
use crate::{Draft, Gguf, Model, Options, Sampling, Session, testing};

fn files(kind: &str, layout: Layout) -> (Gguf, Draft) {
    let (model, drafter) = if kind.starts_with("qwen") {
        qwen(kind, layout)
    } else {
        let (model, assistant) = gemma(kind);
        (model, Some(assistant))
    };
    let drafter = drafter.map(|bytes| Draft::Model(Arc::new(Gguf::from_bytes(bytes).unwrap())));
    (Gguf::from_bytes(model).unwrap(), drafter.unwrap_or_default())
}

fn load(kind: &str, layout: Layout, options: &Options) -> Model {
    let (file, draft) = files(kind, layout);
    Model::load(file, &Options { draft, ..options.clone() }, |_| ControlFlow::Continue(())).unwrap()
}

/// The head's logits after each of `tokens`, the first of which follows the session's.
fn head_logits(model: &Model, session: &mut Session, tokens: &[u32]) -> Vec<Vec<f32>> {
    let (state, runner) = (&mut session.state, &mut *model.runner());
    runner.block_on(|runner| model.0.pools.with_room(runner, |runner| state.prepare(4, true, runner))).unwrap();
    let (mut hidden, appends) = (state.hidden.before(state.cached()).unwrap().to_vec(), runner.has_head_with_cache());
    let step = |(step, &token): (usize, &u32)| {
        let input = Input::Paired { tokens: vec![token], hidden: hidden.clone(), appends };
        let position = if appends { state.cached() + step } else { state.cached() - 1 };
        let ticket = runner.submit(Batch::of(state.describe_for_head(position, input, Wanted::Logits(1)))).unwrap();
        let mut outcomes = Vec::new();
        runner.block_on(|runner| runner.poll(&ticket, &mut |_, outcome| outcomes.push(outcome.unwrap()))).unwrap();
        let [Outcome::Logits(logits), Outcome::Hidden(next)] = &outcomes[..] else { panic!("{outcomes:?}") };
        hidden.clone_from(next);
        logits.clone()
    };
    tokens.iter().enumerate().map(step).collect()
}

fn assert_logits_match(kind: &str, model: &Model) {
    let recorded: Value = serde_json::from_str(include_str!("../synthetic/drafters.json")).unwrap();
    let ids = |key| serde_json::from_value::<Vec<u32>>(recorded[key].clone()).unwrap();
    let (text, mut session) = ([ids("prompt"), ids("drafts")].concat(), model.session().unwrap());
    let (read, drafted) = text.split_at(ids("prompt").len() - 1);
    session.feed(&read[..3]).unwrap();
    session.logits(&read[3..]).unwrap();
    let expected = serde_json::from_value::<Vec<Vec<f32>>>(recorded[format!("{kind} in llama.cpp")].clone()).unwrap();
    let stride = recorded["stride"].as_u64().unwrap() as usize;
    let kept =
        head_logits(model, &mut session, drafted).into_iter().flat_map(|logits| logits.into_iter().step_by(stride));
    assert_close(&Vec::from_iter(kept), &expected.concat());
}

/// Steps that are queued ahead, and guesses that are right, wrong and dropped half way, all leave the head as a prefill does.
fn assert_head_keeps_up(model: &Model) {
    let (mut session, mut text) = (model.session().unwrap(), prompt(230));
    text.extend(session.generate(&text, &Sampling::default(), 30).unwrap().map(Result::unwrap));
    let copy = |written: &[u32], logits: &mut [f32]| logits[text[written.len() + written.len() / 20] as usize] = 1e6;
    let copying = session.generate(&text[text.len() - 1..], &Sampling::greedy(), 50).unwrap().masked(copy);
    copying.take(40).for_each(|token| _ = token.unwrap());
    assert!(session.state.is_within_a_guess());
    // This one's cache is filled in one batch with another's.
    let [mut other, mut fresh] = [(); 2].map(|()| model.session().unwrap());
    model.logits(&mut [(&mut other, &[7, 8, 9]), (&mut fresh, session.tokens())]).unwrap();
    let [got, expected] = [&mut session, &mut fresh].map(|session| head_logits(model, session, &[5, 6]).concat());
    assert_close(&got, &expected);
}

#[test]
fn every_head_in_every_layout_on_the_cpu() {
    let qwens = ["qwen35", "qwen35moe"]
        .map(|kind| [Layout::Inside, Layout::Beside, Layout::Ollama].map(|layout| (kind, layout)));
    for (kind, layout) in qwens.into_iter().flatten().chain(["gemma4", "gemma4-e"].map(|kind| (kind, Layout::Beside))) {
        let model = load(kind, layout, &options(0));
        assert_logits_match(kind, &model);
        assert_head_keeps_up(&model);
        let reference = Model::load(files(kind, layout).0, &Options { draft: Draft::Off, ..options(0) }, |_| {
            ControlFlow::Continue(())
        });
        assert_drafts_change_nothing(&model, &reference.unwrap());
    }
}

/// The load checks the head's kernels too.
fn check_on_a_gpu(kind: &str) {
    let model = load(kind, Layout::Beside, &Options { tune: true, ..options(1) });
    *model.step_times() = StepTimes::new(false);
    model.warm_up().unwrap();
    assert_logits_match(kind, &model);
    assert_head_keeps_up(&model);
    assert_drafts_change_nothing(&model, &model);
}

#[test]
fn qwens_block_on_a_gpu() {
    check_on_a_gpu("qwen35");
}

#[test]
fn gemmas_assistant_on_a_gpu() {
    check_on_a_gpu("gemma4");
}

#[test]
fn a_head_shares_the_output_matrix_and_takes_only_the_room_that_is_left() {
    let plan = |draft: Option<Draft>, room: u64, gpu_layers: Option<usize>| {
        let (file, own) = files("qwen35", Layout::Beside);
        let options = Options { draft: draft.unwrap_or(own), gpu_layers, ..options(1) };
        let mut planner = testing::planner_alone(file.header(), &options);
        planner.machine.gpus[0].limit(room);
        (planner.plan().unwrap(), planner.load(file, &|_| ControlFlow::Continue(())).unwrap())
    };
    let ((without, _), (with, model)) = (plan(Some(Draft::Off), u64::MAX, None), plan(None, u64::MAX, None));
    let (needed, drafter) = (without.devices[0].bytes, with.drafter.unwrap());
    let added = with.devices[0].bytes.weights - needed.weights;
    // Padding adds 15%, and a second output matrix would add 17% more.
    assert!(drafter.kind == DrafterKind::Block && added < drafter.bytes * 6 / 5, "{added}, {drafter:?}");
    assert_eq!(model.gpu_bytes(), with.devices[0].bytes.total());

    let (split, _) = plan(Some(Draft::Off), u64::MAX, Some(1));
    let (crowded, model) = plan(None, split.devices[0].bytes.total() + (64 << 10), Some(1));
    let (own, heads) = crowded.placement.targets.split_at(split.placement.targets.len());
    assert_eq!((own, heads[1], heads[4]), (&split.placement.targets[..], Target::Cpu, Target::Gpu(0)));
    assert_logits_match("qwen35", &model);

    let (bare, _) = plan(None, needed.total() + (64 << 10), None);
    assert_eq!(bare.placement, without.placement);
    assert_eq!(bare.drafter.unwrap().left_out.unwrap(), "there is no room for it beside the model");
}

#[test]
fn a_head_for_another_model_is_refused() {
    let narrow =
        testing::with_text(&crate::synthetic::Shape { width: 128, ..crate::synthetic::Shape::small("gemma4") });
    for (file, drafters_kind, words) in [
        (files("qwen35", Layout::Beside).0, "gemma4", "it is for a gemma4 model, and this one is \"qwen35\""),
        (files("qwen35", Layout::Beside).0, "qwen35moe", "it is for a qwen35moe model"),
        (narrow, "gemma4", "it is for a model of width 160, and this one has 128"),
    ] {
        let options = Options { draft: files(drafters_kind, Layout::Beside).1, ..options(0) };
        let refusal = crate::plan(file.header(), &options).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}
