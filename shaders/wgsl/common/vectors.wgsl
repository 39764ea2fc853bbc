// A dispatch's weights, and the f32 vectors among them: gains, biases and the like. Offsets count 16-byte chunks.

#include "common/dots.wgsl"

@group(0) @binding(0) var<storage, read> weights: array<vec4<u32>>;

fn vector_quad(at: u32, index: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(weights[at + index]);
}

fn vector_value(at: u32, index: u32) -> f32 {
    return bitcast<f32>(weights[at + index / 4u][index % 4u]);
}
