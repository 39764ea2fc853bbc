// Where attention's results go.

#include "common/activations.wgsl"
#include "common/partials.wgsl"

// The output is [tokens, heads, HEAD_SIZE].
@group(0) @binding(4) var<storage, read_write> output: array<vec4<f32>>;

// Finishes one quad of a head. `sum` adds up weighted values and `mass` the weights, each being exp(score - peak).
fn write_head(row: u32, head: u32, quad: u32, sum: vec4<f32>, peak: f32, mass: f32) {
    #if sinks_at is not none
    var result = sum / (mass + exp(min(vector_value({{ sinks_at }}u, head) - peak, 80.0)));
    #else
    var result = sum / mass;
    #endif
    #if gate is not none
    result *= sigmoid(projected[head_at(row, {{ gate }}u, head) + quad]);
    #endif
    output[(row * HEADS + head) * HEAD_QUADS + quad] = result;
}
