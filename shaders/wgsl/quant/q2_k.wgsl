// A unit is a chunk of sixteen scales and mins, a chunk for each span, and a word with d and dmin.
// Each byte of a span has two bits of every quarter.

fn q2_k_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 0u);
}

fn q2_k_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 1u + index), vec4(spare_word(unit, 5u, 0u)), vec4(0u), vec4(0u));
}

fn q2_k_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    // The bits stay where they are, and the scales make up for it. Only a sign bit has to be kept clear.
    #set last_shift = 2 if signed_bytes else 0
    let q = stored[0];
    let bytes = array(
        q & vec4(0x03030303u),
        q & vec4(0x0c0c0c0cu),
        q & vec4(0x30303030u),
        (q & vec4(0xc0c0c0c0u)) >> vec4({{ last_shift }}u),
    );
    let places = 1.0 / vec4(1.0, 4.0, 16.0, f32(64u >> {{ last_shift }}u));
    let factors = select_word(head, index);
    let d = unpack_halves(stored[1].x);
    let scale = vec4<f32>(unpack4xU8(factors & 0x0f0f0f0fu)) * (d.x * places);
    return Span(bytes, scale, vec4<f32>(unpack4xU8(factors & 0xf0f0f0f0u)) * (d.y / -16.0));
}
