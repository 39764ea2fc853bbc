// A unit is a chunk of sixteen signed scales; for each span, 2 chunks of nibbles and one of top bits; and the half d.

fn q6_k_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 0u);
}

fn q6_k_load(unit: Unit, index: u32) -> Stored {
    let first = 1u + 3u * index;
    return Stored(chunk(unit, first), chunk(unit, first + 1u), chunk(unit, first + 2u), vec4(spare_half(unit, 13u, 0u)));
}

fn q6_k_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let a = stored[0];
    let b = stored[1];
    let tops = stored[2];
    let top = vec4(0x30303030u);
    let bytes = array(
        low_nibbles(a) | ((tops << vec4(4u)) & top),
        low_nibbles(b) | ((tops << vec4(2u)) & top),
        high_nibbles(a) | (tops & top),
        high_nibbles(b) | ((tops >> vec4(2u)) & top),
    );
    let scale = vec4<f32>(unpack4xI8(select_word(head, index))) * unpack_halves(stored[3].x).x;
    return Span(bytes, scale, scale * -32.0);
}
