// The first half of sampling: applies the penalties to the logits and summarises each chunk of them.
// Grid: (chunks, rows).

#include "common/sampling.wgsl"

@group(0) @binding(4) var<storage, read> recent: array<u32>;

const THREADS = 64u;
// This bit marks an entry of `recent`, and then its count, as that of a token which is never sampled.
const SUPPRESSED = 0x80000000u;

// This counts how often each token of the chunk is among the recent ones.
var<workgroup> counts: array<atomic<u32>, CHUNK>;

fn count_recent(rules: Draw, first_token: u32, local: u32) {
    for (var i = local; i < CHUNK; i += THREADS) {
        atomicStore(&counts[i], 0u);
    }
    workgroupBarrier();
    for (var i = local; i < rules.recent_count; i += THREADS) {
        let entry = recent[rules.first_recent + i];
        let offset = (entry & ~SUPPRESSED) - first_token;
        if offset < CHUNK {
            atomicAdd(&counts[offset], max(entry & SUPPRESSED, 1u));
        }
    }
    workgroupBarrier();
}

fn penalised(rules: Draw, logit: f32, token: u32) -> f32 {
    let count = atomicLoad(&counts[token % CHUNK]);
    if count == 0u {
        return logit;
    }
    let shrunk = select(logit * rules.repeat_penalty, logit / rules.repeat_penalty, logit > 0.0);
    return select(shrunk - f32(count) * rules.frequency_penalty - rules.presence_penalty, -1e30, count >= SUPPRESSED);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let rules = draws[this_step.first_output + group.y];
    count_recent(rules, group.x * CHUNK, local);
    var mine = Chunk(LOWEST, 0u, 0.0);
    for (var token = group.x * CHUNK + local; token < min((group.x + 1u) * CHUNK, VOCABULARY); token += THREADS) {
        let at = group.y * VOCABULARY + token;
        // The test is on the bits, since a compiler may assume that floats are finite.
        let finite = (bitcast<u32>(logits[at]) & 0x7f800000u) != 0x7f800000u;
        var logit = penalised(rules, select(0.0, logits[at], finite), token);
        logits[at] = logit;
        // With nothing to filter, the whole draw happens here, in parallel.
        if rules.filters == 0u && rules.temperature > 0.0 {
            logit = perturbed(rules, logit, token);
        }
        mine = join(mine, Chunk(logit, select(NOT_FINITE, token, finite), 1.0));
    }
    let all = join_all(mine, local);
    if local == 0u {
        chunks[group.y * CHUNKS + group.x] = all;
    }
}
