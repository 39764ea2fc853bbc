// A unit is 8 chunks of eight floats' top halves. Two quads share a load.

fn bf16_quad(unit: Unit, index: u32) -> vec4<f32> {
    let halves = chunk(unit, index / 2u);
    let pair = select(halves.xy, halves.zw, index % 2u == 1u);
    return bitcast<vec4<f32>>(vec4(pair << vec2(16u), pair & vec2(0xffff0000u)).xzyw);
}
