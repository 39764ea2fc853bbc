// Joins the splits of one token's attention. Grid: (query heads of this piece of the KV cache).

#include "common/heads.wgsl"
#include "common/head_output.wgsl"

@compute @workgroup_size(HEAD_QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) quad: u32) {
    let head = FIRST_KV_HEAD * GROUP + group.x;
    let count = splits().count;
    let first = head * count * PARTIAL_QUADS;
    var peak = partials[first + HEAD_QUADS].x;
    var sum = vec4(0.0);
    var mass = 0.0;
    for (var split = 0u; split < count; split++) {
        let at = first + split * PARTIAL_QUADS;
        let summary = partials[at + HEAD_QUADS];
        let fades = exp(vec2(peak, summary.x) - max(peak, summary.x));
        peak = max(peak, summary.x);
        sum = sum * fades.x + partials[at + quad] * fades.y;
        mass = mass * fades.x + summary.y * fades.y;
    }
    write_head(0u, head, quad, sum, peak, mass);
}
