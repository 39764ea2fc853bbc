// What the sampling kernels share. The rules are those of the sampler on the CPU, down to the noise.

#include "common/step.wgsl"

// All that decides one token, beside its logits.
struct Draw {
    // A temperature of 0 takes the most likely token.
    temperature: f32,
    // This is at most the vocabulary's size, which keeps every token.
    top_k: u32,
    top_p: f32,
    log_min_p: f32,
    seed: vec2<u32>,
    // Whether top-k, top-p or min-p removes anything.
    filters: u32,
    repeat_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    // The tokens that the penalties apply to are these in `recent`.
    first_recent: u32,
    recent_count: u32,
    // How many of the likeliest tokens get a log-probability, and the token that gets one in place of the sampled one.
    likeliest: u32,
    given: u32,
}

// What the scan found in one chunk of the logits.
struct Chunk {
    best: f32,
    // This is the token with the best logit, or NOT_FINITE if any logit was not finite.
    token: u32,
    // The sum of exp(logit - best).
    mass: f32,
}

// There is a draw for each of the step's sampled outputs, but logits and chunks only for the rows of this round.
@group(0) @binding(0) var<storage, read> draws: array<Draw>;
@group(0) @binding(2) var<storage, read_write> logits: array<f32>;
@group(0) @binding(3) var<storage, read_write> chunks: array<Chunk>;

const VOCABULARY = {{ vocabulary }}u;
const CHUNK = {{ chunk }}u;
const CHUNKS = (VOCABULARY + CHUNK - 1u) / CHUNK;
const NOT_FINITE = 0xffffffffu;
const NOT_GIVEN = 0xffffffffu;
const LOWEST = -3e38;

// This hash is Chris Wellons's lowbias32.
fn mix_bits(value: u32) -> u32 {
    var x = (value ^ (value >> 16u)) * 0x7feb352du;
    x = (x ^ (x >> 15u)) * 0x846ca68bu;
    return x ^ (x >> 16u);
}

// Adds Gumbel noise to a logit. The token with the largest result is a sample from the softmax, with no sum or sort.
fn perturbed(rules: Draw, logit: f32, token: u32) -> f32 {
    let bits = mix_bits(mix_bits(token ^ rules.seed.x) + rules.seed.y);
    let v = min((f32(bits) + 0.5) / 4294967296.0, 0.99999994);
    // Rare tokens win when v is tiny, which is where a GPU's log(1 - v) is poor.
    let wait = select(-log(1.0 - v), v * (1.0 + v * (0.5 + v / 3.0)), v < 0.015625);
    return logit - rules.temperature * log(wait);
}

// Keeps the better of two summaries and adds their masses. A tie goes to the lower token.
fn join(a: Chunk, b: Chunk) -> Chunk {
    let best = max(a.best, b.best);
    let token = select(a.token, b.token, b.best > a.best || (b.best == a.best && b.token < a.token));
    let mass = a.mass * exp(max(a.best - best, -100.0)) + b.mass * exp(max(b.best - best, -100.0));
    return Chunk(best, select(token, NOT_FINITE, max(a.token, b.token) == NOT_FINITE), mass);
}

var<workgroup> joined: array<Chunk, THREADS>;

// Joins every lane's summary, and gives all lanes the result.
fn join_all(mine: Chunk, local: u32) -> Chunk {
    workgroupBarrier();
    joined[local] = mine;
    for (var half = THREADS / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if local < half {
            joined[local] = join(joined[local], joined[local + half]);
        }
    }
    workgroupBarrier();
    return joined[0];
}
