// One session's keys and values, and the RoPE that keys and queries get.
//
// keys    [head][position / 32][16-byte chunk][position % 32]    a lane owns a position, as it owns a row of weights
// values  [head][position][quad]                                 a lane owns four dimensions
// scales  [head][block of 32][position]                          q8_0 only: the key's and the value's, as halves

#include "common/pack_halves.wgsl"
#include "common/sequence.wgsl"

#set coherence = "@coherent " if coherent is defined and coherent else ""
// Each pair's angle for one position, in 2^-32 turns.
@group(0) @binding(0) var<storage, read> turns: array<vec2<u32>>;
// [tokens, queries | keys | values]
@group(0) @binding(1) var<storage, read> projected: array<vec4<f32>>;
{{ coherence }}@group(1) @binding(1) var<storage, read_write> keys: array<vec4<u32>>;

const CONTEXT = {{ heads.context }}u;
const KV_QUADS = {{ heads.all_kv_heads }}u * HEAD_QUADS;
const PROJECTED_QUADS = OUTPUT_QUADS + 2u * KV_QUADS;
const ROTATED_QUADS = {{ heads.rope_dimensions }}u / 4u;

// The product wraps at a whole turn, so the angle is exact at any position and inside the range where sin is accurate.
fn angles(position: u32, pair_of_pairs: u32) -> vec2<f32> {
    return vec2<f32>(bitcast<vec2<i32>>(turns[pair_of_pairs] * position)) * (6.283185307179586 / 4294967296.0);
}

// One quad of the head that starts at `head_at`, rotated.
fn rotated(head_at: u32, quad: u32, position: u32) -> vec4<f32> {
    let x = projected[head_at + quad];
    if quad >= ROTATED_QUADS {
        return x;
    }
    #if heads.half_split
    let pairs = quad % (ROTATED_QUADS / 2u);
    let angle = vec4(angles(position, 2u * pairs), angles(position, 2u * pairs + 1u));
    let other = projected[head_at + (quad + ROTATED_QUADS / 2u) % ROTATED_QUADS];
    return x * cos(angle) + select(other, -other, quad == pairs) * sin(angle);
    #else
    let angle = angles(position, quad);
    return x * cos(angle).xxyy + vec4(-x.y, x.x, -x.w, x.z) * sin(angle).xxyy;
    #endif
}

fn key_at(head: u32, position: u32, chunk: u32) -> u32 {
    return ((head * (CONTEXT / 32u) + position / 32u) * KEY_CHUNKS + chunk) * 32u + position % 32u;
}

fn value_at(head: u32, position: u32, quad: u32) -> u32 {
    return (head * CONTEXT + position) * HEAD_QUADS + quad;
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
    return (head * (HEAD_SIZE / 32u) + block) * CONTEXT + position;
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
    let scale = unpack2x16float(scales[scale_at(head, position, chunk / 2u)]).x;
    return array(
        #for i in range(4)
        vec4<f32>(unpack4xI8(bytes[{{ i }}])) * scale,
        #endfor
    );
}

fn read_value(head: u32, position: u32, quad: u32) -> vec4<f32> {
    let scale = unpack2x16float(scales[scale_at(head, position, quad / 8u)]).y;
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

// Rotates one piece of a token's key, and stores it with the same piece of its value.
fn append(token: u32, head: u32, piece: u32) {
    let position = sequence.position + token;
    let at = (sequence.first_row + token) * PROJECTED_QUADS + OUTPUT_QUADS + (FIRST_KV_HEAD + head) * HEAD_QUADS;
    var key: array<vec4<f32>, PIECE_QUADS>;
    var value: array<vec4<f32>, PIECE_QUADS>;
    #for i in range(8 if heads.q8_0 else 2)
    key[{{ i }}] = rotated(at, piece * PIECE_QUADS + {{ i }}u, position);
    value[{{ i }}] = projected[at + KV_QUADS + piece * PIECE_QUADS + {{ i }}u];
    #endfor
    write_piece(head, position, piece, key, value);
}
