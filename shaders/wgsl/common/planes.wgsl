// Table look-ups for 32 weights at once. WGSL has no byte shuffle, and an indexed array would go to memory.
//
// A plane is a word with the same bit of 32 weights: bit j of its byte b belongs to weight b of quad j. A table is a
// circuit from the indices' four planes to the values' planes, which are then transposed into bytes.

// The bits of `ones` where `mask` is set, and of `zeros` elsewhere. RADV makes one instruction of this form, if
// the mask is a constant, and three of the form with `^`.
fn blend(mask: vec4<u32>, ones: vec4<u32>, zeros: vec4<u32>) -> vec4<u32> {
    return (ones & mask) | (zeros & ~mask);
}

// 32 weights from the halves of their bytes. The first 16 are in the low nibbles of both arguments.
fn join_nibbles(low: vec4<u32>, high: vec4<u32>) -> array<vec4<u32>, 2> {
    let mask = vec4(0x0f0f0f0fu);
    return array(blend(mask, low, high << vec4(4u)), blend(mask, low >> vec4(4u), high));
}

fn blend_word(mask: u32, ones: u32, zeros: u32) -> u32 {
    return (ones & mask) | (zeros & ~mask);
}

// Turns four planes, lowest first, into nibbles for `join_nibbles`, by transposing 4 by 4 bits in every nibble.
fn planes_to_nibbles(planes: vec4<u32>) -> vec4<u32> {
    let crossed = vec4(planes.zw << vec2(2u), planes.xy >> vec2(2u));
    let pairs = blend(vec2(0x33333333u, 0xccccccccu).xxyy, planes, crossed);
    let swapped = vec4(pairs.y << 1u, pairs.x >> 1u, pairs.w << 1u, pairs.z >> 1u);
    return blend(vec2(0x55555555u, 0xaaaaaaaau).xyxy, pairs, swapped);
}

// Gives the IQ4 table's values plus 127. These 14 gates are the fewest that a search found, for any offset that fits
// a byte.
fn iq4_bytes(index: vec4<u32>) -> array<vec4<u32>, 2> {
    let a = blend_word(index.y, index.x, index.w);
    let b = blend_word(index.x, index.z, index.y);
    let bit4 = blend_word(index.w, blend_word(b, index.y, index.z), index.x);
    let bit5 = blend_word(bit4, a, index.y);
    let bit6 = blend_word(a, b, index.z);
    let c = blend_word(b, index.z, bit4);
    let d = (index.w & b) | index.y;
    let bit0 = b ^ d ^ (c & ~index.w);
    let bit1 = index.z ^ c;
    let bit2 = index.x ^ bit1 ^ bit5 ^ bit0;
    let bit3 = index.x ^ bit1 ^ d;
    // Flipping the top bit takes 128 away.
    let bit7 = {{ "~" if signed_bytes }}index.w;
    let low = planes_to_nibbles(vec4(bit0, bit1, bit2, bit3));
    return join_nibbles(low, planes_to_nibbles(vec4(bit4, bit5, bit6, bit7)));
}

fn iq4_span(stored: Stored, scale: vec2<f32>) -> Span {
    let bias = scale * {{ "1.0" if signed_bytes else "-127.0" }};
    return span_of_blocks(iq4_bytes(stored[0]), iq4_bytes(stored[1]), scale, bias);
}
