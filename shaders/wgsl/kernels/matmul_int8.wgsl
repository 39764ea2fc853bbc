// The register-tiled matmul with packed int8 dot products: four multiply-adds an instruction.
// The input has been rounded to bytes, with a scale for every 32.

#set signed_bytes = true
#include "common/rounded.wgsl"

// [tokens rounded up to a whole tile, ROW_SPANS]
@group(0) @binding(2) var<storage, read> input: array<RoundedSpan>;

fn add_dot16(sum: i32, a: vec4<u32>, b: vec4<u32>) -> i32 {
    let half = dot4I8Packed(a.y, b.y) + (dot4I8Packed(a.x, b.x) + sum);
    return dot4I8Packed(a.w, b.w) + (dot4I8Packed(a.z, b.z) + half);
}

#macro multiply_span(part)
#for t in range(tokens)
{
    let x = input[(first_token + {{ t }}u) * ROW_SPANS + span];
    #for stream in part.streams
    #set w = "span_" ~ stream.id
    #set sum = "sums[%d][%d]" | format(t, stream.id)
    #for half in range(2)
    {
        #set a, b = 2 * half, 2 * half + 1
        let first = add_dot16(0, {{ w }}.bytes[{{ a }}], x.bytes[{{ a }}]);
        #if stream.format.scale_weights == 32
        let dot = f32(add_dot16(first, {{ w }}.bytes[{{ b }}], x.bytes[{{ b }}])) * {{ w }}.scale[{{ a }}];
        #if stream.format.biased
        {{ sum }} = fma({{ w }}.bias[{{ a }}], x.half_sums[{{ half }}], {{ sum }});
        #endif
        #else
        let second = add_dot16(0, {{ w }}.bytes[{{ b }}], x.bytes[{{ b }}]);
        let dot = fma(f32(first), {{ w }}.scale[{{ a }}], f32(second) * {{ w }}.scale[{{ b }}]);
        #if stream.format.biased
        {{ sum }} = fma({{ w }}.bias[{{ a }}], x.quarter_sums[{{ a }}], fma({{ w }}.bias[{{ b }}], x.quarter_sums[{{ b }}], {{ sum }}));
        #endif
        #endif
        {{ sum }} = fma(dot, x.scales[{{ half }}], {{ sum }});
    }
    #endfor
    #endfor
}
#endfor
#endmacro

#include "common/register_tiles.wgsl"
