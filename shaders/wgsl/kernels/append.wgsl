// Stores tokens' keys and values in their pages. Grid: (pieces of the bound heads / 64, items).

#include "common/kv_cache.wgsl"
#include "common/appending.wgsl"
#include "common/token_items.wgsl"

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(global_invocation_id) id: vec3<u32>) {
    let item = work[group.y];
    rotation = item.rotation;
    if id.x < bound.kv_heads * HEAD_PIECES {
        append(item.row, item.position, item.page, id.x / HEAD_PIECES, id.x % HEAD_PIECES);
    }
}
