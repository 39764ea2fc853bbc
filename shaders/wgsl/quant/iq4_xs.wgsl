// A unit is 8 chunks of indices like IQ4_NL's, a word with d and the top 2 bits of 8 scales, and a word with
// those scales' low nibbles.

fn iq4_xs_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 8u, 0u), spare_word(unit, 8u, 1u), 0u, 0u);
}

fn iq4_xs_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 2u * index), chunk(unit, 2u * index + 1u), vec4(0u), vec4(0u));
}

fn iq4_xs_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let groups = 2u * index + vec2(0u, 1u);
    let low = (head.yy >> (4u * groups)) & vec2(15u);
    let high = (head.xx >> (12u + 2u * groups)) & vec2(48u);
    let d = unpack_halves(head.x).x;
    return iq4_span(stored, fma(vec2<f32>(low | high), vec2(d), vec2(d * -32.0)));
}
