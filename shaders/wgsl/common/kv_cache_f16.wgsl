// A KV cache of halves. `kv_cache.wgsl` gives the layout.

#if latent
fn stored_value(sheet: u32, position: u32, quad: u32) -> vec2<u32> {
    let chunk = keys[key_at(sheet, position, quad / 2u)];
    return select(chunk.xy, chunk.zw, quad % 2u == 1u);
}
#else
{{ "@coherent " if coherent }}@group(1) @binding(2) var<storage, read_write> values: array<vec2<u32>>;

fn stored_value(sheet: u32, position: u32, quad: u32) -> vec2<u32> {
    return values[value_at(sheet, position, quad)];
}
#endif

const KEY_CHUNKS = KEY_SIZE / 8u;
const CHUNK_QUADS = 2u;
// A piece is the quads of one head that one lane appends. Here it is one chunk of a key.
const PIECE_QUADS = 2u;

fn pack_quad(x: vec4<f32>) -> vec2<u32> {
    return vec2(pack_halves(x.xy), pack_halves(x.zw));
}

// A key or value that a driver may flush is below 2^-14, which is less than the rounding of one of size 1.
fn unpack_quad(halves: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y));
}

fn write_piece(sheet: u32, position: u32, piece: u32, key: array<vec4<f32>, 2>, value: array<vec4<f32>, 2>) {
    keys[key_at(sheet, position, piece)] = vec4(pack_quad(key[0]), pack_quad(key[1]));
    #if not latent
    values[value_at(sheet, position, 2u * piece)] = pack_quad(value[0]);
    values[value_at(sheet, position, 2u * piece + 1u)] = pack_quad(value[1]);
    #endif
}

fn read_key(sheet: u32, position: u32, chunk: u32) -> array<vec4<f32>, 2> {
    let halves = keys[key_at(sheet, position, chunk)];
    return array(unpack_quad(halves.xy), unpack_quad(halves.zw));
}

fn read_value(sheet: u32, position: u32, quad: u32) -> vec4<f32> {
    return unpack_quad(stored_value(sheet, position, quad));
}

#if matrices
fn key_halves(sheet: u32, position: u32, chunk: u32) -> array<vec4<f16>, 2> {
    let halves = keys[key_at(sheet, position, chunk)];
    return array(bitcast<vec4<f16>>(halves.xy), bitcast<vec4<f16>>(halves.zw));
}

fn value_halves(sheet: u32, position: u32, quad: u32) -> vec4<f16> {
    return bitcast<vec4<f16>>(stored_value(sheet, position, quad));
}
#endif
