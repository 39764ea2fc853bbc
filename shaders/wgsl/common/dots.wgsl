// Computes `sum + dot(a, b)` in four instructions, where `dot` and an addition take five.
fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn first_dot(a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, a.x * b.x)));
}

#if dot4
// Adds the products of 16 signed bytes.
fn add_dot16(sum: i32, a: vec4<u32>, b: vec4<u32>) -> i32 {
    let half = dot4I8Packed(a.y, b.y) + (dot4I8Packed(a.x, b.x) + sum);
    return dot4I8Packed(a.w, b.w) + (dot4I8Packed(a.z, b.z) + half);
}
#endif
