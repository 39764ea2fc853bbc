// A unit is two blocks: a chunk of nibbles each, a word of fifth bits each, and a word with both scales.

fn q5_0_head(unit: Unit) -> vec4<u32> {
    return vec4(spare_word(unit, 2u, 0u), spare_word(unit, 2u, 1u), spare_word(unit, 2u, 2u), 0u);
}

fn q5_0_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 0u), chunk(unit, 1u), vec4(0u), vec4(0u));
}

// Bit i of each byte belongs to quad i, and goes to bit 4.
fn q5_0_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let first = stored[0];
    let second = stored[1];
    let fifth = vec4(0x10101010u);
    let bytes = array(
        low_nibbles(first) | ((head.xxxx << vec4(4u, 3u, 2u, 1u)) & fifth),
        high_nibbles(first) | ((head.xxxx >> vec4(0u, 1u, 2u, 3u)) & fifth),
        low_nibbles(second) | ((head.yyyy << vec4(4u, 3u, 2u, 1u)) & fifth),
        high_nibbles(second) | ((head.yyyy >> vec4(0u, 1u, 2u, 3u)) & fifth),
    );
    let scale = unpack2x16float(head.z);
    return Span(bytes, scale.xxyy, (scale * -16.0).xxyy);
}
