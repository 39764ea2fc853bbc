// A projection of many tokens in register tiles, needing no device feature.
//
// A lane owns a few rows for TOKENS tokens, and decodes each weight once for all of them. Every lane of a workgroup
// reads the same input, which GPUs serve from a scalar cache or as a broadcast, so nothing is shared and nobody waits.
// Grid: (token tiles, row groups of all parts): workgroups that run together read the same weights.

#from "common/decode.wgsl" import open_span, weight_quad
#include "common/projection.wgsl"

// [tokens rounded up to a whole tile, COLUMNS]
@group(0) @binding(2) var<storage, read> input: array<vec4<f32>>;

const TOKENS = {{ tokens }}u;
const LANES = {{ lanes }}u;
const STREAMS = {{ parts[0].streams | length }}u;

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
        let at = first_token * (COLUMNS / 4u) + span * 16u;
        #for quarter in range(4)
        if COLUMNS % 64u == 0u || span * 64u + {{ quarter * 16 }}u < COLUMNS {
            #for stream in part.streams
            #for i in range(4)
            let w_{{ stream.id }}_{{ i }} = {{ weight_quad(stream.id, stream, quarter * 4 + i) }};
            #endfor
            #endfor
            #for t in range(tokens)
            #for i in range(4)
            {
                let x = input[at + {{ t }}u * (COLUMNS / 4u) + {{ quarter * 4 + i }}u];
                #for stream in part.streams
                sums[{{ t }}][{{ stream.id }}] = add_dot(sums[{{ t }}][{{ stream.id }}], w_{{ stream.id }}_{{ i }}, x);
                #endfor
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
