// A unit is a chunk of indices for each two spans, a chunk with 16 bits for each group, and 2 words with sixteen 3-bit
// scales and d. A group's bits are the rest of its indices, and then one for each 8 weights that adds an eighth to
// their values where the others take it away.

fn iq1_m_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 2u);
}

fn iq1_m_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, index / 2u), vec4(spare_word(unit, 3u, 0u), spare_word(unit, 3u, 1u), 0u, 0u), vec4(0u), vec4(0u));
}

// Gives 4 * (value + 1), and 1 more where the eighth is added.
fn iq1_m_group(indices: u32, rest: u32) -> array<vec4<u32>, 2> {
    let adds = bitcast<vec4<u32>>(bitcast<vec4<i32>>(vec4(rest) << vec4(19u, 18u, 17u, 16u)) >> vec4(31u));
    let entries = four_entries(IQ1_M_CODEBOOK, 11u, indices, rest);
    return split_octets(entries | (adds & vec4(0x11111111u)), 4u, 0x0f0f0f0fu);
}

fn iq1_m_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let indices = select_pair(stored[0], index);
    let rest = select_word(head, index);
    let words = stored[1].xy;
    let scales = select(words.x, (words.x >> 24u) | (words.y << 8u), index >= 2u) >> (index % 2u * 12u);
    let scale = nibble_scales((vec4(scales) >> vec4(0u, 3u, 6u, 9u)) & vec4(7u), unpack_halves(words.y).y / 2.0);
    return span_of_groups(iq1_m_group(indices.x, rest), iq1_m_group(indices.y, rest >> 16u), scale, 4.5);
}
