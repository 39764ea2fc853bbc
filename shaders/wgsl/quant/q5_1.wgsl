// A unit is Q5_0's and a word with both biases, which makes a third chunk of its words.

fn q5_1_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 2u);
}

fn q5_1_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 0u), chunk(unit, 1u), vec4(0u), vec4(0u));
}

fn q5_1_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let scale = unpack_halves(head.z);
    return span_of_blocks(five_bits(stored[0], head.x), five_bits(stored[1], head.y), scale, unpack_halves(head.w));
}
