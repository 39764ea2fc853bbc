// A unit is the file's block: a chunk with d, dmin and sixteen 6-bit scales and mins, then 2 chunks for each span.

fn q4_k_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 0u);
}

fn q4_k_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 1u + 2u * index), chunk(unit, 2u + 2u * index), vec4(0u), vec4(0u));
}

fn q4_k_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    // Four scales in x and four mins in y, a byte each.
    let early = head.yz & vec2(0x3f3f3f3fu);
    let late = (vec2(head.w, head.w >> 4u) & vec2(0x0f0f0f0fu)) | ((head.yz >> vec2(2u)) & vec2(0x30303030u));
    let factors = select(early, late, index >= 2u) >> vec2(index % 2u * 16u);
    let d = unpack2x16float(head.x);
    let scale = vec2<f32>(unpack4xU8(factors.x).xy);
    let bias = vec2<f32>(unpack4xU8(factors.y).xy) * -d.y;

    let a = stored[0];
    let b = stored[1];
    #if signed_bytes is defined
    return Span(array(low_nibbles(a), low_nibbles(b), high_nibbles(a), high_nibbles(b)), (scale * d.x).xxyy, bias.xxyy);
    #else
    // The high nibbles stay where they are, 16 times too large, which saves a shift for every four weights.
    let high = vec4(0xf0f0f0f0u);
    let lowered = scale * vec2(d.x, d.x / 16.0);
    return Span(array(low_nibbles(a), low_nibbles(b), a & high, b & high), lowered.xxyy, bias.xxyy);
    #endif
}
