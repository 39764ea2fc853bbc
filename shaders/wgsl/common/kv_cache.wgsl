// One layer's pool of KV pages, which all sequences share. A sheet is one head's part of a page: PAGE positions.
//
// keys    [sheet][position / 32][16-byte chunk][position % 32]    a lane owns a position, as it owns a row of weights
// values  [sheet][position][quad]                                 a lane owns four dimensions
// scales  [sheet][block of 32][position]                          q8_0 only: the key's and the value's, as halves

#include "common/exact_halves.wgsl"
#include "common/heads.wgsl"
#include "common/rope.wgsl"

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

const HEAD_PIECES = HEAD_QUADS / PIECE_QUADS;

#if key is not none
fn norm_scale(at: u32, epsilon: f32) -> f32 {
    var squares = vec4(0.0);
    for (var quad = 0u; quad < HEAD_QUADS; quad += 8u) {
        #for i in range(8)
        let x_{{ i }} = projected[at + quad + {{ i }}u];
        squares = fma(x_{{ i }}, x_{{ i }}, squares);
        #endfor
    }
    return inverseSqrt(dot(squares, vec4(1.0)) / f32(HEAD_SIZE) + epsilon);
}

// Norms and rotates one piece of a token's key, and stores it with the same piece of its value.
fn append(row: u32, position: u32, page: u32, head: u32, piece: u32) {
    let from_key = head_at(row, {{ key }}u, bound.first_kv_head + head);
    let from_value = head_at(row, {{ value }}u, bound.first_kv_head + head);
    let key_scale = {% if key_norm %}norm_scale(from_key, {{ key_norm.epsilon }}){% else %}1.0{% endif %};
    let value_scale = {% if value_norm %}norm_scale(from_value, {{ value_norm }}){% else %}1.0{% endif %};
    var key: array<vec4<f32>, PIECE_QUADS>;
    var value: array<vec4<f32>, PIECE_QUADS>;
    #for i in range(piece_quads)
    key[{{ i }}] = rotated_key(from_key, piece * PIECE_QUADS + {{ i }}u, position) * key_scale;
    value[{{ i }}] = projected[from_value + piece * PIECE_QUADS + {{ i }}u] * value_scale;
    #endfor
    write_piece(sheet_of(page, head), position, piece, key, value);
}
#endif
