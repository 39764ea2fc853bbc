// Rounds first, since some drivers' packing truncates, and clamps, since packing a larger float is undefined.
fn pack_halves(x: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(clamp(x, vec2(-65504.0), vec2(65504.0)));
    return pack2x16float(bitcast<vec2<f32>>((bits + vec2(0x1000u)) & vec2(0xffffe000u)));
}
