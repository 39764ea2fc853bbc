// What several decoders share. A quad is a word of four weights, and a quarter is four quads.

fn low_nibbles(words: vec4<u32>) -> vec4<u32> {
    return words & vec4(0x0f0f0f0fu);
}

fn high_nibbles(words: vec4<u32>) -> vec4<u32> {
    return (words >> vec4(4u)) & vec4(0x0f0f0f0fu);
}

// Selected rather than indexed, since some compilers move an indexed vector to memory.
fn pick(words: vec4<u32>, index: u32) -> u32 {
    let pair = select(words.xy, words.zw, index >= 2u);
    return select(pair.x, pair.y, index % 2u == 1u);
}

// The bits of `ones` where `mask` is set, and of `zeros` elsewhere. Most GPUs have one instruction for it.
fn blend(mask: u32, ones: u32, zeros: u32) -> u32 {
    return ((ones ^ zeros) & mask) ^ zeros;
}

fn blend_four(mask: vec4<u32>, ones: vec4<u32>, zeros: vec4<u32>) -> vec4<u32> {
    return ((ones ^ zeros) & mask) ^ zeros;
}

// Two groups of 32: the first in the low nibbles of `a` and `b`, and the second in the high.
fn nibble_span(a: vec4<u32>, b: vec4<u32>, scale: vec2<f32>, bias: vec2<f32>) -> Span {
    #if signed_bytes is defined
    return Span(array(low_nibbles(a), low_nibbles(b), high_nibbles(a), high_nibbles(b)), scale.xxyy, bias.xxyy);
    #else
    // The high nibbles stay where they are, 16 times too large, which saves a shift for every four weights.
    let high = vec4(0xf0f0f0f0u);
    let lowered = scale * vec2(1.0, 1.0 / 16.0);
    return Span(array(low_nibbles(a), low_nibbles(b), a & high, b & high), lowered.xxyy, bias.xxyy);
    #endif
}

// 32 weights from the halves of their bytes. The first 16 are in the low nibbles of both arguments.
fn join_nibbles(low: vec4<u32>, high: vec4<u32>) -> array<vec4<u32>, 2> {
    let mask = vec4(0x0f0f0f0fu);
    return array(blend_four(mask, low, high << vec4(4u)), blend_four(mask, low >> vec4(4u), high));
}

// 32 weights from their nibbles and a plane of fifth bits. Bit i of each byte of a plane belongs to quad i.
fn five_bits(low: vec4<u32>, fifth: u32) -> array<vec4<u32>, 2> {
    let mask = vec4(0x10101010u);
    return array(
        low_nibbles(low) | ((vec4(fifth) << vec4(4u, 3u, 2u, 1u)) & mask),
        high_nibbles(low) | ((vec4(fifth) >> vec4(0u, 1u, 2u, 3u)) & mask),
    );
}

// The nibbles of 32 weights from four planes, lowest first: a transposition of 4 by 4 bits in every nibble.
fn planes_to_nibbles(planes: vec4<u32>) -> vec4<u32> {
    let crossed = vec4(planes.zw << vec2(2u), planes.xy >> vec2(2u));
    let pairs = blend_four(vec2(0x33333333u, 0xccccccccu).xxyy, planes, crossed);
    let swapped = vec4(pairs.y << 1u, pairs.x >> 1u, pairs.w << 1u, pairs.z >> 1u);
    return blend_four(vec2(0x55555555u, 0xaaaaaaaau).xyxy, pairs, swapped);
}

fn span_of_blocks(first: array<vec4<u32>, 2>, second: array<vec4<u32>, 2>, scale: vec2<f32>, bias: vec2<f32>) -> Span {
    return Span(array(first[0], first[1], second[0], second[1]), scale.xxyy, bias.xxyy);
}

// A span's two scales and two biases, from the chunk of d, dmin and 6-bit factors that Q4_K and Q5_K start with.
fn k_factors(head: vec4<u32>, index: u32) -> vec4<f32> {
    // Four scales in x and four mins in y, a byte each.
    let early = head.yz & vec2(0x3f3f3f3fu);
    let late = (vec2(head.w, head.w >> 4u) & vec2(0x0f0f0f0fu)) | ((head.yz >> vec2(2u)) & vec2(0x30303030u));
    let factors = select(early, late, index >= 2u) >> vec2(index % 2u * 16u);
    let d = unpack2x16float(head.x);
    return vec4(vec2<f32>(unpack4xU8(factors.x).xy) * d.x, vec2<f32>(unpack4xU8(factors.y).xy) * -d.y);
}

// The IQ4 table's values plus 127, for 32 indices in four planes.
//
// WGSL has no byte shuffle, and an indexed array would go to memory. So the table is a circuit of 14 gates, found by
// search, that takes a bit of every index at once and gives the eight planes of the values.
fn iq4_bytes(index: vec4<u32>) -> array<vec4<u32>, 2> {
    let a = blend(index.y, index.x, index.w);
    let b = blend(index.x, index.z, index.y);
    let bit4 = blend(index.w, blend(b, index.y, index.z), index.x);
    let bit5 = blend(bit4, a, index.y);
    let bit6 = blend(a, b, index.z);
    let c = blend(b, index.z, bit4);
    let d = (index.w & b) | index.y;
    let bit0 = b ^ d ^ (c & ~index.w);
    let bit1 = index.z ^ c;
    let bit2 = index.x ^ bit1 ^ bit5 ^ bit0;
    let bit3 = index.x ^ bit1 ^ d;
    // Flipping the top bit takes 128 away.
    let bit7 = {{ "~" if signed_bytes is defined }}index.w;
    return join_nibbles(planes_to_nibbles(vec4(bit0, bit1, bit2, bit3)), planes_to_nibbles(vec4(bit4, bit5, bit6, bit7)));
}

fn iq4_span(stored: Stored, scale: vec2<f32>) -> Span {
    let bias = scale * {{ "1.0" if signed_bytes is defined else "-127.0" }};
    return span_of_blocks(iq4_bytes(stored[0]), iq4_bytes(stored[1]), scale, bias);
}
