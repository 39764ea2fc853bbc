// Where attention's results go.

#include "common/activations.wgsl"

// The output is [tokens, heads, HEAD_SIZE].
@group(0) @binding(2) var<storage, read_write> output: array<vec4<f32>>;
// The splits leave their results for `merge` as [heads, splits, PARTIAL_QUADS].
@group(0) @binding(3) var<storage, read_write> partials: array<vec4<f32>>;

const OUTPUT_QUADS = {{ all_kv_heads }}u * GROUP * HEAD_QUADS;
// What a split leaves for a head: its weighted values, then its largest score and its total weight.
const PARTIAL_QUADS = HEAD_QUADS + 1u;

// Finishes one quad of a head. `sum` adds up weighted values and `mass` the weights, each being exp(score - peak).
fn write_head(token: u32, head: u32, quad: u32, sum: vec4<f32>, peak: f32, mass: f32) {
    #if sinks_at is not none
    var result = sum / (mass + exp(min(vector_value({{ sinks_at }}u, head) - peak, 80.0)));
    #else
    var result = sum / mass;
    #endif
    #if gate is not none
    result *= sigmoid(projected[head_at(token, {{ gate }}u, head) + quad]);
    #endif
    output[(sequence.first_row + token) * OUTPUT_QUADS + head * HEAD_QUADS + quad] = result;
}
