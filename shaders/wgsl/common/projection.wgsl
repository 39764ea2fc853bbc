// What mat-vec and matmul share. A projection is one or more parts that read the same input and write side by side in
// one output. A part is a matrix, or a gate and an up matrix. Each workgroup belongs to one part.
//
// With experts, a part's matrices are a stack of some of them, and the output has a row for each of a token's choices.
// A matrix for each head is the same, with every head chosen in order.

#include "common/weights.wgsl"
#include "common/activations.wgsl"
#include "common/step.wgsl"

@group(0) @binding(3) var<storage, read_write> output: array<f32>;

const COLUMNS = {{ columns }}u;
const ROW_SPANS = (COLUMNS + 63u) / 64u;
const NO_ROW = 0xffffffffu;

#if experts
#if experts.heads
const HEADS = {{ experts.heads }}u;

// Gives the head and the choice of a row of the input, which is [tile of TOKENS tokens][head][token].
fn route_of(input_row: u32) -> vec2<u32> {
    let head = input_row / TOKENS % HEADS;
    let token = input_row / (TOKENS * HEADS) * TOKENS + input_row % TOKENS;
    return vec2(head, select(NO_ROW, token * HEADS + head, token < this_step.tokens));
}
#else
// These are the choices that `route` wrote, for mat-vec, or that `group` sorted, for matmul. In both, x is the expert.
@group(0) @binding(4) var<storage, read> routes: array<vec2<u32>>;

fn route_of(input_row: u32) -> vec2<u32> {
    return routes[input_row];
}
#endif

// This is the row of the stack at which this workgroup's expert starts.
var<private> expert_row: u32;

// Sets `expert_row`. It returns false if the route is padding, or another dispatch holds its expert.
fn open_expert(route: u32) -> bool {
    let index = route_of(route).x - {{ experts.first }}u;
    expert_row = index * {{ parts[0].rows }}u;
    return index < {{ experts.count }}u;
}

fn output_row(input_row: u32) -> u32 {
    return route_of(input_row).y;
}
#else
const expert_row = 0u;

fn open_expert(route: u32) -> bool {
    return true;
}

// Gives the output's row for a row of a matmul's input, or NO_ROW if that is only padding.
fn output_row(input_row: u32) -> u32 {
    return select(NO_ROW, input_row, input_row < this_step.tokens);
}
#endif

#for part in parts
// Gives what one row's result is to be added to. It is apart from `finish` so that a kernel can load it early.
fn addend_{{ part.index }}(token: u32, row: u32) -> f32 {
    #if epilogue.kind == "accumulate"
    if token != NO_ROW {
        return output[token * {{ output_width }}u + {{ part.output_column }}u + row];
    }
    #endif
    return 0.0;
}

// Applies the bias and the epilogue to one row's products, one for each of the part's matrices, and stores the result.
fn finish_{{ part.index }}(token: u32, row: u32, addend: f32, products: array<f32, {{ part.matrices | length }}>) {
    #for matrix in part.matrices
    var value_{{ loop.index0 }} = products[{{ loop.index0 }}];
    #if matrix.bias_at is not none
    value_{{ loop.index0 }} += vector_value({{ matrix.bias_at }}u, expert_row + row);
    #endif
    #endfor
    let at = token * {{ output_width }}u + {{ part.output_column }}u + row;
    #if epilogue.kind == "store"
    output[at] = value_0;
    #elif epilogue.kind == "accumulate"
    output[at] = addend + value_0;
    #elif epilogue.kind == "gelu"
    output[at] = gelu(value_0);
    #elif epilogue.kind == "tanh_gelu"
    output[at] = gated_gelu(vec4(value_0), vec4(1.0)).x;
    #elif epilogue.kind == "softcap"
    output[at] = capped(vec4(value_0), {{ epilogue.by }}).x;
    #else
    output[at] = gated_{{ epilogue.by }}(vec4(value_0), vec4(value_1)).x;
    #endif
}
#endfor
