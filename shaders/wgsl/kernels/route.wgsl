// Chooses each token's experts, and weighs them by the softmax of their scores. Grid: (tokens).

#include "common/vectors.wgsl"

@group(0) @binding(1) var<storage, read> scores: array<f32>;
// The choices are [tokens, USED], each an expert and the bits of its weight.
@group(0) @binding(2) var<storage, read_write> choices: array<vec2<u32>>;

const EXPERTS = {{ experts }}u;
const USED = {{ used }}u;
const THREADS = min(256u, (EXPERTS + 63u) / 64u * 64u);

var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> chosen: array<u32, USED>;
var<workgroup> chosen_scores: array<f32, USED>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let at = group.x * {{ scores.width }}u + {{ scores.column }}u;
    // The keys are integers in the order of the scores, so that each expert has a rank of its own even among NaNs.
    for (var expert = local; expert < EXPERTS; expert += THREADS) {
        let bits = bitcast<u32>(scores[at + expert]);
        keys[expert] = bits ^ select(0x80000000u, 0xffffffffu, bits >= 0x80000000u);
    }
    workgroupBarrier();
    for (var expert = local; expert < EXPERTS; expert += THREADS) {
        let mine = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            let theirs = keys[other];
            rank += u32((theirs > mine) | ((theirs == mine) & (other < expert)));
        }
        if rank < USED {
            chosen[rank] = expert;
            chosen_scores[rank] = scores[at + expert];
        }
    }
    workgroupBarrier();
    if local < USED {
        var total = 0.0;
        for (var rank = 0u; rank < USED; rank++) {
            total += exp(chosen_scores[rank] - chosen_scores[0]);
        }
        var weight = exp(chosen_scores[local] - chosen_scores[0]) / total;
        #if scales_at is not none
        weight *= vector_value({{ scales_at }}u, chosen[local]);
        #endif
        choices[group.x * USED + local] = vec2(chosen[local], bitcast<u32>(weight));
    }
}
