// Makes a matmul's input from a row of activations: the RMS norm, then the form that the matmul's tier reads.
// Grid: (rows of the output): the tokens, or for experts what `group` made of their choices. With a matrix for each
// head it is (tokens, heads).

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

const THREADS = 256u;
const ROW_QUADS = {{ columns }}u / 4u;
const ROW_SPANS = (ROW_QUADS + 15u) / 16u;
// A reduction over all lanes takes two stages: FOLD values become one, and then the FOLD results do.
const FOLD = 16u;

var<workgroup> shares: array<vec2<f32>, THREADS + FOLD>;

// Gives quad `index` of a token's row, and zero past the row's end.
fn quad_of(token: u32, index: u32) -> vec4<f32> {
    return select(vec4(0.0), input[token * ROW_QUADS + min(index, ROW_QUADS - 1u)], index < ROW_QUADS);
}

fn gained(x: vec4<f32>, index: u32) -> vec4<f32> {
    return x{% if norm %} * vector_quad({{ norm.gain_at }}u, min(index, ROW_QUADS - 1u)){% endif %};
}

// Adds up the x of FOLD shares, and takes the largest y.
fn fold(first: u32, step: u32) -> vec2<f32> {
    var all = vec2(0.0);
    for (var i = 0u; i < FOLD; i++) {
        let share = shares[first + i * step];
        all = vec2(all.x + share.x, max(all.y, share.y));
    }
    return all;
}

// Gives the factor of the row's norm, and the row's largest size after the norm.
fn measure(token: u32, local: u32) -> vec2<f32> {
    var square = 0.0;
    var peaks = vec4(0.0);
    // Each turn takes four quads, so that their loads overlap.
    for (var first = local; first < ROW_QUADS; first += 4u * THREADS) {
        #for i in range(4)
        let x_{{ i }} = quad_of(token, first + {{ i }}u * THREADS);
        square = add_dot(square, x_{{ i }}, x_{{ i }});
        peaks = max(peaks, abs(gained(x_{{ i }}, first + {{ i }}u * THREADS)));
        #endfor
    }
    shares[local] = vec2(square, max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
    workgroupBarrier();
    if local < FOLD {
        shares[THREADS + local] = fold(local, FOLD);
    }
    workgroupBarrier();
    let all = fold(THREADS, 1u);
    let scale = {% if norm %}inverseSqrt(all.x / f32(ROW_QUADS * 4u) + {{ norm.epsilon }}){% else %}1.0{% endif %};
    return vec2(scale, all.y * scale);
}

fn normed(token: u32, index: u32, scale: f32) -> vec4<f32> {
    return gained(quad_of(token, index) * scale, index);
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
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    #if by_head
    let token = group.x * {{ by_head.used }}u + group.y;
    let row = (group.x / {{ by_head.tile }}u * {{ by_head.used }}u + group.y) * {{ by_head.tile }}u + group.x % {{ by_head.tile }}u;
    #elif choices_per_input
    let row = group.x;
    if groups[row].y == 0xffffffffu {
        return;
    }
    let token = groups[row].y / {{ choices_per_input }}u;
    #else
    let row = group.x;
    let token = row;
    #endif
    let measures = {{ "measure(token, local)" if norm or operand == "f16" else "vec2(1.0)" }};
    let scale = measures.x;
    #if operand == "int8"
    for (var span = local; span < ROW_SPANS; span += THREADS) {
        output[row * ROW_SPANS + span] = rounded_span(token, span, scale);
    }
    #elif operand == "f16"
    // This power of two brings the row's largest value to just below 2^{{ top }}.
    let exponent = f32(bitcast<u32>(max(measures.y, 1e-20)) >> 23u) - (126.0 + {{ top }}.0);
    for (var i = local; i < ROW_SPANS * 16u; i += THREADS) {
        let x = normed(token, i, scale) * exp2(-exponent);
        output[half_quad_at(row, i)] = vec2(pack_halves(x.xz), pack_halves(x.yw));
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
