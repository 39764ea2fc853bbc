//! Real drafters on real models, against plain decoding.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::tests::{assert_close, options, prompt};
use crate::synthetic::{KINDS, Shape};
use crate::{Draft, EventKind, Model, Options, ReplySplitter, Request, Sampling, Scheduler, Summary, testing};

const RULES: Sampling = Sampling {
    temperature: 0.8,
    top_k: 40,
    top_p: 0.95,
    min_p: 0.05,
    repeat_penalty: 1.5,
    presence_penalty: 0.0,
    frequency_penalty: 0.1,
    repeat_last_n: 5,
    seed: 3,
};

fn load(shape: &Shape, draft: Draft, gpus: usize) -> Model {
    Model::load(testing::with_text(shape), &Options { draft, ..options(gpus) }, |_| ControlFlow::Continue(())).unwrap()
}

/// A model that drafts for itself, and so is always right.
fn twin(shape: &Shape) -> Draft {
    Draft::Model(Arc::new(testing::with_text(shape)))
}

fn request(model: &Model, prompt: Vec<u32>, limit: usize) -> Request {
    let mut request = Request::new(prompt, ReplySplitter::raw(model.tokenizer().unwrap()));
    (request.sampling, request.limit) = (RULES, limit);
    request
}

/// The summary and the answer's text. With an `allowance`, it runs in frames.
fn answer(model: &Model, request: Request, allowance: Option<Duration>) -> (Summary, String) {
    let (mut scheduler, mut text) = (Scheduler::new(model, 1).unwrap(), String::new());
    scheduler.submit(request).unwrap();
    loop {
        for event in if let Some(time) = allowance { scheduler.poll(time) } else { scheduler.step() } {
            match event.kind {
                EventKind::Text(part) => text += &part.answer,
                EventKind::Finished(summary) => return (summary, text),
                other => panic!("{other:?}"),
            }
        }
    }
}

/// Tokens that are sampled one at a time from logits, which no drafter has any part in.
fn plain(model: &Model, mut text: Vec<u32>, limit: usize) -> Vec<u32> {
    let (mut session, len) = (model.session().unwrap(), text.len());
    for _ in 0..limit {
        let mut logits = session.logits(&text[session.tokens().len()..]).unwrap();
        text.push(crate::sample::Draw::after(RULES, &text, 0).sample(&mut logits));
    }
    text.split_off(len)
}

/// `model` must draft, both waiting and in frames. The answer crosses the end of the first page. Returns its summary.
pub(super) fn assert_drafts_change_nothing(model: &Model, reference: &Model) -> Summary {
    let expected = plain(reference, prompt(240), 30);
    let [waited, in_frames] = [None, Some(Duration::from_millis(20))].map(|allowance| {
        model.clear_cache();
        answer(model, request(model, prompt(240), 30), allowance).0
    });
    for summary in [&waited, &in_frames] {
        // The answer may come to an end token.
        assert_eq!((&summary.written[..], &summary.drafts.failure), (&expected[..summary.written.len()], &None));
    }
    assert!(waited.drafts.drafted > 0 && waited.written.len() > 16, "{waited:?}");
    waited
}

#[test]
fn every_family_drafts_for_itself_with_every_token_accepted() {
    for shape in KINDS.iter().map(|kind| Shape::small(kind)) {
        let summary = assert_drafts_change_nothing(&load(&shape, twin(&shape), 0), &load(&shape, Draft::Off, 0));
        assert!(summary.drafts.accepted >= summary.written.len() / 2, "{shape:?}: {summary:?}");
    }
}

#[test]
fn a_drafter_of_another_family_is_taken_back_after_each_mistake() {
    let shape = Shape::small("qwen35");
    for other in [Shape::small("gemma3"), Shape { layers: 4, ..Shape::small("qwen35") }] {
        let summary = assert_drafts_change_nothing(&load(&shape, twin(&other), 0), &load(&shape, Draft::Off, 0));
        assert!(summary.drafts.accepted < summary.drafts.drafted);
    }
}

#[test]
fn a_small_model_shares_the_gpu() {
    let shape = super::tests::shape();
    let model = load(&shape, twin(&shape), 1);
    assert_eq!(model.plan().drafter.as_ref().unwrap().device.as_ref(), Some(&testing::gpu().info().name));
    assert!(assert_drafts_change_nothing(&model, &model).drafts.accepted > 15);
}

#[test]
fn a_small_model_makes_progress_in_any_frame_and_reads_a_long_prompt_only_for_a_long_answer() {
    let shape = Shape::small("llama");
    let options = Options { draft: twin(&shape), context: Some(1024), ..options(0) };
    let model = Model::load(testing::with_text(&shape), &options, |_| ControlFlow::Continue(())).unwrap();
    let drafts = |limit| {
        let mut request = request(&model, Vec::from_iter((0..600).map(|at| 3 + at * at / 7 % 330)), limit);
        request.mask =
            Some(Box::new(|_: &[u32], logits: &mut [f32]| logits[testing::END as usize] = f32::NEG_INFINITY));
        answer(&model, request, Some(Duration::from_nanos(1))).0.drafts.accepted
    };
    let (short, long) = (drafts(20), drafts(90));
    assert!(short < 4 && long > 10, "{short} and {long}");
}

