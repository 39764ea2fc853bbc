// Adds a sequence's keys and values to its KV cache. Grid: (pieces of all heads / 64, tokens).

#include "common/kv_cache.wgsl"

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < {{ kv_heads }}u * HEAD_PIECES {
        append(id.y, id.x / HEAD_PIECES, id.x % HEAD_PIECES);
    }
}
