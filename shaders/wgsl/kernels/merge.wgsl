// Joins the splits of each token whose attention was split. Grid: (query heads, items).

#include "common/heads.wgsl"
#include "common/head_output.wgsl"

// One token, and the slots of `partials` that its splits filled.
struct MergeItem { row: u32, first_slot: u32, slots: u32 }

@group(0) @binding(2) var<storage, read> work: array<MergeItem>;

@compute @workgroup_size(HEAD_QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) quad: u32) {
    let head = group.x;
    let item = work[group.y];
    var peak = partials[partial_at(item.first_slot, head) + HEAD_QUADS].x;
    var sum = vec4(0.0);
    var mass = 0.0;
    for (var split = 0u; split < item.slots; split++) {
        let at = partial_at(item.first_slot + split, head);
        let summary = partials[at + HEAD_QUADS];
        let fades = exp(vec2(peak, summary.x) - max(peak, summary.x));
        peak = max(peak, summary.x);
        sum = sum * fades.x + partials[at + quad] * fades.y;
        mass = mass * fades.x + summary.y * fades.y;
    }
    write_head(item.row, head, quad, sum, peak, mass);
}
