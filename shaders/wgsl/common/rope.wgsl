// Applies RoPE to queries and keys. The weights start with each pair's angle for one position, in 2^-32 turns: first
// the angles for a short context, then those for a long one.

const ROTATED_QUADS = {{ rope_dimensions }}u / 4u;

// This is 1 if the sequence takes the angles for a long context. Each kernel sets it from its item.
var<private> is_long: u32;

// The product wraps at a whole turn, so the angle is exact at any position and inside the range where sin is accurate.
fn angles(position: u32, four_pairs: u32) -> vec4<f32> {
    let turns = weights[is_long * (ROTATED_QUADS / 2u) + four_pairs];
    return vec4<f32>(bitcast<vec4<i32>>(turns * position)) * (6.283185307179586 / 4294967296.0);
}

#for name, norm in [("query", query_norm), ("key", key_norm)]
fn {{ name }}_quad(at: u32, quad: u32) -> vec4<f32> {
    return projected[at + quad]{% if norm %} * vector_quad({{ norm.gain_at }}u, quad){% endif %};
}

// Rotates one quad of the head that starts at `at`. It has its norm's gain, but not yet its divisor.
fn rotated_{{ name }}(at: u32, quad: u32, position: u32) -> vec4<f32> {
    let x = {{ name }}_quad(at, quad);
    if quad >= ROTATED_QUADS {
        return x;
    }
    #if half_split
    let pairs = quad % (ROTATED_QUADS / 2u);
    let angle = angles(position, pairs);
    let other = {{ name }}_quad(at, (quad + ROTATED_QUADS / 2u) % ROTATED_QUADS);
    let turned = x * cos(angle) + select(other, -other, quad == pairs) * sin(angle);
    #else
    let four = angles(position, quad / 2u);
    let angle = select(four.xy, four.zw, quad % 2u == 1u);
    let turned = x * cos(angle).xxyy + vec4(-x.y, x.x, -x.w, x.z) * sin(angle).xxyy;
    #endif
    return turned * {{ rope_magnitude }};
}
#endfor
