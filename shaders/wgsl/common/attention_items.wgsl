// Attention's work list. An item is some queries of one sequence that share a key-value head (a token's heads, then the
// next token's), and a range of positions.

#include "common/rotation.wgsl"

struct AttentionItem {
    // The row and the position of the sequence's first token in this step.
    row: u32,
    position: u32,
    rotation: Rotation,
    // How many positions after its own a token sees, which is none but in an encoder or an image.
    ahead: u32,
    // Queries are numbered token * GROUP + head, from that token on.
    first_query: u32,
    last_query: u32,
    // The positions to attend over are start..end.
    start: u32,
    end: u32,
    // Position p is in page work[table + p / PAGE]. The sum may wrap, since a table leaves out pages that nothing sees.
    table: u32,
    // Token t's result goes to slot + t * splits of `partials`. It is UNSPLIT if the result is final.
    slot: u32,
    splits: u32,
}

const UNSPLIT = 0xffffffffu;

// The items come first, and then the sequences' page tables. A default device has no binding to spare for those.
@group(0) @binding(2) var<storage, read> work: array<u32>;

fn item_at(index: u32) -> AttentionItem {
    let at = index * 13u;
    let rotation = Rotation(work[at + 2u], work[at + 3u], work[at + 4u]);
    return AttentionItem(work[at], work[at + 1u], rotation, {% for word in range(5, 13) %}work[at + {{ word }}u], {% endfor %});
}

fn query_head(kv_head: u32, query: u32) -> u32 {
    return (bound.first_kv_head + kv_head) * GROUP + query % GROUP;
}
