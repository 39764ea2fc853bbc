// Norms and gates DeltaNet's results in place, when no workgroup of it had a whole head. A lane has one quad.
// Grid: (value heads, tokens).

#include "common/vectors.wgsl"
#include "common/activations.wgsl"

@group(0) @binding(1) var<storage, read> projected: array<vec4<f32>>;
// The output is [tokens, value heads, QUADS].
@group(0) @binding(2) var<storage, read_write> output: array<vec4<f32>>;

const QUADS = {{ size }}u / 4u;

var<workgroup> squares: array<f32, QUADS>;

@compute @workgroup_size(QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) quad: u32) {
    let at = (group.y * {{ value_heads }}u + group.x) * QUADS + quad;
    let x = output[at];
    let gate = projected[(group.y * {{ width }}u + {{ gate }}u) / 4u + group.x * QUADS + quad];
    squares[quad] = dot(x, x);
    workgroupBarrier();
    var square = 0.0;
    for (var i = 0u; i < QUADS; i++) {
        square += squares[i];
    }
    let gain = vector_quad({{ norm.gain_at }}u, quad) * inverseSqrt(square / f32(QUADS * 4u) + {{ norm.epsilon }});
    output[at] = gated_silu(gate, x * gain);
}
