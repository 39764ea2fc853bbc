//! The clock decides where a prompt is cut, and so must not change a bit of its results.

use std::ops::ControlFlow;

use super::tests::{options, prompt};
use crate::gpu::Profile;
use crate::program::{Arithmetic, Input, Outcome, Wanted};
use crate::runtime::Runner;
use crate::schedule::{Feed, cut, submit};
use crate::synthetic::Shape;
use crate::{MatmulStyle, Model, Options, testing};

/// The last logits of a prompt of 450 tokens, and the number of steps, when each step may take the next of `paces`.
fn prefill(model: &Model, paces: &[usize]) -> (Vec<Outcome>, usize) {
    let (mut session, tokens, mut paces) = (model.session().unwrap(), prompt(450), paces.iter().cycle());
    let (runner, state) = (&mut *model.runner(), &mut session.state);
    let (mut outcomes, mut at, mut steps) = (Vec::new(), 0, 0);
    while at < tokens.len() {
        let unfed = at..tokens.len();
        let (counts, arithmetic) =
            cut(runner, std::slice::from_ref(&unfed), *paces.next().unwrap(), Arithmetic::Matmul).unwrap();
        let input = Input::Tokens(tokens[at..at + counts[0]].to_vec());
        (at, steps) = (at + counts[0], steps + 1);
        let wanted = if at == tokens.len() { Wanted::Logits(1) } else { Wanted::Nothing };
        let ticket = runner.block_on(|runner| {
            let feed = Feed { state, input: input.clone(), wanted: wanted.clone(), is_tentative: false };
            submit(runner, vec![feed], arithmetic)
        });
        let ticket = ticket.unwrap();
        runner.block_on(|runner| runner.poll(&ticket, &mut |_, outcome| outcomes.push(outcome.unwrap()))).unwrap();
    }
    (outcomes, steps)
}

#[test]
fn a_prompt_has_the_same_logits_however_it_is_cut() {
    let has_matrices = Profile::of(&testing::gpu()).cooperative.is_some();
    let matmul = Some(if has_matrices { MatmulStyle::Cooperative } else { MatmulStyle::Narrow });
    let options = Options { context: Some(512), batch: 320, matmul, ..options(1) };
    // Groups of three heads leave tiles of queries that end within a token, and the second layer has a window.
    let shape = Shape { heads: 3, kv_heads: 1, layers: 2, window: 150, ..Shape::small("gpt-oss") };
    let model = Model::load(testing::with_text(&shape), &options, |_| ControlFlow::Continue(())).unwrap();
    let [(whole, few), (chopped, many), (uneven, _)] =
        [&[512][..], &[32], &[200, 64]].map(|paces| prefill(&model, paces));
    assert!(whole.len() == 1 && few < many, "{few} and {many} steps");
    assert!(whole == chopped && whole == uneven);
}
