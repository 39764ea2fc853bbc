// A KV cache of signed bytes, with a scale for every 32. `kv_cache.wgsl` gives the layout.

#include "common/round_block.wgsl"

#if latent
@group(1) @binding(2) var<storage, read_write> scales: array<f32>;

fn stored_value(sheet: u32, position: u32, quad: u32) -> u32 {
    let chunk = keys[key_at(sheet, position, quad / 4u)];
    let pair = select(chunk.xy, chunk.zw, quad % 4u >= 2u);
    return select(pair.x, pair.y, quad % 2u == 1u);
}

fn scales_of(sheet: u32, position: u32, block: u32) -> vec2<f32> {
    return vec2(scales[scale_at(sheet, position, block)]);
}
#else
{{ "@coherent " if coherent }}@group(1) @binding(2) var<storage, read_write> values: array<u32>;
{{ "@coherent " if coherent }}@group(1) @binding(3) var<storage, read_write> scales: array<u32>;

fn stored_value(sheet: u32, position: u32, quad: u32) -> u32 {
    return values[value_at(sheet, position, quad)];
}

// Gives the key's scale and the value's.
fn scales_of(sheet: u32, position: u32, block: u32) -> vec2<f32> {
    return unpack_halves(scales[scale_at(sheet, position, block)]);
}
#endif

const KEY_CHUNKS = KEY_SIZE / 16u;
const CHUNK_QUADS = 4u;
// A piece is the quads of one head that one lane appends. Here it is a block with one scale.
const PIECE_QUADS = 8u;

fn scale_at(sheet: u32, position: u32, block: u32) -> u32 {
    return (sheet * (KEY_SIZE / 32u) + block) * PAGE + position % PAGE;
}

fn write_piece(sheet: u32, position: u32, piece: u32, key: array<vec4<f32>, 8>, value: array<vec4<f32>, 8>) {
    let rounded_key = round_block(key);
    keys[key_at(sheet, position, 2u * piece)] = rounded_key.bytes[0];
    keys[key_at(sheet, position, 2u * piece + 1u)] = rounded_key.bytes[1];
    #if latent
    scales[scale_at(sheet, position, piece)] = rounded_key.scale;
    #else
    let rounded_value = round_block(value);
    #for quad in elements(8)
    values[value_at(sheet, position, 8u * piece + {{ quad }}u)] = rounded_value.bytes[{{ quad.vector }}][{{ quad.component }}];
    #endfor
    scales[scale_at(sheet, position, piece)] = pack_halves(vec2(rounded_key.scale, rounded_value.scale));
    #endif
}

fn read_key(sheet: u32, position: u32, chunk: u32) -> array<vec4<f32>, 4> {
    let bytes = keys[key_at(sheet, position, chunk)];
    let scale = scales_of(sheet, position, chunk / 2u).x;
    return array(
        vec4<f32>(unpack4xI8(bytes[0])) * scale,
        vec4<f32>(unpack4xI8(bytes[1])) * scale,
        vec4<f32>(unpack4xI8(bytes[2])) * scale,
        vec4<f32>(unpack4xI8(bytes[3])) * scale,
    );
}

fn read_value(sheet: u32, position: u32, quad: u32) -> vec4<f32> {
    let scale = scales_of(sheet, position, quad / 8u).y;
    return vec4<f32>(unpack4xI8(stored_value(sheet, position, quad))) * scale;
}

#if matrices
// What is too large is clamped, as in a cache of halves. A NaN stays one.
fn to_halves(x: vec4<f32>) -> vec4<f16> {
    return vec4<f16>(select(x, sign(x) * 65504.0, abs(x) > vec4(65504.0)));
}

fn key_halves(sheet: u32, position: u32, chunk: u32) -> array<vec4<f16>, 4> {
    let key = read_key(sheet, position, chunk);
    return array(to_halves(key[0]), to_halves(key[1]), to_halves(key[2]), to_halves(key[3]));
}

fn value_halves(sheet: u32, position: u32, quad: u32) -> vec4<f16> {
    return to_halves(read_value(sheet, position, quad));
}
#endif
