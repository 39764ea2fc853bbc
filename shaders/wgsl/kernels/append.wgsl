// Stores tokens' keys and values in their pages. Grid: (pieces of the bound heads / 64, items).

#include "common/kv_cache.wgsl"

// One token, and the page that has its position.
struct AppendItem { row: u32, position: u32, page: u32, is_long: u32 }

@group(0) @binding(2) var<storage, read> work: array<AppendItem>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(global_invocation_id) id: vec3<u32>) {
    let item = work[group.y];
    is_long = item.is_long;
    if id.x < bound.kv_heads * HEAD_PIECES {
        append(item.row, item.position, item.page, id.x / HEAD_PIECES, id.x % HEAD_PIECES);
    }
}
