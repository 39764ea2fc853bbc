// What the formats with a codebook share. An entry is one word, which the loader's `codebooks` module describes, and
// a group is 32 weights: two quarters of a span.
//
// The codebooks are at the start of the weights, since a compiler would copy a constant array for each lane. Lanes
// look up unrelated entries, which workgroup memory serves faster than a cache, so they go there if there is room.

#for codebook in codebooks.places
const {{ codebook.name }}_CODEBOOK = {{ codebook.at }}u;
#endfor

#if codebooks.staged
const CODEBOOK_WORDS = {{ codebooks.words }}u;

var<workgroup> codebooks: array<u32, CODEBOOK_WORDS>;

// A barrier must come between this and the first span.
fn stage_codebooks(local: u32, threads: u32) {
    for (var at = local; at < CODEBOOK_WORDS / 4u; at += threads) {
        let words = weights[at];
        #for i in range(4)
        codebooks[4u * at + {{ i }}u] = words[{{ i }}];
        #endfor
    }
}

fn codebook_entry(codebook: u32, index: u32) -> u32 {
    return codebooks[codebook + index];
}
#else
fn codebook_entry(codebook: u32, index: u32) -> u32 {
    return weights[codebook / 4u + index / 4u][index % 4u];
}
#endif

// Looks up four indices of `bits` bits. They lie end to end in `first`, and then in the lowest bits of `rest`.
fn four_entries(codebook: u32, bits: u32, first: u32, rest: u32) -> vec4<u32> {
    let third = (first >> (2u * bits)) | (rest << (32u - 2u * bits));
    let at = vec4(first, first >> bits, third, third >> bits) & vec4((1u << bits) - 1u);
    return vec4(codebook_entry(codebook, at.x), codebook_entry(codebook, at.y), codebook_entry(codebook, at.z), codebook_entry(codebook, at.w));
}

// Parts four entries of 8 weights into quads. An entry's first is under `mask`, and its second is `shift` bits higher.
fn split_octets(entries: vec4<u32>, shift: u32, mask: u32) -> array<vec4<u32>, 2> {
    let shifts = vec2(0u, shift).xyxy;
    return array((entries.xxyy >> shifts) & vec4(mask), (entries.zzww >> shifts) & vec4(mask));
}

// A byte for each weight of a group, which is 1 if that weight is negative.
fn sign_bytes(signs: u32) -> array<vec4<u32>, 2> {
    let lowest = vec4(0x01010101u);
    return array((vec4(signs) >> vec4(0u, 4u, 1u, 5u)) & lowest, (vec4(signs) >> vec4(2u, 6u, 3u, 7u)) & lowest);
}

// Of each 8 weights, an even number are negative. That gives the signs that belong in the top nibble.
fn complete_signs(word: u32) -> u32 {
    var parity = word << 4u;
    parity ^= parity << 4u;
    parity ^= parity << 8u;
    parity ^= parity << 16u;
    return blend_word(0xf0000000u, parity, word);
}

// Gives 64 plus or minus each size, which is below 64. A size's complement, plus 1, is 64 minus that size.
fn signed_sizes(sizes: array<vec4<u32>, 2>, signs: u32) -> array<vec4<u32>, 2> {
    let minus = sign_bytes(signs);
    let middle = vec4(0x40404040u);
    return array((sizes[0] ^ (middle - minus[0])) + minus[0], (sizes[1] ^ (middle - minus[1])) + minus[1]);
}

// Makes a span of two groups whose bytes stand for zero at `middle`.
fn span_of_groups(first: array<vec4<u32>, 2>, second: array<vec4<u32>, 2>, scale: vec4<f32>, middle: f32) -> Span {
    return Span(array(first[0], first[1], second[0], second[1]), scale, scale * -middle);
}

// Gives `(nibble + 0.5) * step` for the lowest nibble of each word.
fn nibble_scales(words: vec4<u32>, step: f32) -> vec4<f32> {
    return fma(vec4<f32>(words & vec4(15u)), vec4(step), vec4(step / 2.0));
}

// Moves a span's 16 bits, of the 64 that a unit has, to the bottom of a word.
fn select_short(words: vec2<u32>, index: u32) -> u32 {
    return select(words.x, words.y, index >= 2u) >> (index % 2u * 16u);
}

// Gives a span's two words, from the chunk that it shares with its neighbour.
fn select_pair(words: vec4<u32>, index: u32) -> vec2<u32> {
    return select(words.xy, words.zw, index % 2u == 1u);
}

fn iq2_group(entries: vec4<u32>, signs: u32) -> array<vec4<u32>, 2> {
    let sizes = split_octets(entries, 2u, 0x33333333u);
    let least = vec4(0x08080808u);
    return signed_sizes(array(sizes[0] | least, sizes[1] | least), signs);
}
