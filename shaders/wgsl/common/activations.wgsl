// The exponent is limited because some GPUs divide by infinity badly.
fn sigmoid(x: vec4<f32>) -> vec4<f32> {
    return 1.0 / (1.0 + exp(min(-x, vec4(80.0))));
}

fn gated_sigmoid(gate: vec4<f32>, up: vec4<f32>) -> vec4<f32> {
    return sigmoid(gate) * up;
}

fn gated_silu(gate: vec4<f32>, up: vec4<f32>) -> vec4<f32> {
    return gate * sigmoid(gate) * up;
}

// This is GELU's tanh form, written with (1 + tanh x) / 2 = sigmoid(2x).
fn gated_gelu(gate: vec4<f32>, up: vec4<f32>) -> vec4<f32> {
    return gate * sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up;
}

fn gated_clamped_silu(gate: vec4<f32>, up: vec4<f32>) -> vec4<f32> {
    let limited = min(gate, vec4(7.0));
    return limited * sigmoid(1.702 * limited) * (clamp(up, vec4(-7.0), vec4(7.0)) + 1.0);
}

// GELU itself, x Φ(x). The tail of Φ is Abramowitz and Stegun's 26.2.17, which is right to 7 decimals.
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.2316419 * abs(x));
    let series = 0.1274148 + t * (-0.14224837 + t * (0.7107069 + t * (-0.726576 + t * 0.5307027)));
    return max(x, 0.0) - abs(x) * t * series * exp(-0.5 * x * x);
}

// Gives cap * tanh(x / cap). What is not finite stays so, for sampling to notice.
fn capped(x: vec4<f32>, cap: f32) -> vec4<f32> {
    let finite = (bitcast<vec4<u32>>(x) & vec4(0x7f800000u)) != vec4(0x7f800000u);
    return select(x, cap * (2.0 * sigmoid(2.0 / cap * x) - 1.0), finite);
}
