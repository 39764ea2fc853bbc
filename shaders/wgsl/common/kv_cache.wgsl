// One layer's pool of KV pages, which all sequences share. A sheet is one head's part of a page: PAGE positions.
//
// keys    [sheet][position / 32][16-byte chunk][position % 32]    a lane owns a position, as it owns a row of weights
// values  [sheet][position][quad]                                 a lane owns four dimensions
// scales  [sheet][block of 32][position]                          q8_0 only: the key's and the value's, as halves
//
// A latent cache has no values, since they are the start of its keys. Its one scale for a block is an f32.

#include "common/exact_halves.wgsl"
#include "common/heads.wgsl"

// A pool that is too large for one binding is cut by heads. These are the heads of the piece that is bound.
struct Piece { first_kv_head: u32, kv_heads: u32 }

@group(1) @binding(0) var<uniform> bound: Piece;
{{ "@coherent " if coherent }}@group(1) @binding(1) var<storage, read_write> keys: array<vec4<u32>>;

const PAGE = {{ page }}u;

// `head` counts from the piece's first.
fn sheet_of(page: u32, head: u32) -> u32 {
    return page * bound.kv_heads + head;
}

fn key_at(sheet: u32, position: u32, chunk: u32) -> u32 {
    return ((sheet * (PAGE / 32u) + position % PAGE / 32u) * KEY_CHUNKS + chunk) * 32u + position % 32u;
}

fn value_at(sheet: u32, position: u32, quad: u32) -> u32 {
    return (sheet * PAGE + position % PAGE) * HEAD_QUADS + quad;
}

#include "common/kv_cache_q8_0.wgsl" if q8_0 else "common/kv_cache_f16.wgsl"
