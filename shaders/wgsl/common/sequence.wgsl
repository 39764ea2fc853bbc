// One session's tokens within the step.
struct Sequence {
    first_row: u32,
    tokens: u32,
    // Of the first token.
    position: u32,
    // The positions that one workgroup attends over, and how many such splits there are.
    split_size: u32,
    splits: u32,
}

@group(1) @binding(0) var<uniform> sequence: Sequence;

const HEAD_SIZE = {{ heads.head_size }}u;
const HEAD_QUADS = HEAD_SIZE / 4u;
// Query heads for each key-value head.
const GROUP = {{ heads.group }}u;
// A cache that is split has some of the heads: this is its first.
const FIRST_KV_HEAD = {{ heads.first_kv_head }}u;
const OUTPUT_QUADS = {{ heads.all_kv_heads }}u * GROUP * HEAD_QUADS;
// What a split leaves for a head: its weighted values, then its largest score and its total weight.
const PARTIAL_QUADS = HEAD_QUADS + 1u;
