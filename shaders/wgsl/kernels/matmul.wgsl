// The register-tiled matmul in f32, which needs no device feature.

#from "common/decode.wgsl" import weight_quad

// [tokens rounded up to a whole tile, COLUMNS]
@group(0) @binding(2) var<storage, read> input: array<vec4<f32>>;

#macro multiply_span(part)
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
#endmacro

#include "common/register_tiles.wgsl"
