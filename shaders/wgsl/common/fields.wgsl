// What several decoders share. A quad is a word of four weights, and a quarter is four quads.

fn low_nibbles(words: vec4<u32>) -> vec4<u32> {
    return words & vec4(0x0f0f0f0fu);
}

fn high_nibbles(words: vec4<u32>) -> vec4<u32> {
    return (words >> vec4(4u)) & vec4(0x0f0f0f0fu);
}

// The word is selected rather than indexed, since some compilers move an indexed vector to memory.
fn select_word(words: vec4<u32>, index: u32) -> u32 {
    let pair = select(words.xy, words.zw, index >= 2u);
    return select(pair.x, pair.y, index % 2u == 1u);
}

// Makes a span of two groups of 32 weights: the first in the low nibbles of `a` and `b`, and the second in the high.
fn nibble_span(a: vec4<u32>, b: vec4<u32>, scale: vec2<f32>, bias: vec2<f32>) -> Span {
    #if signed_bytes
    return Span(array(low_nibbles(a), low_nibbles(b), high_nibbles(a), high_nibbles(b)), scale.xxyy, bias.xxyy);
    #else
    // The high nibbles stay where they are, 16 times too large, which saves a shift for every four weights.
    let high = vec4(0xf0f0f0f0u);
    let lowered = scale * vec2(1.0, 1.0 / 16.0);
    return Span(array(low_nibbles(a), low_nibbles(b), a & high, b & high), lowered.xxyy, bias.xxyy);
    #endif
}

// 32 weights from their nibbles and a word of fifth bits, in each of whose bytes bit i belongs to quad i.
fn five_bits(low: vec4<u32>, fifth: u32) -> array<vec4<u32>, 2> {
    let mask = vec4(0x10101010u);
    return array(
        low_nibbles(low) | ((vec4(fifth) << vec4(4u, 3u, 2u, 1u)) & mask),
        high_nibbles(low) | ((vec4(fifth) >> vec4(0u, 1u, 2u, 3u)) & mask),
    );
}

fn span_of_blocks(first: array<vec4<u32>, 2>, second: array<vec4<u32>, 2>, scale: vec2<f32>, bias: vec2<f32>) -> Span {
    return Span(array(first[0], first[1], second[0], second[1]), scale.xxyy, bias.xxyy);
}

// A span's two scales and two biases, from the chunk of d, dmin and 6-bit factors that Q4_K and Q5_K start with.
fn k_factors(head: vec4<u32>, index: u32) -> vec4<f32> {
    // Each pair has four scales in x and four mins in y, a byte each.
    let early = head.yz & vec2(0x3f3f3f3fu);
    let late = (vec2(head.w, head.w >> 4u) & vec2(0x0f0f0f0fu)) | ((head.yz >> vec2(2u)) & vec2(0x30303030u));
    let factors = select(early, late, index >= 2u) >> vec2(index % 2u * 16u);
    let d = unpack_halves(head.x);
    return vec4(vec2<f32>(unpack4xU8(factors.x).xy) * d.x, vec2<f32>(unpack4xU8(factors.y).xy) * -d.y);
}
