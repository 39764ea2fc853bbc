// A unit is a chunk of indices for each two spans, a chunk with 16 bits for each group, and the half d. Those bits are
// the rest of the group's indices, its scale, and one that takes an eighth from its values where the others add it.

fn iq1_s_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 2u);
}

fn iq1_s_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, index / 2u), vec4(spare_half(unit, 3u, 0u)), vec4(0u), vec4(0u));
}

// Gives 4 * (value + 1).
fn iq1_s_group(indices: u32, rest: u32) -> array<vec4<u32>, 2> {
    return split_octets(four_entries(IQ1_S_CODEBOOK, 11u, indices, rest), 4u, 0x0f0f0f0fu);
}

fn iq1_s_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let indices = select_pair(stored[0], index);
    let rest = vec2(select_word(head, index)) >> vec2(0u, 16u);
    let scale = nibble_scales((rest.xxyy >> vec4(12u)) & vec4(7u), unpack_halves(stored[1].x).x / 2.0).xz;
    let bias = scale * select(vec2(-3.5), vec2(-4.5), (rest & vec2(0x8000u)) != vec2(0u));
    return span_of_blocks(iq1_s_group(indices.x, rest.x), iq1_s_group(indices.y, rest.y), scale, bias);
}
