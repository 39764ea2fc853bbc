// A unit is a chunk for each span, a chunk for each two spans, 3 words of 6-bit scales and the half d.
// A span's own bytes have quarters 0 and 1 and two bits of quarter 3.
// Its shared nibbles have quarter 2 and the last bit.

fn q3_k_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 6u, 0u), spare_word(unit, 6u, 1u), spare_word(unit, 6u, 2u), spare_half(unit, 6u, 3u));
}

fn q3_k_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, index), chunk(unit, 4u + index / 2u), vec4(0u), vec4(0u));
}

fn q3_k_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let own = stored[0];
    let rest = stored[1] >> vec4(index % 2u * 4u);
    // Quarters 1 and 3 are 8 times too large, which saves shifts.
    let bytes = array(
        own & vec4(0x07070707u),
        own & vec4(0x38383838u),
        rest & vec4(0x07070707u),
        ((own >> vec4(2u)) & vec4(0x30303030u)) | (rest & vec4(0x08080808u)),
    );
    let low = (select(head.x, head.y, index % 2u == 1u) >> (index / 2u * 4u)) & 0x0f0f0f0fu;
    let high = ((head.z >> (2u * index)) & 0x03030303u) << 4u;
    let d = unpack_halves(head.w).x;
    let scale = fma(vec4<f32>(unpack4xU8(low | high)), vec4(d), vec4(d * -32.0));
    return Span(bytes, scale * vec4(1.0, 0.125, 1.0, 0.125), scale * -4.0);
}
