// Converts halves as the other kernels do, so that the host can check this driver's results. Grid: (entries / 64).

#include "common/exact_halves.wgsl"

// Each entry comes with a pair of halves in x. It gets their floats in y and z, and those packed again in w.
@group(0) @binding(0) var<storage, read_write> entries: array<vec4<u32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let word = entries[id.x].x;
    let floats = unpack_halves(word);
    entries[id.x] = vec4(word, bitcast<vec2<u32>>(floats), pack_halves(floats));
}
