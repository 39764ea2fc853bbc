// Joins the partial results of each token's attention, and finishes its heads.
//
// A lane has one quad of one head, and every SPLIT_LANES-th split of it. Grid: (query heads / GROUP_HEADS, items).

#include "common/heads.wgsl"
#include "common/head_input.wgsl"
#include "common/head_output.wgsl"

// One token, and the slots of `partials` that its splits filled.
struct MergeItem { row: u32, first_slot: u32, slots: u32 }

@group(0) @binding(2) var<storage, read> work: array<MergeItem>;

const GROUP_HEADS = {{ group_heads }}u;
const SPLIT_LANES = {{ split_lanes }}u;
const GROUP_QUADS = GROUP_HEADS * HEAD_QUADS;

struct Partial { sum: vec4<f32>, peak: f32, mass: f32 }

var<workgroup> shares: array<Partial, SPLIT_LANES * GROUP_QUADS>;

const NOTHING = Partial(vec4(0.0), -1e38, 0.0);

fn joined(a: Partial, b: Partial) -> Partial {
    let peak = max(a.peak, b.peak);
    let fades = exp(vec2(a.peak, b.peak) - peak);
    return Partial(a.sum * fades.x + b.sum * fades.y, peak, a.mass * fades.x + b.mass * fades.y);
}

// A split past the last has the peak of nothing, so it fades away. One with no mass may have written no sums.
fn partial_of(item: MergeItem, split: u32, head: u32, quad: u32) -> Partial {
    let at = partial_at(item.first_slot + min(split, item.slots - 1u), head);
    let summary = partials[at + HEAD_QUADS];
    let sum = select(partials[at + quad], vec4(0.0), summary.y == 0.0);
    return Partial(sum, select(NOTHING.peak, summary.x, split < item.slots), summary.y);
}

@compute @workgroup_size(SPLIT_LANES * GROUP_QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let item = work[group.y];
    let head = group.x * GROUP_HEADS + local % GROUP_QUADS / HEAD_QUADS;
    let quad = local % HEAD_QUADS;
    let first = local / GROUP_QUADS;
    var all = partial_of(item, first, min(head, HEADS - 1u), quad);
    // Each turn takes four splits, so that their loads overlap.
    for (var split = first + SPLIT_LANES; split < item.slots; split += 4u * SPLIT_LANES) {
        #for i in range(4)
        let partial_{{ i }} = partial_of(item, split + {{ i }}u * SPLIT_LANES, min(head, HEADS - 1u), quad);
        #endfor
        all = joined(all, joined(joined(partial_0, partial_1), joined(partial_2, partial_3)));
    }
    #if split_lanes > 1
    shares[local] = all;
    workgroupBarrier();
    #endif
    if first == 0u && head < HEADS {
        for (var lane = 1u; lane < SPLIT_LANES; lane++) {
            all = joined(all, shares[lane * GROUP_QUADS + local]);
        }
        write_head(item.row, head, quad, all.sum, all.peak, all.mass);
    }
}
