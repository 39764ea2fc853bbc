// One session's keys and values. With a sliding window they are a ring, which later positions write over.
//
// keys    [head][position / 32][16-byte chunk][position % 32]    a lane owns a position, as it owns a row of weights
// values  [head][position][quad]                                 a lane owns four dimensions
// scales  [head][block of 32][position]                          q8_0 only: the key's and the value's, as halves

#include "common/exact_halves.wgsl"
#include "common/heads.wgsl"
#include "common/rope.wgsl"

#set coherence = "@coherent " if coherent is defined and coherent else ""
{{ coherence }}@group(1) @binding(1) var<storage, read_write> keys: array<vec4<u32>>;

const POSITIONS = {{ heads.positions }}u;

fn wrapped(position: u32) -> u32 {
    return position{{ " % POSITIONS" if heads.window }};
}

fn key_at(head: u32, position: u32, chunk: u32) -> u32 {
    return ((head * (POSITIONS / 32u) + wrapped(position) / 32u) * KEY_CHUNKS + chunk) * 32u + position % 32u;
}

fn value_at(head: u32, position: u32, quad: u32) -> u32 {
    return (head * POSITIONS + wrapped(position)) * HEAD_QUADS + quad;
}

#if heads.q8_0
#include "common/round_block.wgsl"

{{ coherence }}@group(1) @binding(2) var<storage, read_write> values: array<u32>;
{{ coherence }}@group(1) @binding(3) var<storage, read_write> scales: array<u32>;

const KEY_CHUNKS = HEAD_SIZE / 16u;
const CHUNK_QUADS = 4u;
// What one lane stores.
const PIECE_QUADS = 8u;

fn scale_at(head: u32, position: u32, block: u32) -> u32 {
    return (head * (HEAD_SIZE / 32u) + block) * POSITIONS + wrapped(position);
}

fn write_piece(head: u32, position: u32, piece: u32, key: array<vec4<f32>, 8>, value: array<vec4<f32>, 8>) {
    let rounded_key = round_block(key);
    let rounded_value = round_block(value);
    keys[key_at(head, position, 2u * piece)] = rounded_key.bytes[0];
    keys[key_at(head, position, 2u * piece + 1u)] = rounded_key.bytes[1];
    #for i in range(8)
    values[value_at(head, position, 8u * piece + {{ i }}u)] = rounded_value.bytes[{{ i // 4 }}][{{ i % 4 }}];
    #endfor
    scales[scale_at(head, position, piece)] = pack_halves(vec2(rounded_key.scale, rounded_value.scale));
}

fn read_key(head: u32, position: u32, chunk: u32) -> array<vec4<f32>, 4> {
    let bytes = keys[key_at(head, position, chunk)];
    let scale = unpack_halves(scales[scale_at(head, position, chunk / 2u)]).x;
    return array(
        #for i in range(4)
        vec4<f32>(unpack4xI8(bytes[{{ i }}])) * scale,
        #endfor
    );
}

fn read_value(head: u32, position: u32, quad: u32) -> vec4<f32> {
    let scale = unpack_halves(scales[scale_at(head, position, quad / 8u)]).y;
    return vec4<f32>(unpack4xI8(values[value_at(head, position, quad)])) * scale;
}
#else
{{ coherence }}@group(1) @binding(2) var<storage, read_write> values: array<vec2<u32>>;

const KEY_CHUNKS = HEAD_SIZE / 8u;
const CHUNK_QUADS = 2u;
const PIECE_QUADS = 2u;

fn pack_quad(x: vec4<f32>) -> vec2<u32> {
    return vec2(pack_halves(x.xy), pack_halves(x.zw));
}

// A key or value that a driver may flush is below 2^-14, which is less than the rounding of one of size 1.
fn unpack_quad(halves: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y));
}

fn write_piece(head: u32, position: u32, piece: u32, key: array<vec4<f32>, 2>, value: array<vec4<f32>, 2>) {
    keys[key_at(head, position, piece)] = vec4(pack_quad(key[0]), pack_quad(key[1]));
    values[value_at(head, position, 2u * piece)] = pack_quad(value[0]);
    values[value_at(head, position, 2u * piece + 1u)] = pack_quad(value[1]);
}

fn read_key(head: u32, position: u32, chunk: u32) -> array<vec4<f32>, 2> {
    let halves = keys[key_at(head, position, chunk)];
    return array(unpack_quad(halves.xy), unpack_quad(halves.zw));
}

fn read_value(head: u32, position: u32, quad: u32) -> vec4<f32> {
    return unpack_quad(values[value_at(head, position, quad)]);
}
#endif

const HEAD_PIECES = HEAD_QUADS / PIECE_QUADS;

#if heads.inputs.key is not none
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
fn append(token: u32, head: u32, piece: u32) {
    let position = sequence.position + token;
    let from_key = head_at(token, {{ heads.inputs.key }}u, FIRST_KV_HEAD + head);
    let from_value = head_at(token, {{ heads.inputs.value }}u, FIRST_KV_HEAD + head);
    let key_scale = {{ "norm_scale(from_key, %s)" | format(heads.inputs.key_norm.epsilon) if heads.inputs.key_norm else "1.0" }};
    let value_scale = {{ "norm_scale(from_value, %s)" | format(heads.inputs.value_norm) if heads.inputs.value_norm else "1.0" }};
    var key: array<vec4<f32>, PIECE_QUADS>;
    var value: array<vec4<f32>, PIECE_QUADS>;
    #for i in range(8 if heads.q8_0 else 2)
    key[{{ i }}] = rotated_key(from_key, piece * PIECE_QUADS + {{ i }}u, position) * key_scale;
    value[{{ i }}] = projected[from_value + piece * PIECE_QUADS + {{ i }}u] * value_scale;
    #endfor
    write_piece(head, position, piece, key, value);
}
#endif
