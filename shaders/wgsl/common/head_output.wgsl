// Where attention's results go.

#include "common/activations.wgsl"

// The output is [tokens, heads, HEAD_SIZE].
@group(0) @binding(3) var<storage, read_write> output: array<vec4<f32>>;
// The splits leave their results for `merge` as [slot, heads, PARTIAL_QUADS].
@group(0) @binding(4) var<storage, read_write> partials: array<vec4<f32>>;

// What a split leaves for a head: its weighted values, then its largest score and its total weight.
const PARTIAL_QUADS = HEAD_QUADS + 1u;

fn partial_at(slot: u32, head: u32) -> u32 {
    return (slot * HEADS + head) * PARTIAL_QUADS;
}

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
