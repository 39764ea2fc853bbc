// A unit is 8 chunks of eight halves. Two quads share a load.

fn f16_quad(unit: Unit, index: u32) -> vec4<f32> {
    let halves = chunk(unit, index / 2u);
    let pair = select(halves.xy, halves.zw, index % 2u == 1u);
    #if rounds_weights
    return vec4(unpack2x16float(pair.x), unpack2x16float(pair.y));
    #else
    return vec4(unpack_halves(pair.x), unpack_halves(pair.y));
    #endif
}
