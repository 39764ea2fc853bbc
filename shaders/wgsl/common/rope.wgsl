// Applies RoPE to queries and keys. The weights start with the angles for one position in 2^-32 turns, as [axis][pair]:
// first those for a short context, then those for a long one. A pair has an angle on just one axis.

const ROTATED_QUADS = {{ rope_dimensions }}u / 4u;
const AXIS_QUADS = ROTATED_QUADS / 2u;

// Each kernel sets this from its item.
var<private> rotation: Rotation;

// The product wraps at a whole turn, so the angle is exact at any position and inside the range where sin is accurate.
fn angles(four_pairs: u32) -> vec4<f32> {
    let at = rotation.is_long * {{ rope_axes }}u * AXIS_QUADS + four_pairs;
    var turns = weights[at] * rotation.time;
    #if rope_axes > 1
    turns += weights[at + AXIS_QUADS] * (rotation.time + (rotation.cell >> 16u));
    turns += weights[at + 2u * AXIS_QUADS] * (rotation.time + (rotation.cell & 0xffffu));
    #endif
    return vec4<f32>(bitcast<vec4<i32>>(turns)) * (6.283185307179586 / 4294967296.0);
}

// Rotates a quad whose pairs are neighbours.
fn turn_neighbours(x: vec4<f32>, quad: u32) -> vec4<f32> {
    let four = angles(quad / 2u);
    let angle = select(four.xy, four.zw, quad % 2u == 1u);
    return (x * cos(angle).xxyy + vec4(-x.y, x.x, -x.w, x.z) * sin(angle).xxyy) * {{ rope_magnitude }};
}

#for name, norm in [("query", query_norm), ("key", key_norm)]
fn {{ name }}_quad(at: u32, quad: u32) -> vec4<f32> {
    return projected[at + quad]{% if norm %} * vector_quad({{ norm.gain_at }}u, quad){% endif %};
}

// Rotates one quad of the head that starts at `at`. It has its norm's gain, but not yet its divisor.
fn rotated_{{ name }}(at: u32, quad: u32) -> vec4<f32> {
    let x = {{ name }}_quad(at, quad);
    if quad >= ROTATED_QUADS {
        return x;
    }
    #if half_split
    let pairs = quad % AXIS_QUADS;
    let angle = angles(pairs);
    let other = {{ name }}_quad(at, (quad + AXIS_QUADS) % ROTATED_QUADS);
    return (x * cos(angle) + select(other, -other, quad == pairs) * sin(angle)) * {{ rope_magnitude }};
    #else
    return turn_neighbours(x, quad);
    #endif
}
#endfor
