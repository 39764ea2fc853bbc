// A unit is two blocks: a chunk of nibbles each, a word of fifth bits each, and a word with both scales.

fn q5_0_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 2u, 0u), spare_word(unit, 2u, 1u), spare_word(unit, 2u, 2u), 0u);
}

fn q5_0_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 0u), chunk(unit, 1u), vec4(0u), vec4(0u));
}

fn q5_0_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let scale = unpack_halves(head.z);
    return span_of_blocks(five_bits(stored[0], head.x), five_bits(stored[1], head.y), scale, scale * -16.0);
}
