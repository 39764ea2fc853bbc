// Copies each token's row of a table into the residual stream. A lane dequantizes one span.
// Grid: (spans / 64, tokens). A table that is split takes a dispatch for each piece, which skips the others' tokens.

#from "common/dequantize.wgsl" import load_span, dequantize_span, weight_quad
#include "common/weights.wgsl"

@group(0) @binding(1) var<storage, read> tokens: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4<f32>>;

const ROW_QUADS = {{ columns }}u / 4u;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = tokens[id.y] - {{ first_row }}u;
    let first_quad = id.x * 16u;
    if row >= {{ rows }}u || first_quad >= ROW_QUADS {
        return;
    }
    {{ load_span(read) }}
    {{ dequantize_span(read) }}
    #for quad in elements(16)
    if first_quad + {{ quad }}u < ROW_QUADS {
        output[id.y * ROW_QUADS + first_quad + {{ quad }}u] = ({{ weight_quad(read, quad) }}) * {{ scale }};
    }
    #endfor
}
