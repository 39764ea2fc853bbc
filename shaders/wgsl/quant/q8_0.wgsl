// A unit is two blocks: 4 chunks of signed bytes, and a word with both scales.

fn q8_0_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 4u, 0u));
}

fn q8_0_span(unit: Unit, head: vec4<u32>, index: u32) -> Span {
    let bytes = array(chunk(unit, 0u), chunk(unit, 1u), chunk(unit, 2u), chunk(unit, 3u));
    return Span(bytes, unpack2x16float(head.x).xxyy, vec4(0.0));
}
