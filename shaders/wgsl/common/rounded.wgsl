// 64 activations as signed bytes. The sums are of the rounded values, so that a format's bias cancels exactly.
struct RoundedSpan {
    bytes: array<vec4<u32>, 4>,
    scales: vec2<f32>,
    half_sums: vec2<f32>,
    quarter_sums: vec4<f32>,
}
