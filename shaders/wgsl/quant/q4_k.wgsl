// A unit is the file's block: a chunk with d, dmin and sixteen 6-bit scales and mins, then 2 chunks for each span.

fn q4_k_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 0u);
}

fn q4_k_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 1u + 2u * index), chunk(unit, 2u + 2u * index), vec4(0u), vec4(0u));
}

fn q4_k_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let factors = k_factors(head, index);
    return nibble_span(stored[0], stored[1], factors.xy, factors.zw);
}
