// A unit is two blocks: a chunk each with the four planes of its 4-bit floats, and a half with both exponents.

fn mxfp4_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_half(unit, 2u, 0u));
}

fn mxfp4_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 0u), chunk(unit, 1u), vec4(0u), vec4(0u));
}

// Gives twice each value, plus 19. These 11 gates are the fewest that a search found, for any offset that fits 5 bits.
fn mxfp4_bytes(code: vec4<u32>) -> array<vec4<u32>, 2> {
    let same = ~(code.x ^ code.z);
    let a = code.y | same;
    let bit0 = code.z | same;
    let bit1 = code.y ^ code.z ^ blend_word(bit0, a, code.w);
    let bit2 = code.x ^ a ^ ((code.w & same) | bit1);
    let bit4 = ~(code.z & code.w);
    let bit3 = blend_word(blend_word(bit2, code.y, bit4), code.z & ~code.w, code.w);
    return five_bits(planes_to_nibbles(vec4(bit0, bit1, bit2, bit3)), bit4);
}

fn mxfp4_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let scale = bitcast<vec2<f32>>((head.xx << vec2(23u, 15u)) & vec2(0x7f800000u)) * 0.5;
    return span_of_blocks(mxfp4_bytes(stored[0]), mxfp4_bytes(stored[1]), scale, scale * -19.0);
}
