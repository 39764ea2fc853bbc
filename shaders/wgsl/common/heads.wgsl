// What the attention kernels share: the heads, their input, and the positions that a token sees.

#include "common/vectors.wgsl"
#include "common/sequence.wgsl"

// The input is [tokens, PROJECTED_QUADS], with queries, keys, values and gates at the columns that `HeadInputs` gives.
@group(0) @binding(1) var<storage, read> projected: array<vec4<f32>>;

const PROJECTED_QUADS = {{ width }}u / 4u;
const HEAD_SIZE = {{ head_size }}u;
const HEAD_QUADS = HEAD_SIZE / 4u;
// This many query heads share each key-value head.
const GROUP = {{ group }}u;
// A KV cache that is too large for one binding is cut by heads, and this is the first head of this piece.
const FIRST_KV_HEAD = {{ first_kv_head }}u;

fn head_at(token: u32, column: u32, head: u32) -> u32 {
    return (sequence.first_row + token) * PROJECTED_QUADS + column / 4u + head * HEAD_QUADS;
}

// The first position that the token at `position` sees.
fn oldest(position: u32) -> u32 {
    #if window
    return max(position + 1u, {{ window }}u) - {{ window }}u;
    #else
    return 0u;
    #endif
}

// A split is the `size` positions that one workgroup attends over. `count` must agree with `Heads::splits` in Rust.
struct Splits { size: u32, count: u32 }

fn splits() -> Splits {
    let seen = sequence.position + sequence.tokens - oldest(sequence.position);
    let is_whole = sequence.tokens > 1u || seen <= {{ unsplit }}u;
    let size = (select((seen + {{ last_split }}u) / {{ max_splits }}u, seen, is_whole) + 127u) / 128u * 128u;
    return Splits(size, (seen + size - 1u) / size);
}
