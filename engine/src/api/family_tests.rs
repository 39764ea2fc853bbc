//! The families that have experts, windows, shared caches or recurrent state: the GPU against the CPU, and rewinding.

use std::ops::ControlFlow;

use onecopy_loader::gguf::Metadata;
use onecopy_loader::quant::Format;

use super::guess_tests::assert_guesses_change_nothing;
use super::scheduler_tests::{alone, assert_serves_as_alone, finish, in_frames, request};
use super::tests::{all_logits, assert_close, options, prompt};
use crate::synthetic::Shape;
use crate::{CacheType, Error, MatmulStyle, Model, Options, Pooling, Sampling, Scheduler, Session, testing};

fn in_halves(kind: &str) -> Shape {
    Shape { format: Format::F16, richer_format: Format::F16, ..Shape::small(kind) }
}

/// The model on the CPU and on the GPU, with a context of four pages, of which a window holds two.
fn load(kind: &str) -> [Model; 2] {
    [0, 1].map(|gpus| {
        let options = Options { batch: 16, context: Some(1000), ..options(gpus) };
        Model::load(testing::with_text(&in_halves(kind)), &options, |_| ControlFlow::Continue(())).unwrap()
    })
}

fn answer(session: &mut Session, prompt: &[u32], limit: usize) -> Vec<u32> {
    session.generate(prompt, &Sampling::greedy(), 300).unwrap().take(limit).map(Result::unwrap).collect()
}

/// Asserts that `session` gives the logits of a new session of `reference` that prefills everything from the start.
#[track_caller]
fn assert_continues(session: &mut Session, reference: &Model) {
    let got = session.logits(&[5, 6]).unwrap();
    assert_close(&got, &reference.session().unwrap().logits(session.tokens()).unwrap());
}

fn check(kind: &str) {
    let models = load(kind);
    let [cpu, gpu] = &models;
    let expected = all_logits(cpu, &prompt(75), 1);
    for at_once in [1, 5, 75] {
        let got = all_logits(gpu, &prompt(75), at_once);
        got.chunks(333).zip(expected.chunks(333)).for_each(|(got, expected)| assert_close(got, expected));
    }

    assert_guesses_change_nothing(gpu);

    for model in &models {
        // The generation is dropped while the GPU is a step ahead, which must leave no trace.
        let mut session = model.session().unwrap();
        answer(&mut session, &prompt(60), 30);
        assert_continues(&mut session, cpu);

        // A template rewrites the answer and the last tokens of the prompt, far behind what the state has kept.
        assert!((52..=56).contains(&session.rewind_point(56)));
        session.rewind(56).unwrap();
        assert_eq!(session.tokens(), prompt(56));
        assert_continues(&mut session, cpu);

        // The first turn is still within reach after a second, and what no checkpoint reaches is prefilled again.
        answer(&mut session, &prompt(520)[9..], 25);
        assert_eq!((session.rewind_point(52), session.rewind_point(400)), (52, 52));
        let mut fork = session.fork().unwrap();
        for len in [54, 20] {
            session.rewind(len).unwrap();
            assert_eq!(session.tokens(), prompt(len));
            assert_continues(&mut session, cpu);
        }

        // A fork is untouched by that, and has the checkpoints too, even one that is yet to be restored.
        assert_continues(&mut fork, cpu);
        fork.rewind(52).unwrap();
        assert_continues(&mut fork.fork().unwrap(), cpu);
        assert_serves_as_alone(model, cpu, in_frames);

        // Sessions at different depths, and in different pages, share a step.
        let mut other = model.session().unwrap();
        let both = model.logits(&mut [(&mut session, &[7]), (&mut other, &prompt(11))]).unwrap();
        for (got, session) in both.iter().zip([session, other]) {
            assert_close(got, &cpu.session().unwrap().logits(session.tokens()).unwrap());
        }
    }
}

#[test]
fn gemma4_with_shared_caches_and_layer_inputs() {
    check("gemma4-e");
}

#[test]
fn gemma4_with_experts() {
    check("gemma4-moe");
}

#[test]
fn qwen35_with_experts() {
    check("qwen35moe");
}

#[test]
fn gpt_oss() {
    check("gpt-oss");
}

