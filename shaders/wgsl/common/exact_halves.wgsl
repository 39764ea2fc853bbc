// Converts between floats and pairs of halves, the same on every driver.
//
// The built-in functions may flush a subnormal half to zero, and many block scales of real models are subnormal.
// Packing may also truncate, and is undefined out of range.

fn unpack_halves(word: u32) -> vec2<f32> {
    // A half whose exponent is zero gets the exponent one. That adds 2^-14 to its magnitude, which is then taken off.
    let raised = (~((word & 0x7c007c00u) + 0x7c007c00u) >> 5u) & 0x04000400u;
    return unpack2x16float(word | raised) - unpack2x16float((word & 0x80008000u) | raised);
}

// Rounds to the nearest, and clamps what is too large. What is not finite becomes NaN, so that it reaches the logits.
fn pack_halves(x: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(x);
    let size = bits & vec2(0x7fffffffu);
    let smallest_normal = vec2(0x38800000u);
    let normal = (min(size, vec2(0x477fe000u)) - vec2(0x38000000u - 0x1000u)) >> vec2(13u);
    let subnormal = vec2<u32>(round(bitcast<vec2<f32>>(min(size, smallest_normal)) * 0x1p24f));
    let finite = select(normal, subnormal, size < smallest_normal);
    let halves = select(finite, vec2(0x7e00u), size >= vec2(0x7f800000u)) | ((bits >> vec2(16u)) & vec2(0x8000u));
    return halves.x | (halves.y << 16u);
}
