use super::*;
use crate::cpu::exact::{self, dot, sigmoid};
use crate::cpu::fixture::{Fixture, widened};
use crate::cpu::tests::{bits, guarded};
use crate::program::{CacheType, Rope, RopeLayout};

const CACHE_TYPES: [CacheType; 2] = [CacheType::F16, CacheType::Q8_0];
const BASE: f64 = 100.0;

struct Case {
    fixture: Fixture,
    attention: Attention,
    tokens: usize,
    query: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
    rotating: Option<Vec<f32>>,
    gate: Option<Vec<f32>>,
}

/// A pool and a workspace that start full of NaN.
struct Session<'a> {
    case: &'a Case,
    backend: Backend,
    attention: LoadedAttention,
    pool: Vec<u8>,
    /// The pool's pages, in the order in which positions take them. A window takes them again and again.
    order: Vec<u32>,
    workspace: Vec<f32>,
}

impl Session<'_> {
    fn step(&mut self, positions: Range<usize>, appends: bool) -> Vec<f32> {
        let Self { case, backend, ref attention, ref mut pool, ref order, ref mut workspace } = *self;
        let own = |all: &[f32]| {
            all[positions.start * all.len() / case.tokens..positions.end * all.len() / case.tokens].to_vec()
        };
        let [query, key, value] = [&case.query, &case.key, &case.value].map(|all| own(all));
        let [rotating, gate] = [&case.rotating, &case.gate].map(|all| all.as_deref().map(own));
        let appended = appends.then_some([&key[..], &value[..]]);
        let first = attention.keeping.needed(positions.start).start;
        let pages = (first..positions.end.div_ceil(PAGE)).map(|key| order[key % order.len()]).collect();
        let table = &PageTable { keeping: attention.keeping, first, pages };
        let tokens = Tokens {
            position: positions.start,
            lead: 0,
            is_long: false,
            sight: &Default::default(),
            table,
            query: &query,
            rotating: rotating.as_deref(),
            gate: gate.as_deref(),
            appended,
        };
        guarded(query.len(), |output| attention.run(backend, tokens, pool, workspace, output))
    }
}

impl Case {
    fn new([heads, kv_heads, head_size]: [usize; 3], layout: RopeLayout, dimensions: usize, tokens: usize) -> Self {
        let mut fixture = Fixture::new();
        let plain = Attention::plain(heads, kv_heads, head_size, Rope::plain(layout, dimensions, BASE as f32));
        // Sharp enough that a few positions take most of the weight, so that a misplaced one shows.
        let attention = Attention { scale: 8.0 * plain.scale, ..plain };
        let [query, key, value] = [heads, kv_heads, kv_heads].map(|heads| fixture.floats(tokens * heads * head_size));
        Self { fixture, attention, tokens, query, key, value, rotating: None, gate: None }
    }

    fn with_window(mut self, window: usize) -> Self {
        self.attention.window = Some(window);
        self
    }

    fn latent(mut self) -> Self {
        let Self { fixture, attention, tokens, .. } = &mut self;
        (attention.is_latent, attention.key_norm) = (true, Some(fixture.norm(attention.head_size)));
        // The norm makes keys and values larger, and so their rounding.
        attention.scale /= 2.0;
        let [key, rotating] =
            [1, attention.heads].map(|heads| fixture.floats(*tokens * heads * attention.rope.dimensions));
        (self.key, self.rotating) = (key, Some(rotating));
        self
    }

    /// Norms, a magnitude, growing queries, a cap, sinks and a gate.
    fn with_extras(mut self) -> Self {
        let Self { fixture, attention, .. } = &mut self;
        attention.query_norm = Some(fixture.norm(attention.head_size));
        attention.key_norm = Some(fixture.norm(attention.head_size));
        (attention.value_norm, attention.rope.magnitude) = (Some(0.3), 0.8);
        (attention.score_cap, attention.rope.query_growth) = (Some(3.0), Some((9, 0.2)));
        attention.sinks = Some(fixture.vector(attention.heads, [0.0, 6.0]));
        self.gate = Some(self.fixture.floats(self.query.len()));
        self
    }

