use super::*;
use crate::cpu::tests::{bits, floats, guarded, seeded};
use crate::program::{CacheType, Rope, RopeLayout};

const CACHE_TYPES: [CacheType; 2] = [CacheType::F16, CacheType::Q8_0];

struct Case {
    attention: Attention,
    frequencies: Vec<f64>,
    tokens: usize,
    query: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
}

impl Case {
    fn new([heads, kv_heads, head_size]: [usize; 3], layout: RopeLayout, dimensions: usize, tokens: usize) -> Self {
        let random = &mut seeded();
        let rope = Rope::plain(layout, dimensions, 100.0);
        Self {
            // Sharp enough that a few positions take most of the weight, so that a misplaced one shows.
            attention: Attention {
                heads,
                kv_heads,
                head_size,
                scale: 8.0 / (head_size as f32).sqrt(),
                rope,
                query_norm: None,
                key_norm: None,
                value_norm: None,
                window: None,
                sinks: None,
            },
            frequencies: (0..dimensions / 2).map(|pair| 100f64.powf(-2.0 * pair as f64 / dimensions as f64)).collect(),
            tokens,
            query: floats(random, tokens * heads * head_size),
            key: floats(random, tokens * kv_heads * head_size),
            value: floats(random, tokens * kv_heads * head_size),
        }
    }

    /// Runs every token, `batch` at a time, on a cache and a workspace that start full of NaN.
    fn run(&self, backend: Backend, cache_type: CacheType, batch: usize) -> Vec<f32> {
        let capacity = Capacity { context: self.tokens, batch, cache_type };
        let mut cache = vec![0xff; cache_bytes(&self.attention, capacity) as usize];
        let mut workspace = vec![f32::NAN; workspace_bytes(&self.attention, capacity) as usize / 4];
        let attention = LoadedAttention {
            attention: self.attention.clone(),
            layout: PageLayout { cache_type, head_size: self.attention.head_size },
            pages: cache_pages(&self.attention, capacity),
            frequencies: self.frequencies.clone(),
            query_norm: None,
            key_norm: None,
            sinks: None,
        };
        let step = |position: usize| {
            let end = self.tokens.min(position + batch);
            let [query, key, value] = [&self.query, &self.key, &self.value]
                .map(|all| &all[position * (all.len() / self.tokens)..end * (all.len() / self.tokens)]);
            let tokens = Tokens { position, query, gate: None, appended: Some([key, value]) };
            guarded(query.len(), |output| attention.run(backend, tokens, &mut cache, &mut workspace, output))
        };
        (0..self.tokens).step_by(batch).flat_map(step).collect()
    }

    /// Each head of `values`, rotated by its token's position.
    fn rotated(&self, values: &[f32]) -> Vec<Vec<f64>> {
        let heads = values.len() / self.tokens / self.attention.head_size;
        let rotate = |(index, head): (usize, &[f32])| {
            let mut head: Vec<f64> = head.iter().map(|&value| value.into()).collect();
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                let (a, b) = match self.attention.rope.layout {
                    RopeLayout::Adjacent => (2 * pair, 2 * pair + 1),
                    RopeLayout::HalfSplit => (pair, pair + self.frequencies.len()),
                };
                let (sin, cos) = ((index / heads) as f64 * frequency).sin_cos();
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
            }
            head
        };
        values.chunks(self.attention.head_size).enumerate().map(rotate).collect()
    }

    fn exact(&self) -> Vec<f64> {
        let Attention { heads, kv_heads, head_size, scale, .. } = self.attention;
        let keys = self.rotated(&self.key);
        let mut output = Vec::new();
        for (index, query) in self.rotated(&self.query).iter().enumerate() {
            let seen = (0..=index / heads).map(|position| position * kv_heads + index % heads / (heads / kv_heads));
            let score = |at: usize| query.iter().zip(&keys[at]).map(|(q, k)| q * k).sum::<f64>() * f64::from(scale);
            let weights: Vec<_> = seen.map(|at| (at, score(at).exp())).collect();
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            output.extend((0..head_size).map(|dimension| {
                let term = |&(at, weight): &(usize, f64)| weight * f64::from(self.value[at * head_size + dimension]);
                weights.iter().map(term).sum::<f64>() / total
            }));
        }
        output
    }
}

#[test]
fn matches_f64_arithmetic_however_it_is_batched() {
    let cases = [
        Case::new([2, 2, 32], RopeLayout::Adjacent, 32, 2 * PAGE + 9),
        Case::new([6, 2, 64], RopeLayout::HalfSplit, 64, PAGE + 3),
        Case::new([7, 1, 96], RopeLayout::HalfSplit, 20, 70),
        Case::new([8, 2, 128], RopeLayout::Adjacent, 2, 35),
        Case::new([22, 2, 32], RopeLayout::Adjacent, 24, 34),
        Case::new([2, 1, MAX_HEAD_SIZE], RopeLayout::HalfSplit, 128, 33),
    ];
    for case in cases {
        let exact = case.exact();
        for (cache_type, tolerance) in CACHE_TYPES.into_iter().zip([2e-3, 3e-2]) {
            for backend in Backend::available() {
                let name = format!("{backend:?} {cache_type:?} {:?}", case.attention);
                let whole = case.run(backend, cache_type, case.tokens);
                for (at, (&have, want)) in whole.iter().zip(&exact).enumerate() {
                    assert!((f64::from(have) - want).abs() <= tolerance, "{name}, {at}: {have}, not {want}");
                }
                for batch in [1, 11] {
                    assert!(bits(&case.run(backend, cache_type, batch)) == bits(&whole), "{name} by {batch}");
                }
            }
        }
    }
}

#[test]
fn what_is_not_finite_reaches_the_tokens_that_see_it_and_no_others() {
    for (part, bad) in (0..3).flat_map(|part| [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|bad| (part, bad))) {
        let mut case = Case::new([1, 1, 32], RopeLayout::Adjacent, 2, PAGE + 2);
        [&mut case.query, &mut case.key, &mut case.value][part][5 * 32 + 9] = bad;
        let spoilt = if part == 0 { 5..6 } else { 5..case.tokens };
        for (backend, cache_type) in Backend::available().flat_map(|backend| CACHE_TYPES.map(|kind| (backend, kind))) {
            for (token, output) in case.run(backend, cache_type, case.tokens).chunks(32).enumerate() {
                let finite = output.iter().all(|value| value.is_finite());
                assert_eq!(finite, !spoilt.contains(&token), "{backend:?} {cache_type:?} {part} {bad} {token}");
            }
        }
    }
}

#[test]
fn the_cache_clamps_to_the_range_of_a_half_float() {
    let mut case = Case::new([1, 1, 32], RopeLayout::Adjacent, 32, 1);
    (case.key[0], case.value[0], case.value[1]) = (1e9, 1e9, -1e30);
    for (backend, cache_type) in Backend::available().flat_map(|backend| CACHE_TYPES.map(|kind| (backend, kind))) {
        let output = case.run(backend, cache_type, 1);
        assert!(
            (output[0] - 65_504.0).abs() < 64.0 && output[1] == -output[0],
            "{backend:?} {cache_type:?} {output:?}"
        );
    }
}
