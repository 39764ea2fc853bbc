// A unit is 16 chunks of four floats.

fn f32_quad(unit: Unit, index: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(chunk(unit, index));
}
