// A unit is the file's block: Q4_K's, with 2 chunks of fifth bits after the first. Bit g of a byte is group g's.

fn q5_k_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 0u);
}

fn q5_k_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 3u + 2u * index), chunk(unit, 4u + 2u * index), chunk(unit, 1u), chunk(unit, 2u));
}

// Moves a group's bits to bit 4. Where the group is a constant, one of the shifts is by nothing.
fn q5_k_fifth(bits: vec4<u32>, group: u32) -> vec4<u32> {
    return ((bits << vec4(4u - min(group, 4u))) >> vec4(max(group, 4u) - 4u)) & vec4(0x10101010u);
}

fn q5_k_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let bytes = array(
        low_nibbles(stored[0]) | q5_k_fifth(stored[2], 2u * index),
        low_nibbles(stored[1]) | q5_k_fifth(stored[3], 2u * index),
        high_nibbles(stored[0]) | q5_k_fifth(stored[2], 2u * index + 1u),
        high_nibbles(stored[1]) | q5_k_fifth(stored[3], 2u * index + 1u),
    );
    let factors = k_factors(head, index);
    return Span(bytes, factors.xxyy, factors.zzww);
}
