// A unit is a chunk for each span, and the half d. Each group has a word of indices, and a word of signs whose top
// nibble is its scale.

fn iq2_xxs_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_half(unit, 4u, 0u));
}

fn iq2_xxs_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, index), vec4(0u), vec4(0u), vec4(0u));
}

fn iq2_xxs_group(words: vec2<u32>) -> array<vec4<u32>, 2> {
    return iq2_group(four_entries(IQ2_XXS_CODEBOOK, 8u, words.x, 0u), complete_signs(words.y));
}

fn iq2_xxs_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let scale = nibble_scales(stored[0].yyww >> vec4(28u), unpack_halves(head.x).x / 4.0);
    return span_of_groups(iq2_xxs_group(stored[0].xy), iq2_xxs_group(stored[0].zw), scale, 64.0);
}
