// A unit is two blocks: a chunk each with the four planes of its indices, and a word with both scales.

fn iq4_nl_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 2u, 0u));
}

fn iq4_nl_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 0u), chunk(unit, 1u), vec4(0u), vec4(0u));
}

fn iq4_nl_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    return iq4_span(stored, unpack_halves(head.x));
}
