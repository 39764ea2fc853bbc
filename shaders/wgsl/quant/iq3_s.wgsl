// A unit is a chunk of indices for each span, a chunk of signs for each two spans, 2 words with a nibble for the rest of
// each four indices, a word of eight scales, and the half d.

fn iq3_s_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 6u, 0u), spare_word(unit, 6u, 1u), spare_word(unit, 6u, 2u), spare_half(unit, 6u, 3u));
}

fn iq3_s_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, index), chunk(unit, 4u + index / 2u), vec4(0u), vec4(0u));
}

// An entry has n for the size 2n + 1. This gives 8 + n or 7 - n, which is half of the signed size away from 7.5.
fn iq3_s_group(indices: vec2<u32>, rest: u32, signs: u32) -> array<vec4<u32>, 2> {
    let minus = sign_bytes(signs);
    let eight = vec4(0x08080808u);
    return array(
        four_entries(IQ3_S_CODEBOOK, 9u, indices.x, rest) ^ (eight - minus[0]),
        four_entries(IQ3_S_CODEBOOK, 9u, indices.y, rest >> 4u) ^ (eight - minus[1]),
    );
}

fn iq3_s_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let rest = select_short(head.xy, index);
    let signs = select_pair(stored[1], index);
    let scale = nibble_scales(vec4(head.z >> (8u * index)) >> vec4(0u, 0u, 4u, 4u), unpack_halves(head.w).x * 4.0);
    let first = iq3_s_group(stored[0].xy, rest, signs.x);
    return span_of_groups(first, iq3_s_group(stored[0].zw, rest >> 8u, signs.y), scale, 7.5);
}
