// A unit is a chunk of indices for each span, a chunk of signs for each two spans, and the half d. The top nibble of a
// group's signs is its scale.

fn iq3_xxs_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_half(unit, 6u, 0u));
}

fn iq3_xxs_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, index), chunk(unit, 4u + index / 2u), vec4(0u), vec4(0u));
}

fn iq3_xxs_group(indices: vec2<u32>, signs: u32) -> array<vec4<u32>, 2> {
    let first = four_entries(IQ3_XXS_CODEBOOK, 8u, indices.x, 0u);
    return signed_sizes(array(first, four_entries(IQ3_XXS_CODEBOOK, 8u, indices.y, 0u)), complete_signs(signs));
}

fn iq3_xxs_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let signs = select_pair(stored[1], index);
    let scale = nibble_scales(signs.xxyy >> vec4(28u), unpack_halves(head.x).x / 2.0);
    return span_of_groups(iq3_xxs_group(stored[0].xy, signs.x), iq3_xxs_group(stored[0].zw, signs.y), scale, 64.0);
}
