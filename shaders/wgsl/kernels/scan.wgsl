// The first half of sampling: applies the penalties to the logits and summarises each chunk of them. Grid: (chunks).

#include "common/sampling.wgsl"

const THREADS = 64u;

fn penalised(logit: f32, token: u32) -> f32 {
    var count = 0u;
    for (var i = 0u; i < rules.recent_count; i++) {
        count += u32(rules.recent[i] == token);
    }
    if count == 0u {
        return logit;
    }
    let shrunk = select(logit * rules.repeat_penalty, logit / rules.repeat_penalty, logit > 0.0);
    return shrunk - f32(count) * rules.frequency_penalty - rules.presence_penalty;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    var mine = Chunk(LOWEST, 0u, 0.0);
    for (var token = group.x * CHUNK + local; token < min((group.x + 1u) * CHUNK, VOCABULARY); token += THREADS) {
        // By its bits, since a compiler may assume that floats are finite.
        let finite = (bitcast<u32>(logits[token]) & 0x7f800000u) != 0x7f800000u;
        var logit = penalised(select(0.0, logits[token], finite), token);
        logits[token] = logit;
        // With nothing to filter, the whole draw happens here, in parallel.
        if rules.filters == 0u && rules.temperature > 0.0 {
            logit = perturbed(logit, token);
        }
        mine = join(mine, Chunk(logit, select(NOT_FINITE, token, finite), 1.0));
    }
    let all = join_all(mine, local);
    if local == 0u {
        chunks[group.x] = all;
    }
}
