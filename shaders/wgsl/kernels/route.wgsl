// Chooses each token's experts, and weighs them by the softmax or the sigmoid of their scores. Grid: (tokens).

#include "common/vectors.wgsl"
#include "common/activations.wgsl"

@group(0) @binding(1) var<storage, read> scores: array<f32>;
// The choices are [tokens, USED], each an expert and the bits of its weight.
@group(0) @binding(2) var<storage, read_write> choices: array<vec2<u32>>;

const EXPERTS = {{ experts }}u;
const USED = {{ used }}u;
const THREADS = min(256u, (EXPERTS + 63u) / 64u * 64u);

var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> chosen: array<u32, USED>;
var<workgroup> chosen_scores: array<f32, USED>;

// A key is an integer in the order of the floats, so that each expert has a rank of its own even among NaNs.
fn key_of(merit: f32) -> u32 {
    let bits = bitcast<u32>(merit);
    return bits ^ select(0x80000000u, 0xffffffffu, bits >= 0x80000000u);
}

// Gives a weight before it is divided.
fn weigh(score: f32) -> f32 {
    return {{ "sigmoid(vec4(score)).x" if is_sigmoid else "exp(score - chosen_scores[0])" }};
}

// Gives what an expert is chosen by. A softmax keeps the order of the scores, so they stand for its weights.
fn merit_of(score: f32, expert: u32) -> f32 {
    return {{ "weigh(score)" if is_sigmoid else "score" }}{% if bias_at is not none %} + vector_value({{ bias_at }}u, expert){% endif %};
}

#if groups > 1
const GROUPS = {{ groups }}u;
const GROUP_EXPERTS = EXPERTS / GROUPS;

var<workgroup> group_keys: array<u32, GROUPS>;

// Gives the least key to every expert outside the best groups. A group is as good as its best expert, or under a sigmoid
// as its two best together.
fn leave_out_groups(at: u32, local: u32) {
    for (var group = local; group < GROUPS; group += THREADS) {
        var best = vec2(-1e38);
        for (var expert = group * GROUP_EXPERTS; expert < (group + 1u) * GROUP_EXPERTS; expert++) {
            let merit = merit_of(scores[at + expert], expert);
            best = max(best, vec2(merit, min(merit, best.x)));
        }
        group_keys[group] = key_of({{ "best.x + best.y" if is_sigmoid else "best.x" }});
    }
    workgroupBarrier();
    for (var expert = local; expert < EXPERTS; expert += THREADS) {
        let group = expert / GROUP_EXPERTS;
        var rank = 0u;
        for (var other = 0u; other < GROUPS; other++) {
            rank += u32((group_keys[other] > group_keys[group]) | ((group_keys[other] == group_keys[group]) & (other < group)));
        }
        keys[expert] = select(0u, keys[expert], rank < {{ used_groups }}u);
    }
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let at = group.x * {{ scores.width }}u + {{ scores.column }}u;
    for (var expert = local; expert < EXPERTS; expert += THREADS) {
        keys[expert] = key_of(merit_of(scores[at + expert], expert));
    }
    {{ "leave_out_groups(at, local);" if groups > 1 }}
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
        var total = {{ "1.0" if is_sigmoid and not normalizes else "1e-20" }};
        #if normalizes
        for (var rank = 0u; rank < USED; rank++) {
            total += weigh(chosen_scores[rank]);
        }
        #elif not is_sigmoid
        for (var expert = 0u; expert < EXPERTS; expert++) {
            total += weigh(scores[at + expert]);
        }
        #endif
        var weight = weigh(chosen_scores[local]) / total{% if factor %} * {{ factor }}{% endif %};
        #if scales_at is not none
        weight *= vector_value({{ scales_at }}u, chosen[local]);
        #endif
        choices[group.x * USED + local] = vec2(chosen[local], bitcast<u32>(weight));
    }
}
