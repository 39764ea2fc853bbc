// Makes a matmul's input from a row of activations: the RMS norm, then the form that the matmul's tier reads.
// Grid: (rows of the output): the tokens, or for experts what `group` made of their choices.

#include "common/vectors.wgsl"

@group(0) @binding(1) var<storage, read> input: array<vec4<f32>>;
#if operand == "int8"
#include "common/rounded.wgsl"
@group(0) @binding(2) var<storage, read_write> output: array<RoundedSpan>;
#elif operand == "f16"
#include "common/half_tiles.wgsl"
#include "common/exact_halves.wgsl"
@group(0) @binding(2) var<storage, read_write> output: array<vec2<u32>>;
#else
@group(0) @binding(2) var<storage, read_write> output: array<vec4<f32>>;
#endif
#if choices_per_input
@group(0) @binding(3) var<storage, read> groups: array<vec2<u32>>;
#endif

const THREADS = 64u;
const ROW_QUADS = {{ columns }}u / 4u;
const ROW_SPANS = (ROW_QUADS + 15u) / 16u;

var<workgroup> shares: array<f32, THREADS>;

fn norm_scale(token: u32, local: u32) -> f32 {
    #if norm
    var square = 0.0;
    for (var i = local; i < ROW_QUADS; i += THREADS) {
        let x = input[token * ROW_QUADS + i];
        square = add_dot(square, x, x);
    }
    shares[local] = square;
    workgroupBarrier();
    var sum = 0.0;
    for (var i = 0u; i < THREADS; i++) {
        sum += shares[i];
    }
    return inverseSqrt(sum / f32(ROW_QUADS * 4u) + {{ norm.epsilon }});
    #else
    return 1.0;
    #endif
}

// Gives quad `index` of a token's row after the norm, and zero past the row's end.
fn normed(token: u32, index: u32, scale: f32) -> vec4<f32> {
    if index >= ROW_QUADS {
        return vec4(0.0);
    }
    return input[token * ROW_QUADS + index]{% if norm %} * scale * vector_quad({{ norm.gain_at }}u, index){% endif %};
}

#if operand == "int8"
#include "common/round_block.wgsl"

fn rounded_span(token: u32, span: u32, scale: f32) -> RoundedSpan {
    #for quads in blocks
    let block_{{ loop.index0 }} = round_block(array(
        #for i in quads
        normed(token, span * 16u + {{ i }}u, scale),
        #endfor
    ));
    #endfor
    let bytes = array(block_0.bytes[0], block_0.bytes[1], block_1.bytes[0], block_1.bytes[1]);
    let sums = vec4(block_0.sums, block_1.sums);
    return RoundedSpan(bytes, vec2(block_0.scale, block_1.scale), sums.xz + sums.yw, sums);
}
#elif operand == "f16"
var<workgroup> peaks: array<f32, THREADS>;

// The power of two that brings the row's largest value to between 2^13 and 2^14.
fn row_exponent(token: u32, local: u32, scale: f32) -> f32 {
    var mine = vec4(1e-20);
    for (var i = local; i < ROW_QUADS; i += THREADS) {
        mine = max(mine, abs(normed(token, i, scale)));
    }
    peaks[local] = max(max(mine.x, mine.y), max(mine.z, mine.w));
    workgroupBarrier();
    var peak = 0.0;
    for (var i = 0u; i < THREADS; i++) {
        peak = max(peak, peaks[i]);
    }
    return f32(bitcast<u32>(peak) >> 23u) - 140.0;
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let row = group.x;
    #if choices_per_input
    if groups[row].y == 0xffffffffu {
        return;
    }
    let token = groups[row].y / {{ choices_per_input }}u;
    #else
    let token = row;
    #endif
    let scale = norm_scale(token, local);
    #if operand == "int8"
    for (var span = local; span < ROW_SPANS; span += THREADS) {
        output[row * ROW_SPANS + span] = rounded_span(token, span, scale);
    }
    #elif operand == "f16"
    let exponent = row_exponent(token, local, scale);
    for (var i = local; i < ROW_SPANS * 16u; i += THREADS) {
        let x = normed(token, i, scale) * exp2(-exponent);
        output[half_quad_at(row, i)] = vec2(pack_halves(x.xy), pack_halves(x.zw));
    }
    if local == 0u {
        output[half_quad_at(row, EXPONENT_QUAD)] = vec2(pack_halves(vec2(exponent)));
    }
    #else
    for (var i = local; i < ROW_QUADS; i += THREADS) {
        output[row * ROW_QUADS + i] = normed(token, i, scale);
    }
    #endif
}
