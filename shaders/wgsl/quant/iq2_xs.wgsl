// A unit is a chunk for each span, 2 words of scales, and the half d. Each group has a word of indices, and a word of
// signs whose top nibble is the rest of those indices.

fn iq2_xs_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 4u, 0u), spare_word(unit, 4u, 1u), spare_half(unit, 4u, 2u), 0u);
}

fn iq2_xs_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, index), vec4(0u), vec4(0u), vec4(0u));
}

fn iq2_xs_group(words: vec2<u32>) -> array<vec4<u32>, 2> {
    return iq2_group(four_entries(IQ2_XS_CODEBOOK, 9u, words.x, words.y >> 28u), complete_signs(words.y));
}

fn iq2_xs_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let nibbles = vec4(select_short(head.xy, index)) >> vec4(0u, 4u, 8u, 12u);
    let scale = nibble_scales(nibbles, unpack_halves(head.z).x / 4.0);
    return span_of_groups(iq2_xs_group(stored[0].xy), iq2_xs_group(stored[0].zw), scale, 64.0);
}
