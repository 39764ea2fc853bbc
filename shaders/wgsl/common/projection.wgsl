// What mat-vec and matmul share. A projection is one or more parts that read the same input and write side by side in
// one output. A part is a matrix, or a gate and an up matrix. Each workgroup belongs to one part.

#include "common/weights.wgsl"
#include "common/step.wgsl"

@group(0) @binding(3) var<storage, read_write> output: array<f32>;

const COLUMNS = {{ columns }}u;
const ROW_SPANS = (COLUMNS + 63u) / 64u;

// The exponent is limited because some GPUs divide by infinity badly.
fn silu(x: f32) -> f32 {
    return x / (1.0 + exp(min(-x, 80.0)));
}

#for part in parts
// Takes one row's product with each of the part's matrices.
fn finish_{{ loop.index0 }}(token: u32, row: u32, products: array<f32, {{ part.matrices | length }}>) {
    #for matrix in part.matrices
    var value_{{ loop.index0 }} = products[{{ loop.index0 }}];
    #if matrix.bias_at is not none
    value_{{ loop.index0 }} += vector_value({{ matrix.bias_at }}u, row);
    #endif
    #endfor
    let at = token * {{ output_width }}u + {{ part.output_column }}u + row;
    #if epilogue == "store"
    output[at] = value_0;
    #elif epilogue == "accumulate"
    output[at] += value_0;
    #else
    output[at] = {{ epilogue }}(value_0) * value_1;
    #endif
}
#endfor
