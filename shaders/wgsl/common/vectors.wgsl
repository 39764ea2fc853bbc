// A dispatch's weights, and the f32 vectors among them: gains, biases and the like. Offsets count 16-byte chunks.

@group(0) @binding(0) var<storage, read> weights: array<vec4<u32>>;

fn vector_quad(at: u32, index: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(weights[at + index]);
}

fn vector_value(at: u32, index: u32) -> f32 {
    return bitcast<f32>(weights[at + index / 4u][index % 4u]);
}

// Computes `sum + dot(a, b)` in four instructions, where `dot` and an addition take five.
fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn first_dot(a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, a.x * b.x)));
}
