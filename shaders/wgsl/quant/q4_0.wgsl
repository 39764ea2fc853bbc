// A unit is two blocks: 2 chunks with a nibble of each in every byte, and a word with both scales.

fn q4_0_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 2u, 0u));
}

fn q4_0_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 0u), chunk(unit, 1u), vec4(0u), vec4(0u));
}

fn q4_0_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let scale = unpack_halves(head.x);
    return nibble_span(stored[0], stored[1], scale, scale * -8.0);
}
