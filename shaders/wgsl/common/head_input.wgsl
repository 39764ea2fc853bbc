// Where attention's inputs are.

#include "common/vectors.wgsl"

// The input is [tokens, PROJECTED_QUADS], with queries, keys, values and gates at the columns that `HeadInputs` gives.
@group(0) @binding(1) var<storage, read> projected: array<vec4<f32>>;

const PROJECTED_QUADS = {{ width }}u / 4u;

fn head_at(row: u32, column: u32, head: u32) -> u32 {
    return row * PROJECTED_QUADS + column / 4u + head * HEAD_QUADS;
}
