use onecopy_loader::quant::Format;

use super::*;
use crate::cpu::exact::{activate, dot, relative_error};
use crate::cpu::fixture::{Fixture, widened};
use crate::cpu::tests::{bits, guarded};

const TOKENS: usize = 11;

struct Case {
    fixture: Fixture,
    experts: Experts,
    loaded: LoadedExperts,
    input: Vec<f32>,
    scores: Vec<f32>,
}

impl Case {
    /// `extras` are biases and scales. The gate and the up matrix are one tensor.
    fn new(sizes: [usize; 4], [first, last]: [Format; 2], activation: Activation, extras: bool) -> Self {
        let ([count, used, width, hidden], mut fixture) = (sizes, Fixture::new());
        let [gate, up] = fixture.linear(first, [2 * count * hidden, width], extras).split([hidden; 2]);
        let down = fixture.linear(last, [count * width, hidden], extras);
        let scales = extras.then(|| fixture.vector(count, [0.5, 2.0]));
        let experts =
            Experts { count, used, router: Router::PLAIN, choice_bias: None, gate, up, down, activation, scales };
        let loaded = LoadedExperts::load(&experts, &fixture.reader()).unwrap();
        let input = fixture.floats(TOKENS * width);
        // Few enough different scores that many tie, and so large that their exponentials overflow.
        let mut scores: Vec<_> =
            fixture.floats(TOKENS * count).iter().map(|x| (x * 3.0).round() / 2.0 + 200.0).collect();
        // Every token chooses the last expert.
        scores.iter_mut().skip(count - 1).step_by(count).for_each(|score| *score = 202.0);
        Self { fixture, experts, loaded, input, scores }
    }

    fn run(&self, backend: Backend, batch: usize) -> Vec<f32> {
        let Sizes { count, width, .. } = self.loaded.sizes;
        let mut workspace = vec![f32::NAN; self.loaded.sizes.workspace_bytes(batch) as usize / 4];
        let step = |(input, scores): (&[f32], _)| {
            guarded(input.len(), |output| self.loaded.run(backend, input, scores, &mut workspace, output))
        };
        self.input.chunks(batch * width).zip(self.scores.chunks(batch * count)).flat_map(step).collect()
    }

    fn exact(&self) -> Vec<f64> {
        let Experts { count, used, ref gate, ref up, ref down, activation, ref scales, .. } = self.experts;
        let [gate, up, down] = [gate, up, down].map(|linear| {
            let (weights, each) = (self.fixture.weights(&linear.matrix), linear.matrix.rows / count);
            let bias = linear.bias.as_ref().map_or(vec![0.0; linear.matrix.rows], |bias| self.fixture.values(bias));
            move |expert: usize, x: &[f64]| {
                let row = |row: usize| dot(&weights[row * x.len()..][..x.len()], x) + bias[row];
                (expert * each..(expert + 1) * each).map(row).collect::<Vec<_>>()
            }
        });
        let scales = scales.as_ref().map_or(vec![1.0; count], |scales| self.fixture.values(scales));
        let token = |(x, scores): (&[f64], &[f64])| {
            let mut order: Vec<_> = (0..count).collect();
            order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let total: f64 = order[..used].iter().map(|&expert| scores[expert].exp()).sum();
            let mut output = vec![0.0; x.len()];
            for &expert in &order[..used] {
                let pairs = gate(expert, x).into_iter().zip(up(expert, x));
                let hidden: Vec<_> = pairs.map(|(g, u)| activate(activation, g, u)).collect();
                let weight = scores[expert].exp() / total * scales[expert];
                output.iter_mut().zip(down(expert, &hidden)).for_each(|(sum, y)| *sum += weight * y);
            }
            output
        };
        let (input, scores) = (widened(&self.input), widened(&self.scores));
        input.chunks(input.len() / TOKENS).zip(scores.chunks(count)).flat_map(token).collect()
    }
}

#[test]
fn matches_f64_arithmetic_however_it_is_batched() {
    use Format::*;
    let cases = [
        ([1, 1, 32, 32], [F32, F32], Activation::Sigmoid, false),
        ([40, 32, 64, 32], [F16, F32], Activation::Silu, true),
        ([200, 3, 32, 32], [F32, F16], Activation::Gelu, true),
        ([4, 2, 2880, 32], [Q8_0, Q5_0], Activation::ClampedSilu, true),
        ([3, 2, 2112, 32], [F16, Q8_0], Activation::Gelu, false),
        ([3, 2, 256, 704], [Q4_K, Q5_0], Activation::Gelu, true),
        ([5, 2, 96, 256], [Q5_0, F16], Activation::Silu, false),
    ];
    for (sizes, formats, activation, extras) in cases {
        let case = Case::new(sizes, formats, activation, extras);
        let tolerance = if formats.into_iter().any(takes_quantized_input) { 2e-2 } else { 2e-6 };
        let exact = case.exact();
        for backend in Backend::available() {
            let whole = case.run(backend, TOKENS);
            for (token, (have, want)) in whole.chunks(sizes[2]).zip(exact.chunks(sizes[2])).enumerate() {
                let error = relative_error(have, want);
                assert!(error < tolerance, "{backend:?} {sizes:?}, token {token}: {error}");
            }
            for batch in [1, 4] {
                assert!(bits(&case.run(backend, batch)) == bits(&whole), "{backend:?} {sizes:?} by {batch}");
            }
        }
    }
}

#[test]
fn a_score_that_is_not_finite_spoils_its_token_only() {
    for (expert, bad) in (0..6).flat_map(|expert| [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|bad| (expert, bad)))
    {
        let mut case = Case::new([6, 2, 32, 32], [Format::Q8_0; 2], Activation::Silu, false);
        case.scores[3 * 6 + expert] = bad;
        for (token, output) in case.run(Backend::fastest(), TOKENS).chunks(32).enumerate() {
            assert!(output.iter().all(|value| value.is_finite() == (token != 3)), "{expert} {bad} {token}");
        }
    }
}

/// The weights are worked out by hand. In the three groups the best expert is 5, and the best two together are 2 and 3.
#[test]
fn each_router_chooses_among_its_best_groups() {
    let scores = [1.0_f32, 0.25, 3.0, 3.0, 1.0 / 9.0, 4.0].map(f32::ln);
    let softmax = Router { normalizes: false, factor: 409.0, groups: 3, ..Router::PLAIN };
    let sigmoid = Router { is_sigmoid: true, factor: 3.0, ..softmax };
    let bias = [0.5, 0.5, 0.0, 0.0, 0.0, 0.0];
    for (router, bias, expected) in [
        (Router { groups: 1, ..softmax }, None, [(2, 108.0), (5, 144.0)]),
        (softmax, None, [(4, 4.0), (5, 144.0)]),
        (sigmoid, None, [(2, 2.25), (3, 2.25)]),
        (Router { normalizes: true, ..sigmoid }, Some(&bias[..]), [(0, 15.0 / 7.0), (1, 6.0 / 7.0)]),
        (Router { used_groups: 2, ..sigmoid }, Some(&bias), [(0, 1.5), (2, 2.25)]),
    ] {
        let mut choices = [bytemuck::Zeroable::zeroed(); 2];
        choose(router, bias, &scores, &mut choices);
        for (choice, (expert, weight)) in choices.iter().zip(expected) {
            assert!(choice.expert == expert && (choice.weight / weight - 1.0).abs() < 1e-5, "{router:?}");
        }
    }
}
