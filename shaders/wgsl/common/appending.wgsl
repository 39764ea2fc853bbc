// Puts a token's key and value in the KV cache.

#include "common/head_input.wgsl"
#include "common/rope.wgsl"

const HEAD_PIECES = KEY_QUADS / PIECE_QUADS;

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

#if latent
// Stores one piece of a token's latent key: of the value, which is normed, or of the dimensions after it, which rotate.
fn append(row: u32, position: u32, page: u32, head: u32, piece: u32) {
    let start = row * ({{ latent.key_width }}u / 4u);
    let first = piece * PIECE_QUADS;
    var key: array<vec4<f32>, PIECE_QUADS>;
    if first < HEAD_QUADS {
        let scale = {% if key_norm %}norm_scale(start + {{ value }}u / 4u, {{ key_norm.epsilon }}){% else %}1.0{% endif %};
        #for i in range(piece_quads)
        key[{{ i }}] = key_quad(start + {{ value }}u / 4u, first + {{ i }}u) * scale;
        #endfor
    } else {
        let quad = first - HEAD_QUADS;
        #for i in range(piece_quads)
        key[{{ i }}] = turn_neighbours(projected[start + {{ key }}u / 4u + quad + {{ i }}u], quad + {{ i }}u);
        #endfor
    }
    write_piece(sheet_of(page, head), position, piece, key, key);
}
#else
// Norms and rotates one piece of a token's key, and stores it with the same piece of its value.
fn append(row: u32, position: u32, page: u32, head: u32, piece: u32) {
    let from_key = head_at(row, {{ key }}u, bound.first_kv_head + head);
    let from_value = head_at(row, {{ value }}u, bound.first_kv_head + head);
    let key_scale = {% if key_norm %}norm_scale(from_key, {{ key_norm.epsilon }}){% else %}1.0{% endif %};
    let value_scale = {% if value_norm %}norm_scale(from_value, {{ value_norm }}){% else %}1.0{% endif %};
    var key: array<vec4<f32>, PIECE_QUADS>;
    var value: array<vec4<f32>, PIECE_QUADS>;
    #for i in range(piece_quads)
    key[{{ i }}] = rotated_key(from_key, piece * PIECE_QUADS + {{ i }}u) * key_scale;
    value[{{ i }}] = projected[from_value + piece * PIECE_QUADS + {{ i }}u] * value_scale;
    #endfor
    write_piece(sheet_of(page, head), position, piece, key, value);
}
#endif
#endif
