// The register-tiled matmul in f32, which needs no device feature.

#from "common/dequantize.wgsl" import weight_quad

// The input is [tokens rounded up to a whole tile, COLUMNS].
@group(0) @binding(2) var<storage, read> input: array<vec4<f32>>;

// Adds the product of one quad of token `t` with each stream.
#macro multiply_quad(reads, t, quad)
let x = input[at + {{ t }}u * (COLUMNS / 4u) + {{ quad }}u];
#for read in reads
sums[{{ t }}][{{ read.stream }}] = add_dot(sums[{{ t }}][{{ read.stream }}], w_{{ read.stream }}_{{ quad.component }}, x);
#endfor
#endmacro

#macro multiply_span(part)
let at = first_token * (COLUMNS / 4u) + span * 16u;
#for quarter in quarters
if COLUMNS % 64u == 0u || span * 64u + {{ quarter.column }}u < COLUMNS {
    #for read, quad in pairs(part.reads, quarter.quads)
    let w_{{ read.stream }}_{{ quad.component }} = {{ weight_quad(read, quad) }};
    #endfor
    #for t, quad in pairs(range(tokens), quarter.quads)
    {
        {{ multiply_quad(part.reads, t, quad) }}
    }
    #endfor
}
#endfor
#endmacro

#include "common/register_tiles.wgsl"
