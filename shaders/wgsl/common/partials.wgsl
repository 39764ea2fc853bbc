// What attention leaves for `merge`, as [slot, heads, PARTIAL_QUADS]. For each head, that is its weighted values, and
// then a peak and the total weight. A position's weight is exp(score - peak).

@group(0) @binding(3) var<storage, read_write> partials: array<vec4<f32>>;

const PARTIAL_QUADS = HEAD_QUADS + 1u;

fn partial_at(slot: u32, head: u32) -> u32 {
    return (slot * HEADS + head) * PARTIAL_QUADS;
}
