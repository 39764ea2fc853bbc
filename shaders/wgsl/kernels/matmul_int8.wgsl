// The register-tiled matmul with packed int8 dot products: four multiply-adds an instruction.
// The input has been rounded to bytes, with a scale for every 32.

#include "common/rounded.wgsl"

// The input is [tokens rounded up to a whole tile, ROW_SPANS].
@group(0) @binding(2) var<storage, read> input: array<RoundedSpan>;

// Adds the product of 32 values of token `t` with stream `s`. They are quarters `a` and `b` of the span.
#macro multiply_half(t, s, format, half, a, b)
let first = add_dot16(0, span_{{ s }}.bytes[{{ a }}], x.bytes[{{ a }}]);
#if format.scale_weights == 32
let dot = f32(add_dot16(first, span_{{ s }}.bytes[{{ b }}], x.bytes[{{ b }}])) * span_{{ s }}.scale[{{ a }}];
#else
let second = add_dot16(0, span_{{ s }}.bytes[{{ b }}], x.bytes[{{ b }}]);
let dot = fma(f32(first), span_{{ s }}.scale[{{ a }}], f32(second) * span_{{ s }}.scale[{{ b }}]);
#endif
#if format.biased and format.scale_weights == 32
sums[{{ t }}][{{ s }}] = fma(span_{{ s }}.bias[{{ a }}], x.half_sums[{{ half }}], sums[{{ t }}][{{ s }}]);
#elif format.biased
sums[{{ t }}][{{ s }}] = fma(span_{{ s }}.bias[{{ a }}], x.quarter_sums[{{ a }}], fma(span_{{ s }}.bias[{{ b }}], x.quarter_sums[{{ b }}], sums[{{ t }}][{{ s }}]));
#endif
sums[{{ t }}][{{ s }}] = fma(dot, x.scales[{{ half }}], sums[{{ t }}][{{ s }}]);
#endmacro

#macro multiply_span(part)
#for t in range(tokens)
{
    let x = input[(first_token + {{ t }}u) * ROW_SPANS + span];
    #for read, half in pairs(part.reads, halves)
    {
        {{ multiply_half(t, read.stream, read.matrix.format, half.index, half.a, half.b) }}
    }
    #endfor
}
#endfor
#endmacro

#include "common/register_tiles.wgsl"
