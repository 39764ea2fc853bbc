// The register-tiled matmul with packed int8 dot products: four multiply-adds an instruction.
// The input has been rounded to bytes, with a scale for every 32. Grid: as in matmul.wgsl.

#from "common/decode.wgsl" import open_span
#set signed_bytes = true
#include "common/projection.wgsl"
#include "common/rounded.wgsl"

// [tokens rounded up to a whole tile, ROW_SPANS]
@group(0) @binding(2) var<storage, read> input: array<RoundedSpan>;

const TOKENS = {{ tokens }}u;
const LANES = {{ lanes }}u;
const STREAMS = {{ parts[0].streams | length }}u;

fn add_dot16(sum: i32, a: vec4<u32>, b: vec4<u32>) -> i32 {
    return dot4I8Packed(a.w, b.w) + (dot4I8Packed(a.z, b.z) + (dot4I8Packed(a.y, b.y) + (dot4I8Packed(a.x, b.x) + sum)));
}

#for part in parts
#set part_index = loop.index0
fn part_{{ part_index }}(group: u32, first_token: u32, lane: u32) {
    let first_row = group * LANES * {{ rows_per_lane }}u;
    #for stream in part.streams
    let row_{{ stream.id }} = min(first_row + {{ stream.row }}u * LANES + lane, {{ part.rows - 1 }}u);
    #endfor
    var sums = array<array<f32, STREAMS>, TOKENS>();

    for (var span = 0u; span < ROW_SPANS; span++) {
        #for stream in part.streams
        {{ open_span(stream.id, stream, "row_" ~ stream.id, "span") }}
        #endfor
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
    }
    #include "common/finish_tile.wgsl"
}
#endfor

#include "common/matmul_main.wgsl"
