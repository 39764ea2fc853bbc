// Mat-vec in f32, which needs no device feature. The inner loop is one conversion a weight, and one multiply-add a token.

#from "common/dequantize.wgsl" import unscaled_quad

// A lane stages a quarter of a span at a time.
const ITEM_QUADS = 4u;
// A span is 16 quads. One of padding keeps neighbouring slices in different banks of workgroup memory.
const SPAN_STRIDE = 17u;

// The input of one round is [token][span][quad], and its sums are [token][quarter].
var<workgroup> staged: array<vec4<f32>, TOKENS * ROUND_SPANS * SPAN_STRIDE>;
var<workgroup> quarter_sums: array<f32, TOKENS * ROUND_ITEMS>;

fn stage_item(item: u32, x: array<vec4<f32>, ITEM_QUADS>) {
    #for i in range(4)
    staged[item * 4u + item / 4u + {{ i }}u] = x[{{ i }}];
    #endfor
    #if biased
    let sum = x[0] + x[1] + x[2] + x[3];
    quarter_sums[item] = sum.x + sum.y + sum.z + sum.w;
    #endif
}

// Adds the product of one quad of a token's input with each stream. A scale or a bias applies once its last quad is in.
#macro multiply_quad(x)
let {{ x.name }} = staged[({{ x.token }}u * ROUND_SPANS + span) * SPAN_STRIDE + {{ x.quad }}u];
#for p in x.products
{{ p.dot }} = {% if p.starts_scale %}first_dot({% else %}add_dot({{ p.dot }}, {% endif %}{{ p.weights }}, {{ x.name }});
#if p.ends_scale
{{ p.sum }} = fma({{ p.dot }}, {{ p.span }}.scale[{{ x.quarter }}], {{ p.sum }});
#endif
#if p.ends_bias
{{ p.sum }} = fma(quarter_sums[{{ x.token }}u * ROUND_ITEMS + span * 4u + {{ x.quarter }}u], {{ p.span }}.bias[{{ x.quarter }}], {{ p.sum }});
#endif
#endfor
#endmacro

// Converts half of a span to floats once, and multiplies it by every token.
// A bunch of tokens advances side by side, since each sum waits for its own last multiply-add.
#macro multiply_half(half)
let span = slice * SPANS + {{ half.span }}u;
#for w in half.weights
let {{ w.name }} = {{ unscaled_quad(w.read, w.quad) }};
#endfor
#for bunch in half.bunches
if {{ bunch.is_present }} {
    var dots: array<array<f32, STREAMS>, TOKENS>;
    #for x in bunch.inputs
    {{ multiply_quad(x) }}
    #endfor
}
#endfor
#endmacro

#include "common/rounds.wgsl"