    fn session(&self, backend: Backend, cache_type: CacheType, batch: usize) -> Session<'_> {
        let capacity = Capacity::whole(self.tokens, batch, cache_type);
        let pages = self.attention.keeping(capacity).share(capacity);
        Session {
            case: self,
            backend,
            attention: LoadedAttention::load(&self.attention, capacity, &self.fixture.file).unwrap(),
            pool: vec![0xff; pages * page_bytes(&self.attention, capacity) as usize],
            order: (0..pages as u32).collect(),
            workspace: vec![f32::NAN; workspace_bytes(&self.attention, capacity) as usize / 4],
        }
    }

    /// Runs every token, `batch` at a time.
    fn run(&self, backend: Backend, cache_type: CacheType, batch: usize) -> Vec<f32> {
        let mut session = self.session(backend, cache_type, batch);
        (0..self.tokens).step_by(batch).flat_map(|at| session.step(at..self.tokens.min(at + batch), true)).collect()
    }

    /// Each head of `values`, normed, and rotated by its token's position.
    fn prepared(&self, values: &[f32], head_size: usize, norm: &Option<Norm>) -> Vec<Vec<f64>> {
        let rope = &self.attention.rope;
        let (heads, pairs) = (values.len() / self.tokens / head_size, rope.dimensions / 2);
        let norm = norm.as_ref().map(|norm| (self.fixture.values(&norm.gain), norm.epsilon));
        let prepare = |(index, head): (usize, &[f64])| {
            let mut head = norm.as_ref().map_or(head.to_vec(), |(gain, epsilon)| exact::rms_norm(head, gain, *epsilon));
            for pair in 0..pairs {
                let (a, b) = match rope.layout {
                    RopeLayout::Adjacent => (2 * pair, 2 * pair + 1),
                    RopeLayout::HalfSplit => (pair, pair + pairs),
                };
                let (sin, cos) = ((index / heads) as f64 * BASE.powf(-(pair as f64) / pairs as f64)).sin_cos();
                let turned = [head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos];
                [head[a], head[b]] = turned.map(|part| part * f64::from(rope.magnitude));
            }
            head
        };
        widened(values).chunks(head_size).enumerate().map(prepare).collect()
    }

    fn exact(&self) -> Vec<f64> {
        let Attention { heads, kv_heads, head_size, scale, window, value_norm, .. } = self.attention;
        let Attention { ref rope, ref query_norm, ref key_norm, score_cap, is_latent, .. } = self.attention;
        let latent_norm =
            key_norm.as_ref().filter(|_| is_latent).map(|norm| (self.fixture.values(&norm.gain), norm.epsilon));
        let norm = latent_norm.or(value_norm.map(|epsilon| (vec![1.0; head_size], epsilon)));
        let normed =
            |head: &[f64]| norm.as_ref().map_or(head.to_vec(), |(gain, epsilon)| exact::rms_norm(head, gain, *epsilon));
        let values: Vec<_> = widened(&self.value).chunks(head_size).map(normed).collect();
        let joined = |starts: &[f64], ends: &[f32]| {
            let both = starts.chunks(head_size).zip(self.prepared(ends, rope.dimensions, &None));
            Vec::from_iter(both.map(|(start, end)| [start, &end].concat()))
        };
        let [queries, keys] = match &self.rotating {
            Some(rotating) => [joined(&widened(&self.query), rotating), joined(&values.concat(), &self.key)],
            None => [self.prepared(&self.query, head_size, query_norm), self.prepared(&self.key, head_size, key_norm)],
        };
        let sinks = self.attention.sinks.as_ref().map(|sinks| self.fixture.values(sinks));
        let mut output = Vec::new();
        for (index, query) in queries.iter().enumerate() {
            let (token, head) = (index / heads, index % heads);
            let end = if self.attention.is_bidirectional { self.tokens } else { token + 1 };
            let seen = (0..end).filter(|position| position.abs_diff(token) < window.unwrap_or(usize::MAX));
            let seen = seen.map(|position| position * kv_heads + head / (heads / kv_heads));
            let growth =
                rope.query_growth.map_or(0.0, |(period, rate)| f64::from(rate) * ((token / period + 1) as f64).ln());
            let capped = |score: f64| score_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            let score = |at: usize| capped(dot(query, &keys[at]) * f64::from(scale) * (1.0 + growth));
            let weights: Vec<_> = seen.map(|at| (at, score(at).exp())).collect();
            let sink = sinks.as_ref().map_or(0.0, |sinks| sinks[head].exp());
            let total = weights.iter().map(|(_, weight)| weight).sum::<f64>() + sink;
            output.extend((0..head_size).map(|dimension| {
                let gate = self.gate.as_ref().map_or(1.0, |gate| sigmoid(gate[index * head_size + dimension].into()));
                weights.iter().map(|&(at, weight)| weight * values[at][dimension]).sum::<f64>() / total * gate
            }));
        }
        output
    }

    fn check(&self) {
        let exact = self.exact();
        for (cache_type, tolerance) in CACHE_TYPES.into_iter().zip([2e-3, 3e-2]) {
            for backend in Backend::available() {
                let name = format!("{backend:?} {cache_type:?} {:?}", self.attention);
                let whole = self.run(backend, cache_type, self.tokens);
                for (at, (&have, want)) in whole.iter().zip(&exact).enumerate() {
                    assert!((f64::from(have) - want).abs() <= tolerance, "{name}, {at}: {have}, not {want}");
                }
                for batch in [1, 11].into_iter().filter(|_| !self.attention.is_bidirectional) {
                    assert!(bits(&self.run(backend, cache_type, batch)) == bits(&whole), "{name} by {batch}");
                }
            }
        }
    }
}