#[test]
fn a_small_model_moves_no_layer() {
    let (shape, file) = (Shape::small("llama"), testing::with_text(&Shape::small("llama")));
    let alone = crate::plan(file.header(), &options(1)).unwrap();
    for (spill, device) in [(true, Some("CPU")), (false, None)] {
        let options = Options { draft: twin(&shape), spill, ..options(1) };
        let mut planner = testing::planner_alone(file.header(), &options);
        planner.machine.gpus[0].limit(alone.devices[0].bytes.total() + 1000);
        let plan = planner.plan().unwrap();
        assert_eq!((&plan.placement, plan.drafter.as_ref().unwrap().device.as_deref()), (&alone.placement, device));
    }
}

#[test]
fn a_generation_that_is_dropped_within_a_guess_leaves_only_what_it_yielded() {
    let shape = Shape::small("qwen35");
    let (model, reference) = (load(&shape, twin(&shape), 0), load(&shape, Draft::Off, 0));
    let text = [prompt(20), plain(&reference, prompt(20), 12)].concat();
    for yielded in 1..12 {
        let mut session = model.session().unwrap();
        session.generate(&prompt(20), &RULES, 99).unwrap().take(yielded).for_each(|token| _ = token.unwrap());
        assert_eq!(session.tokens(), &text[..19 + yielded]);
        let got = session.logits(&[5]).unwrap();
        assert_close(&got, &reference.session().unwrap().logits(session.tokens()).unwrap());
    }
}

#[test]
fn masks_and_stop_strings_see_only_accepted_tokens() {
    let shape = Shape::small("llama");
    let [drafting, reference] = [twin(&shape), Draft::Off].map(|draft| load(&shape, draft, 0));
    let masked = |model: &Model| {
        let (seen, mut request) = (Arc::new(Mutex::new(Vec::new())), request(model, prompt(20), 40));
        let log = seen.clone();
        request.mask = Some(Box::new(move |written: &[u32], logits: &mut [f32]| {
            log.lock().unwrap().push(written.to_vec());
            logits[..if written.len() % 6 == 5 { 300 } else { 3 }].fill(f32::NEG_INFINITY);
        }));
        let (summary, _) = answer(model, request, None);
        (summary.drafts.accepted, summary.written, seen.lock().unwrap().clone())
    };
    let ((accepted, written, seen), (_, expected, expected_seen)) = (masked(&drafting), masked(&reference));
    assert!(accepted > 10 && written == expected && seen == expected_seen && seen.len() == 40);

    let (_, whole) = answer(&reference, request(&reference, prompt(20), 40), None);
    let words = whole.match_indices(" w").map(|(at, _)| &whole[at..at + 3]);
    assert!(words.clone().count() >= 4, "{whole:?}");
    for stop in words.take(4) {
        let [(summary, text), (expected, expected_text)] = [&drafting, &reference].map(|model| {
            let splitter = ReplySplitter::raw(model.tokenizer().unwrap()).with_stops(&[stop.to_owned()]);
            let mut request = Request::new(prompt(20), splitter);
            (request.sampling, request.limit) = (RULES, 40);
            answer(model, request, None)
        });
        assert!((text, &summary.written) == (expected_text, &expected.written) && summary.written.len() < 40);
    }
}

#[test]
fn a_drafter_with_other_words_is_refused_and_one_with_more_padding_is_not() {
    let (shape, plan) = (Shape::small("llama"), |drafter| {
        let options = Options { draft: Draft::Model(Arc::new(drafter)), ..options(0) };
        crate::plan(testing::with_text(&Shape::small("llama")).header(), &options).map_err(|error| error.to_string())
    });
    let larger = Shape { vocabulary: shape.vocabulary + 3, ..shape };
    assert_eq!(
        plan(testing::with_text(&larger)).unwrap_err(),
        "the drafter cannot draft for this model: it has another vocabulary: token 333 is \"▁w73\" there, and no word here"
    );
    let types = [&[2, 3, 3][..], &[6; 256], &[1; 74], &[5; 3]].concat();
    plan(testing::altered(&larger, |keys| _ = keys.set("tokenizer.ggml.token_type", types.clone()), |_, _| ()))
        .unwrap();
}

#[test]
fn a_mask_begins_within_a_guess_where_the_reasoning_ends() {
    let shape = Shape::small("llama");
    let free = plain(&load(&shape, Draft::Off, 0), prompt(20), 30);
    let is_new = |&at: &usize| !free[..at].contains(&free[at]);
    for end in (8..30).filter(is_new).take(4) {
        let rename = |keys: &mut onecopy_loader::gguf::Metadata| {
            let mut tokens = Vec::from_iter(
                keys.require::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().into_iter().map(String::from),
            );
            let mut types: Vec<u32> = keys.require("tokenizer.ggml.token_type").unwrap();
            for (token, text) in [(prompt(20)[19], "<think>"), (free[end], "</think>")] {
                (tokens[token as usize], types[token as usize]) = (text.into(), 4);
            }
            keys.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", types);
        };
        let file = || testing::altered(&shape, rename, |_, _| ());
        let options = Options { draft: Draft::Model(Arc::new(file())), ..options(0) };
        let model = Model::load(file(), &options, |_| ControlFlow::Continue(())).unwrap();
        let mut request = Request::new(prompt(20), ReplySplitter::new(model.tokenizer().unwrap(), &prompt(20)));
        (request.sampling, request.limit) = (RULES, end + 6);
        request.mask = Some(Box::new(|_: &[u32], logits: &mut [f32]| logits[100] = 1e6));
        let (summary, _) = answer(&model, request, None);
        assert_eq!(summary.written, [&free[..=end], &[100; 5]].concat());
        assert!(summary.drafts.accepted > 4);
    }
}
