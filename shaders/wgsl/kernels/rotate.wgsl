// Norms and rotates the queries of tiled attention, so that its workgroups need not each do so. A lane has one quad.
// Grid: (query heads / GROUP_HEADS, items).

#include "common/exact_halves.wgsl"
#include "common/heads.wgsl"
#include "common/head_input.wgsl"
#include "common/rope.wgsl"
#include "common/queries.wgsl"
#include "common/rotated_queries.wgsl"
#include "common/token_items.wgsl"
#set step_binding = 4
#include "common/step.wgsl"

@group(0) @binding(3) var<storage, read_write> queries: array<{{ "vec2<u32>" if halves else "vec4<f32>" }}>;

const GROUP_HEADS = {{ group_heads }}u;

var<workgroup> squares: array<f32, GROUP_HEADS * HEAD_QUADS>;

@compute @workgroup_size(GROUP_HEADS * KEY_QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let item = work[group.y];
    rotation = item.rotation;
    let head = group.x * GROUP_HEADS + local / KEY_QUADS;
    let quad = local % KEY_QUADS;
    var x = whole_query(item.row, min(head, HEADS - 1u), quad);
    #if query_norm
    let at = head_at(item.row, {{ query }}u, min(head, HEADS - 1u));
    squares[local] = dot(projected[at + quad], projected[at + quad]);
    workgroupBarrier();
    var square = 0.0;
    for (var i = 0u; i < HEAD_QUADS; i++) {
        square += squares[local - quad + i];
    }
    x *= inverseSqrt(square / f32(HEAD_SIZE) + {{ query_norm.epsilon }});
    #endif
    if head < HEADS {
        let to = query_quad_at(head / GROUP, item.row * GROUP + head % GROUP, quad);
        queries[to] = {{ "vec2(pack_halves(x.xy), pack_halves(x.zw))" if halves else "x" }};
    }
}