#[test]
fn matches_f64_arithmetic_however_it_is_batched() {
    Case::new([2, 2, 32], RopeLayout::Adjacent, 32, 2 * PAGE + 9).check();
    Case::new([6, 2, 64], RopeLayout::HalfSplit, 64, PAGE + 3).check();
    Case::new([7, 1, 96], RopeLayout::HalfSplit, 20, 70).with_extras().check();
    Case::new([8, 2, 128], RopeLayout::Adjacent, 2, 35).check();
    Case::new([22, 2, 32], RopeLayout::Adjacent, 24, 34).with_extras().check();
    Case::new([2, 1, MAX_HEAD_SIZE], RopeLayout::HalfSplit, 128, 33).with_extras().check();
}

#[test]
fn latent_attention_matches_f64_arithmetic_from_a_cache_of_keys_alone() {
    for (heads, head_size, rotated, tokens) in [(3, 64, 32, PAGE + 9), (21, MAX_HEAD_SIZE, 64, 35)] {
        let case = Case::new([heads, 1, head_size], RopeLayout::Adjacent, rotated, tokens).latent();
        case.check();
        let bytes = page_bytes(&case.attention, Capacity::whole(tokens, 1, CacheType::F16));
        assert_eq!(bytes as usize, PAGE * (head_size + rotated) * 2);
    }
}

/// All the tokens in one step keep every page, and smaller steps use theirs again. With 11, a window of 246 is the
/// longest that two pages hold.
#[test]
fn a_window_matches_f64_arithmetic_whether_it_lets_go_of_pages_or_not() {
    for (window, tokens) in [(1, PAGE + 20), (5, PAGE + 20), (40, 2 * PAGE + 50), (246, 2 * PAGE + 9), (300, 4 * PAGE)]
    {
        Case::new([1, 1, 32], RopeLayout::Adjacent, 32, tokens).with_window(window).check();
    }
    Case::new([6, 2, 32], RopeLayout::HalfSplit, 16, PAGE + 40).with_window(19).with_extras().check();
}

#[test]
fn an_encoders_tokens_see_both_ways() {
    for (rotated, window, tokens) in
        [(0, None, 1), (0, None, PAGE + 9), (32, Some(7), 30), (32, Some(130), 2 * PAGE + 3)]
    {
        let mut case = Case::new([3, 1, 32], RopeLayout::HalfSplit, rotated, tokens);
        (case.attention.is_bidirectional, case.attention.window) = (true, window);
        case.check();
    }
}

#[test]
fn shuffled_pages_change_no_bit() {
    let (case, backend) = (Case::new([4, 2, 32], RopeLayout::Adjacent, 32, 3 * PAGE + 5), Backend::fastest());
    for (cache_type, batch) in CACHE_TYPES.into_iter().flat_map(|kind| [(kind, 1), (kind, 300)]) {
        let mut session = Session { order: vec![2, 0, 3, 1], ..case.session(backend, cache_type, batch) };
        let steps = (0..case.tokens).step_by(batch).flat_map(|at| session.step(at..case.tokens.min(at + batch), true));
        assert!(bits(&Vec::from_iter(steps)) == bits(&case.run(backend, cache_type, batch)));
        // The last page has only five positions, so most of it is as it was.
        let untouched = |page: &[u8]| page.iter().filter(|&&byte| byte == 0xff).count() > page.len() / 2;
        assert_eq!(
            Vec::from_iter(session.pool.chunks(session.pool.len() / 4).map(untouched)),
            [false, true, false, false]
        );
    }
}

#[test]
fn a_window_can_be_rewound_by_a_step_and_one_and_read_by_another_stage() {
    let (batch, backend) = (11, Backend::fastest());
    let case = Case::new([2, 2, 32], RopeLayout::Adjacent, 32, 50 * batch).with_window(PAGE + 1 - batch);
    let (whole, mut session) = (case.run(backend, CacheType::F16, batch), case.session(backend, CacheType::F16, batch));
    assert_eq!(session.order.len(), 2);
    let expected = |positions: Range<usize>| bits(&whole[positions.start * 64..positions.end * 64]);
    for end in (batch..=case.tokens).step_by(batch) {
        session.step(end - batch..end, true);
        assert!(bits(&session.step(end - batch..end, false)) == expected(end - batch..end), "read at {end}");
        let again = end.saturating_sub(batch + 1)..end - 1;
        assert!(bits(&session.step(again.clone(), true)) == expected(again), "rewound from {end}");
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
