// A unit is Q4_0's, and a word with both biases.

fn q4_1_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 2u, 0u), spare_word(unit, 2u, 1u), 0u, 0u);
}

fn q4_1_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 0u), chunk(unit, 1u), vec4(0u), vec4(0u));
}

fn q4_1_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    return nibble_span(stored[0], stored[1], unpack_halves(head.x), unpack_halves(head.y));
}
