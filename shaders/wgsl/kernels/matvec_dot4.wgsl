// Mat-vec with packed int8 dot products, and no conversion of weights.
//
// Each 32 values of the input become 16-bit integers with one scale, and are staged as a plane of high bytes and one of
// low. One plane would be faster still, but then a token's results would depend on whether it shared a batch.

// A lane stages half of a span at a time.
const ITEM_QUADS = 8u;
// The largest integer whose two bytes are both signed.
const LARGEST = 127.0 * 256.0 + 127.0;

// The sums are of each 16 values, and then of all 32.
struct Planes { high: array<vec4<u32>, 2>, low: array<vec4<u32>, 2>, sums: vec3<f32>, scale: f32 }

// The input of one round is [token][half of a span].
var<workgroup> staged: array<Planes, TOKENS * ROUND_ITEMS>;

// Gives four values' high bytes and their low bytes. Adding 1.5 * 2^23 leaves an integer in a float's last bits, and 128
// more carries into the high byte wherever the low byte is negative.
fn split_bytes(x: vec4<f32>, factor: f32) -> vec2<u32> {
    let bits = bitcast<vec4<u32>>(fma(x, vec4(factor), vec4(0x1.8p23f + 128.0)));
    let pairs = (bits.xy & vec2(0xffffu)) | (bits.zw << vec2(16u));
    let even = vec2(pairs.x >> 8u, pairs.x) & vec2(0x00ff00ffu);
    return (even | (vec2(pairs.y, pairs.y << 8u) & vec2(0xff00ff00u))) ^ vec2(0u, 0x80808080u);
}

fn stage_item(item: u32, x: array<vec4<f32>, ITEM_QUADS>) {
    let peaks = max(max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3]))), max(max(abs(x[4]), abs(x[5])), max(abs(x[6]), abs(x[7]))));
    let peak = max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), 1e-30);
    let sums = vec2(dot(x[0] + x[1] + x[2] + x[3], vec4(1.0)), dot(x[4] + x[5] + x[6] + x[7], vec4(1.0)));
    let sum = sums.x + sums.y;
    var planes: Planes;
    #for quad in elements(8)
    let bytes_{{ quad }} = split_bytes(x[{{ quad }}], LARGEST / peak);
    planes.high[{{ quad.vector }}][{{ quad.component }}] = bytes_{{ quad }}.x;
    planes.low[{{ quad.vector }}][{{ quad.component }}] = bytes_{{ quad }}.y;
    #endfor
    planes.sums = vec3(sums, sum);
    // Rounding to integers would hide a NaN. It survives in the sum, and so in the scale.
    planes.scale = select(peak / LARGEST, sum, (bitcast<u32>(sum) & 0x7fffffffu) >= 0x7f800000u);
    staged[item] = planes;
}

// Adds the product of half of a span of one token's input with one stream. That is quarters `a` and `b`.
#macro multiply_stream(sum, span, format, a, b)
#if format.scale_weights == 32
let high = add_dot16(add_dot16(0, {{ span }}.bytes[{{ a }}], x.high[0]), {{ span }}.bytes[{{ b }}], x.high[1]);
let whole = add_dot16(add_dot16(high << 8u, {{ span }}.bytes[{{ a }}], x.low[0]), {{ span }}.bytes[{{ b }}], x.low[1]);
{{ sum }} = fma(f32(whole) * {{ span }}.scale[{{ a }}], x.scale, {{ sum }});
#if format.biased
{{ sum }} = fma({{ span }}.bias[{{ a }}], x.sums.z, {{ sum }});
#endif
#else
let first = add_dot16(add_dot16(0, {{ span }}.bytes[{{ a }}], x.high[0]) << 8u, {{ span }}.bytes[{{ a }}], x.low[0]);
let second = add_dot16(add_dot16(0, {{ span }}.bytes[{{ b }}], x.high[1]) << 8u, {{ span }}.bytes[{{ b }}], x.low[1]);
{{ sum }} = fma(fma(f32(first), {{ span }}.scale[{{ a }}], f32(second) * {{ span }}.scale[{{ b }}]), x.scale, {{ sum }});
{{ sum }} = fma({{ span }}.bias[{{ a }}], x.sums.x, fma({{ span }}.bias[{{ b }}], x.sums.y, {{ sum }}));
#endif
#endmacro

#macro multiply_token(half, token)
let x = staged[{{ token.index }}u * ROUND_ITEMS + span * 2u + {{ half.index }}u];
#for p in token.products
{
    {{ multiply_stream(p.sum, p.span, p.format, half.a, half.b) }}
}
#endfor
#endmacro

#macro multiply_half(half)
let span = slice * SPANS + {{ half.span }}u;
#for bunch in half.bunches
if {{ bunch.is_present }} {
    #for token in bunch.tokens
    {
        {{ multiply_token(half, token) }}
    }
    #endfor
}
#endfor
#endmacro

#include "common/rounds.wgsl"
