// What the attention kernels share: the heads, and where their input is.

#include "common/vectors.wgsl"

// The input is [tokens, PROJECTED_QUADS], with queries, keys, values and gates at the columns that `HeadInputs` gives.
@group(0) @binding(1) var<storage, read> projected: array<vec4<f32>>;

const PROJECTED_QUADS = {{ width }}u / 4u;
const HEAD_SIZE = {{ head_size }}u;
const HEAD_QUADS = HEAD_SIZE / 4u;
// This many query heads share each key-value head.
const GROUP = {{ group }}u;
const HEADS = {{ kv_heads }}u * GROUP;

fn head_at(row: u32, column: u32, head: u32) -> u32 {
    return row * PROJECTED_QUADS + column / 4u + head * HEAD_QUADS;
}
