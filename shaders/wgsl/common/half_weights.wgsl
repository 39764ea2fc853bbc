// Turns a span's bytes into halves two at a time, with no conversion instruction: those are slow on NVIDIA's chips.
//
// A byte in the low bits of the half 8 adds a 128th of itself, exactly. So the scale is 128 times the format's, which
// also keeps small scales clear of the subnormals that a driver may flush. Values are counted from the format's
// middle, so that the bias, which is rounded too, is small.

// The factors of one quarter of a span.
struct HalfFactors { middle: f16, scale: f16, bias: f16 }

fn half_factors(scale: f32, bias: f32, middle: f32) -> HalfFactors {
    return HalfFactors(f16(9.0 + middle / 128.0), f16(scale * 128.0), f16(fma(middle, scale, bias)));
}

// The even bytes make one pair and the odd bytes the other, so the result is in the order x, z, y, w.
fn half_quad(signed_bytes: u32, factors: HalfFactors) -> vec4<f16> {
    let pairs = (vec2(signed_bytes, signed_bytes >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x48804880u);
    return fma(bitcast<vec4<f16>>(pairs) - factors.middle, vec4(factors.scale), vec4(factors.bias));
}
