use super::*;
use crate::cpu::exact::{self, dot, relative_error, sigmoid};
use crate::cpu::fixture::{Fixture, widened};
use crate::cpu::tests::{bits, guarded};

const TOKENS: usize = 23;

struct Case {
    fixture: Fixture,
    net: DeltaNet,
    /// `mixed`, `gate`, `alpha` and `beta`.
    inputs: [Vec<f32>; 4],
}

impl Case {
    fn new(sizes: [usize; 3], tiled: bool) -> Self {
        let mut fixture = Fixture::new();
        let net = fixture.delta_net(sizes, tiled);
        let widths = [net.channels(), net.value_heads * net.size, net.value_heads, net.value_heads];
        let inputs = widths.map(|width| fixture.floats(TOKENS * width).iter().map(|x| 3.0 * x).collect());
        Self { fixture, net, inputs }
    }

    /// Runs every token, `batch` at a time, on pages that start full of NaN. No step may touch the page it reads.
    fn run(&self, backend: Backend, batch: usize) -> Vec<f32> {
        self.run_with(backend, batch, None)
    }

    /// With `wrong`, each step is a guess, and ends with that many tokens from elsewhere, which are rejected.
    fn run_with(&self, backend: Backend, batch: usize, wrong: Option<usize>) -> Vec<f32> {
        let (net, len) = (LoadedNet::load(&self.net, &self.fixture.file).unwrap(), self.net.page_len());
        let mut workspace = vec![f32::NAN; (batch + MAX_GUESS) * self.net.channels()];
        let (mut pool, mut source, mut unfolded) = (vec![f32::NAN; 2 * len], None, 0);
        let step = |position: usize| {
            let (right, destination) = (position..TOKENS.min(position + batch), (position / batch % 2) as u32);
            let [mixed, gate, alpha, beta] = &self.inputs.each_ref().map(|all| {
                let row = |token: usize| &all[token * (all.len() / TOKENS)..][..all.len() / TOKENS];
                Vec::from_iter(right.clone().chain(0..wrong.unwrap_or(0)).flat_map(row).copied())
            });
            let pages = Recurrence { source, unfolded, destination, is_guess: wrong.is_some() };
            let other = net.place(1 - destination);
            let (tokens, before) = (Tokens { pages, mixed, gate, alpha, beta }, pool[other.clone()].to_vec());
            let mut output = guarded(gate.len(), |output| net.run(backend, tokens, &mut pool, &mut workspace, output));
            assert!(bits(&before) == bits(&pool[other]));
            (source, unfolded) = (Some(destination), wrong.map_or(0, |_| right.len()));
            output.truncate(right.len() * self.net.value_heads * self.net.size);
            output
        };
        (0..TOKENS).step_by(batch).flat_map(step).collect()
    }

    fn exact(&self) -> Vec<f64> {
        let DeltaNet { key_heads, value_heads, size, tiled, ref norm, .. } = self.net;
        let [taps, decay, alpha_bias, gain] =
            [&self.net.taps, &self.net.decay, &self.net.alpha_bias, &norm.gain].map(|all| self.fixture.values(all));
        let ([mixed, gate, alpha, beta], channels) =
            (self.inputs.each_ref().map(|all| widened(all)), self.net.channels());
        // Each head's columns of `S`.
        let (mut states, mut output) = (vec![vec![vec![0.0; size]; size]; value_heads], Vec::new());
        for token in 0..TOKENS {
            let convolve = |channel: usize| {
                let term =
                    |back: usize| taps[channel * TAPS + TAPS - 1 - back] * mixed[(token - back) * channels + channel];
                let sum: f64 = (0..TAPS.min(token + 1)).map(term).sum();
                sum * sigmoid(sum)
            };
            let part = |index: usize| (index * size..(index + 1) * size).map(convolve).collect::<Vec<_>>();
            let unit = |x: Vec<f64>| {
                let length = (dot(&x, &x) + f64::from(norm.epsilon)).sqrt();
                x.iter().map(|x| x / length).collect::<Vec<_>>()
            };
            for (head, columns) in states.iter_mut().enumerate() {
                let key_head = if tiled { head % key_heads } else { head / (value_heads / key_heads) };
                let (q, k, v) = (unit(part(key_head)), unit(part(key_heads + key_head)), part(2 * key_heads + head));
                let at = token * value_heads + head;
                let kept = (decay[head] * (alpha[at] + alpha_bias[head]).exp().ln_1p()).exp();
                for (column, v) in columns.iter_mut().zip(v) {
                    column.iter_mut().for_each(|s| *s *= kept);
                    let correction = sigmoid(beta[at]) * (v - dot(column, &k));
                    column.iter_mut().zip(&k).for_each(|(s, k)| *s += k * correction);
                }
                let read: Vec<_> = columns.iter().map(|column| dot(column, &q) / (size as f64).sqrt()).collect();
                let normed = exact::rms_norm(&read, &gain, norm.epsilon);
                output.extend(normed.iter().zip(&gate[at * size..]).map(|(x, &g)| x * g * sigmoid(g)));
            }
        }
        output
    }
}

#[test]
fn matches_f64_arithmetic_however_it_is_batched() {
    for (sizes, tiled) in [([1, 1, 32], true), ([2, 6, 64], true), ([2, 6, 96], false), ([2, 4, 128], true)] {
        let mut case = Case::new(sizes, tiled);
        // These rates' exponentials overflow an `f32`.
        for rates in &mut case.inputs[2..] {
            (rates[9], rates[14]) = (500.0, -500.0);
        }
        let exact = case.exact();
        for backend in Backend::available() {
            let whole = case.run(backend, TOKENS);
            let error = relative_error(&whole, &exact);
            assert!(error < 2e-6, "{backend:?} {sizes:?}: {error}");
            for batch in [1, 2, 5] {
                assert!(bits(&case.run(backend, batch)) == bits(&whole), "{backend:?} {sizes:?} by {batch}");
            }
            for (batch, wrong) in [(1, 1), (5, 11), (MAX_GUESS, 0)] {
                assert!(bits(&case.run_with(backend, batch, Some(wrong))) == bits(&whole), "{batch} and {wrong}");
            }
        }
    }
}

#[test]
fn what_is_not_finite_reaches_its_token_and_none_before() {
    for (part, bad) in (0..4).flat_map(|part| [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|bad| (part, bad))) {
        let mut case = Case::new([1, 1, 32], true);
        let width = case.inputs[part].len() / TOKENS;
        case.inputs[part][5 * width] = bad;
        for backend in Backend::available() {
            let spoilt = case.run(backend, TOKENS).iter().position(|value| !value.is_finite());
            assert_eq!(spoilt.map(|at| at / 32), Some(5), "{backend:?} {part} {bad}");
        }
    }
}
