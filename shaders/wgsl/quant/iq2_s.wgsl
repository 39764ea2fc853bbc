// A unit is a chunk for each span, a chunk that they share, and the half d. Each group has a word of indices and a word
// of signs. The shared chunk has a byte for each group with the rest of its indices, and then sixteen scales.

fn iq2_s_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 4u);
}

fn iq2_s_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, index), vec4(spare_half(unit, 5u, 0u)), vec4(0u), vec4(0u));
}

fn iq2_s_group(words: vec2<u32>, rest: u32) -> array<vec4<u32>, 2> {
    return iq2_group(four_entries(IQ2_S_CODEBOOK, 10u, words.x, rest), words.y);
}

fn iq2_s_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let rest = select_short(head.xy, index);
    let nibbles = vec4(select_short(head.zw, index)) >> vec4(0u, 4u, 8u, 12u);
    let scale = nibble_scales(nibbles, unpack_halves(stored[1].x).x / 4.0);
    return span_of_groups(iq2_s_group(stored[0].xy, rest), iq2_s_group(stored[0].zw, rest >> 8u), scale, 64.0);
}
