// The log-probabilities of a row's token and of its likeliest few, after sampling and with no sort. Grid: (rows).
//
// A lane keeps the best logit of its stripe, which is every THREADS-th token. Each turn takes the best of those, and
// then all lanes search that one stripe for its next.

#include "common/sampling.wgsl"

struct Logprob { token: u32, logprob: f32 }

@group(0) @binding(4) var<storage, read> sampled: array<u32>;
// Each draw has its own token first, and then the likeliest in order.
@group(0) @binding(5) var<storage, read_write> logprobs: array<array<Logprob, {{ logprobs }}>>;

const THREADS = 256u;

// The best of a row's tokens from `first` on, in steps of `step`, that rank below `taken`.
fn best_below(taken: Chunk, row: u32, first: u32, step: u32) -> Chunk {
    var mine = Chunk(LOWEST, 0u, 0.0);
    for (var token = first; token < VOCABULARY; token += step) {
        let logit = logits[row * VOCABULARY + token];
        if logit < taken.best || (logit == taken.best && token >= taken.token) {
            mine = join(mine, Chunk(logit, token, 1.0));
        }
    }
    return mine;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let row = group.x;
    let output = this_step.first_output + row;
    let rules = draws[output];
    var mine = best_below(Chunk(3.4028234e38, 0u, 0.0), row, local, THREADS);
    let all = join_all(mine, local);
    let log_mass = log(all.mass);
    if local == 0u {
        let token = min(select(rules.given, sampled[output], rules.given == NOT_GIVEN), VOCABULARY - 1u);
        logprobs[output][0] = Logprob(token, logits[row * VOCABULARY + token] - all.best - log_mass);
    }
    for (var rank = 1u; rank <= rules.likeliest; rank++) {
        let best = join_all(mine, local);
        let stripe = best.token % THREADS;
        let after = Chunk(best.best, best.token + 1u, 0.0);
        let next = join_all(best_below(after, row, stripe + local * THREADS, THREADS * THREADS), local);
        if local == stripe {
            mine = next;
            logprobs[output][rank] = Logprob(best.token, best.best - all.best - log_mass);
        }
    }
}