/// The references have one set of factors at every length, since their original contexts are very long and very short.
#[test]
fn phi3_is_prefilled_again_when_its_text_outgrows_the_short_factors() {
    let load = |original: u32, gpus| {
        let set = |keys: &mut Metadata| _ = keys.set("phi3.rope.scaling.original_context_length", original);
        let file = testing::altered(&in_halves("phi3"), set, |_, _| ());
        Model::load(file, &Options { batch: 16, ..options(gpus) }, |_| ControlFlow::Continue(())).unwrap()
    };
    let (short, long) = (load(4096, 0), load(1, 0));
    let last = |model: &Model, tokens: &[u32]| model.session().unwrap().logits(tokens).unwrap();
    assert!(last(&short, &prompt(40)).iter().zip(last(&long, &prompt(40))).any(|(a, b)| (a - b).abs() > 0.1));
    let before = answer(&mut short.session().unwrap(), &prompt(36), 5);
    let after = answer(&mut long.session().unwrap(), &[&prompt(36)[..], &before].concat(), 6);

    assert_guesses_change_nothing(&load(1, 1));
    for model in [load(40, 0), load(40, 1)] {
        let mut session = model.session().unwrap();
        session.feed(&prompt(38)).unwrap();
        assert_continues(&mut session, &short);
        let mut fork = session.fork().unwrap();
        assert_continues(&mut session, &long);
        assert_continues(&mut session.fork().unwrap(), &long);
        assert_close(&model.logits(&mut [(&mut fork, &[7])]).unwrap()[0], &last(&long, fork.tokens()));
        session.rewind(30).unwrap();
        assert_continues(&mut session, &short);

        let mut session = model.session().unwrap();
        assert_eq!(answer(&mut session, &prompt(36), 11), [&before[..], &after].concat());
        assert_eq!(session.tokens(), [&prompt(36)[..], &before, &after[..5]].concat());
        let (mut scheduler, lens) = (Scheduler::new(&model, 2).unwrap(), [35, 39, 41, 20]);
        lens.iter().for_each(|&len| _ = scheduler.submit(request(&model, &prompt(len), 9)).unwrap());
        let generated = Vec::from_iter(finish(&mut scheduler, in_frames).into_iter().map(|summary| summary.written));
        assert_eq!(generated, lens.map(|len| alone(&model, &prompt(len), 9)));
        assert_close(
            &model.embed(&prompt(41), Pooling::Mean).unwrap(),
            &long.embed(&prompt(41), Pooling::Mean).unwrap(),
        );
    }
}

#[test]
fn an_infinite_embedding_row_is_an_error_wherever_its_token_is() {
    let cases = [
        ("llama", CacheType::F16, MatmulStyle::Narrow),
        ("llama", CacheType::Q8_0, MatmulStyle::Int8),
        ("gemma4-moe", CacheType::F16, MatmulStyle::Narrow),
        ("qwen35moe", CacheType::F16, MatmulStyle::Narrow),
        ("gpt-oss", CacheType::F16, MatmulStyle::Narrow),
    ];
    for ((kind, cache_type, matmul), gpus) in cases.into_iter().flat_map(|case| [(case, 0), (case, 1)]) {
        // The output matrix must not be the same tensor, or every logit of that token would give it away.
        let shape = Shape { tied: false, ..in_halves(kind) };
        let spoil = |name: &str, bytes: &mut [u8]| {
            let row = bytes.chunks_mut(2 * shape.width as usize).nth(4).filter(|_| name == "token_embd.weight");
            row.into_iter().flat_map(|row| row.as_chunks_mut().0).for_each(|half| *half = 0x7c00_u16.to_le_bytes());
        };
        let options = Options { batch: 16, cache_type, matmul: Some(matmul), ..options(gpus) };
        let model =
            Model::load(testing::altered(&shape, |_| (), spoil), &options, |_| ControlFlow::Continue(())).unwrap();
        for (len, place) in [(3, 0), (3, 2), (20, 0), (20, 17)] {
            let mut tokens = vec![5; len];
            assert!(model.session().unwrap().logits(&tokens).is_ok(), "{kind} on {gpus} GPUs");
            tokens[place] = 4;
            let sampled = model.session().unwrap().generate(&tokens, &Sampling::default(), 1).unwrap().next().unwrap();
            for outcome in [model.session().unwrap().logits(&tokens).map(drop), sampled.map(drop)] {
                assert!(matches!(outcome, Err(Error::NonFiniteLogits)), "{kind} on {gpus} GPUs, at {place} of {len}");
            }
        }
    }
}
