// A unit is two blocks: 4 chunks of signed bytes, and a word with both scales.

fn q8_0_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 4u, 0u));
}

fn q8_0_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 0u), chunk(unit, 1u), chunk(unit, 2u), chunk(unit, 3u));
}

fn q8_0_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    return Span(array(stored[0], stored[1], stored[2], stored[3]), unpack_halves(head.x).xxyy, vec4(0.0));
}
