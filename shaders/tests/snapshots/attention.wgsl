fn pack_halves(x: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(x);
    let size = bits & vec2(0x7fffffffu);
    let smallest_normal = vec2(0x38800000u);
    let normal = (min(size, vec2(0x477fe000u)) - vec2(0x38000000u - 0x1000u)) >> vec2(13u);
    let subnormal = vec2<u32>(round(bitcast<vec2<f32>>(min(size, smallest_normal)) * 0x1p24f));
    let finite = select(normal, subnormal, size < smallest_normal);
    let halves = select(finite, vec2(0x7e00u), size >= vec2(0x7f800000u)) | ((bits >> vec2(16u)) & vec2(0x8000u));
    return halves.x | (halves.y << 16u);
}

const HEAD_SIZE = 128u;
const HEAD_QUADS = HEAD_SIZE / 4u;
const KEY_SIZE = 128u;
const KEY_QUADS = KEY_SIZE / 4u;
const GROUP = 4u;
const HEADS = 8u * GROUP;
struct Piece { first_kv_head: u32, kv_heads: u32 }
@group(1) @binding(0) var<uniform> bound: Piece;
@coherent @group(1) @binding(1) var<storage, read_write> keys: array<vec4<u32>>;
const PAGE = 256u;

fn sheet_of(page: u32, head: u32) -> u32 {
    return page * bound.kv_heads + head;
}

fn key_at(sheet: u32, position: u32, chunk: u32) -> u32 {
    return ((sheet * (PAGE / 32u) + position % PAGE / 32u) * KEY_CHUNKS + chunk) * 32u + position % 32u;
}

fn value_at(sheet: u32, position: u32, quad: u32) -> u32 {
    return (sheet * PAGE + position % PAGE) * HEAD_QUADS + quad;
}

@coherent @group(1) @binding(2) var<storage, read_write> values: array<vec2<u32>>;

fn stored_value(sheet: u32, position: u32, quad: u32) -> vec2<u32> {
    return values[value_at(sheet, position, quad)];
}

const KEY_CHUNKS = KEY_SIZE / 8u;
const CHUNK_QUADS = 2u;
const PIECE_QUADS = 2u;

fn pack_quad(x: vec4<f32>) -> vec2<u32> {
    return vec2(pack_halves(x.xy), pack_halves(x.zw));
}

fn unpack_quad(halves: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y));
}

fn write_piece(sheet: u32, position: u32, piece: u32, key: array<vec4<f32>, 2>, value: array<vec4<f32>, 2>) {
    keys[key_at(sheet, position, piece)] = vec4(pack_quad(key[0]), pack_quad(key[1]));
    values[value_at(sheet, position, 2u * piece)] = pack_quad(value[0]);
    values[value_at(sheet, position, 2u * piece + 1u)] = pack_quad(value[1]);
}

fn read_key(sheet: u32, position: u32, chunk: u32) -> array<vec4<f32>, 2> {
    let halves = keys[key_at(sheet, position, chunk)];
    return array(unpack_quad(halves.xy), unpack_quad(halves.zw));
}

fn read_value(sheet: u32, position: u32, quad: u32) -> vec4<f32> {
    return unpack_quad(stored_value(sheet, position, quad));
}

@group(0) @binding(0) var<storage, read> weights: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read> projected: array<vec4<f32>>;
const PROJECTED_QUADS = 6144u / 4u;

fn head_at(row: u32, column: u32, head: u32) -> u32 {
    return row * PROJECTED_QUADS + column / 4u + head * HEAD_QUADS;
}

const ROTATED_QUADS = 128u / 4u;
const AXIS_QUADS = ROTATED_QUADS / 2u;
var<private> rotation: Rotation;

fn angles(four_pairs: u32) -> vec4<f32> {
    let at = rotation.is_long * 1u * AXIS_QUADS + four_pairs;
    var turns = weights[at] * rotation.time;
    return vec4<f32>(bitcast<vec4<i32>>(turns)) * (6.283185307179586 / 4294967296.0);
}

fn turn_neighbours(x: vec4<f32>, quad: u32) -> vec4<f32> {
    let four = angles(quad / 2u);
    let angle = select(four.xy, four.zw, quad % 2u == 1u);
    return (x * cos(angle).xxyy + vec4(-x.y, x.x, -x.w, x.z) * sin(angle).xxyy) * 1e0f;
}

fn query_quad(at: u32, quad: u32) -> vec4<f32> {
    return projected[at + quad];
}

fn rotated_query(at: u32, quad: u32) -> vec4<f32> {
    let x = query_quad(at, quad);
    if quad >= ROTATED_QUADS {
        return x;
    }
    return turn_neighbours(x, quad);
}

fn key_quad(at: u32, quad: u32) -> vec4<f32> {
    return projected[at + quad];
}

fn rotated_key(at: u32, quad: u32) -> vec4<f32> {
    let x = key_quad(at, quad);
    if quad >= ROTATED_QUADS {
        return x;
    }
    return turn_neighbours(x, quad);
}

const HEAD_PIECES = KEY_QUADS / PIECE_QUADS;

fn append(row: u32, position: u32, page: u32, head: u32, piece: u32) {
    let from_key = head_at(row, 4096u, bound.first_kv_head + head);
    let from_value = head_at(row, 5120u, bound.first_kv_head + head);
    let key_scale = 1.0;
    let value_scale = 1.0;
    var key: array<vec4<f32>, PIECE_QUADS>;
    var value: array<vec4<f32>, PIECE_QUADS>;
    key[0] = rotated_key(from_key, piece * PIECE_QUADS + 0u) * key_scale;
    value[0] = projected[from_value + piece * PIECE_QUADS + 0u] * value_scale;
    key[1] = rotated_key(from_key, piece * PIECE_QUADS + 1u) * key_scale;
    value[1] = projected[from_value + piece * PIECE_QUADS + 1u] * value_scale;
    write_piece(sheet_of(page, head), position, piece, key, value);
}

fn whole_query(row: u32, head: u32, quad: u32) -> vec4<f32> {
    let x = rotated_query(head_at(row, 0u, head), quad);
    return x;
}

struct Rotation {
    is_long: u32,
    time: u32,
    cell: u32,
}

struct AttentionItem {
    row: u32,
    position: u32,
    rotation: Rotation,
    ahead: u32,
    first_query: u32,
    last_query: u32,
    start: u32,
    end: u32,
    table: u32,
    slot: u32,
    splits: u32,
}

const UNSPLIT = 0xffffffffu;
@group(0) @binding(2) var<storage, read> work: array<u32>;

fn item_at(index: u32) -> AttentionItem {
    let at = index * 13u;
    let rotation = Rotation(work[at + 2u], work[at + 3u], work[at + 4u]);
    return AttentionItem(work[at], work[at + 1u], rotation, work[at + 5u], work[at + 6u], work[at + 7u], work[at + 8u], work[at + 9u], work[at + 10u], work[at + 11u], work[at + 12u], );
}

fn query_head(kv_head: u32, query: u32) -> u32 {
    return (bound.first_kv_head + kv_head) * GROUP + query % GROUP;
}

@group(0) @binding(3) var<storage, read_write> partials: array<vec4<f32>>;
const PARTIAL_QUADS = HEAD_QUADS + 1u;

fn partial_at(slot: u32, head: u32) -> u32 {
    return (slot * HEADS + head) * PARTIAL_QUADS;
}

@group(0) @binding(4) var<storage, read_write> output: array<vec4<f32>>;

fn write_head(row: u32, head: u32, quad: u32, sum: vec4<f32>, peak: f32, mass: f32) {
    var result = sum / mass;
    output[(row * HEADS + head) * HEAD_QUADS + quad] = result;
}

const THREADS = 128u;
const QUERIES = 4u;
const BUNDLES = 1u;
const POSITION_LANES = THREADS / HEAD_QUADS;
const TURN_POSITIONS = 8u * POSITION_LANES;
const FOLD = 8u;
const FOLDS = THREADS / FOLD;
const MASKED = -1e38;
var<workgroup> query_quads: array<vec4<f32>, QUERIES * KEY_QUADS>;
var<workgroup> shared_tile: array<vec4<f32>, BUNDLES * THREADS>;
var<workgroup> folded: array<vec4<f32>, BUNDLES * FOLDS>;
alias Bundles = array<vec4<f32>, BUNDLES>;

fn largest(mine: Bundles, local: u32) -> Bundles {
    shared_tile[0u * THREADS + local] = mine[0];
    workgroupBarrier();
    if local < BUNDLES * FOLDS {
        let first = local / FOLDS * THREADS + local % FOLDS;
        var a = shared_tile[first];
        for (var i = 1u; i < FOLD; i++) {
            let b = shared_tile[first + i * FOLDS];
            a = max(a, b);
        }
        folded[local] = a;
    }
    workgroupBarrier();
    var all: Bundles;
    {
        var a = folded[0u * FOLDS];
        for (var i = 1u; i < FOLDS; i++) {
            let b = folded[0u * FOLDS + i];
            a = max(a, b);
        }
        all[0] = a;
    }
    return all;
}

fn total(mine: Bundles, local: u32) -> Bundles {
    shared_tile[0u * THREADS + local] = mine[0];
    workgroupBarrier();
    if local < BUNDLES * FOLDS {
        let first = local / FOLDS * THREADS + local % FOLDS;
        var a = shared_tile[first];
        for (var i = 1u; i < FOLD; i++) {
            let b = shared_tile[first + i * FOLDS];
            a = a + b;
        }
        folded[local] = a;
    }
    workgroupBarrier();
    var all: Bundles;
    {
        var a = folded[0u * FOLDS];
        for (var i = 1u; i < FOLDS; i++) {
            let b = folded[0u * FOLDS + i];
            a = a + b;
        }
        all[0] = a;
    }
    return all;
}

fn scores_at(sheet: u32, position: u32) -> Bundles {
    var scores = Bundles();
    for (var chunk = 0u; chunk < KEY_CHUNKS; chunk += 4u) {
        let key_0 = read_key(sheet, position, chunk + 0u);
        let key_1 = read_key(sheet, position, chunk + 1u);
        let key_2 = read_key(sheet, position, chunk + 2u);
        let key_3 = read_key(sheet, position, chunk + 3u);
        {
            let k = key_0[0];
            let x = query_quads[0u * KEY_QUADS + chunk * CHUNK_QUADS + 0u];
            scores[0][0] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][0]))));
        }
        {
            let k = key_0[0];
            let x = query_quads[1u * KEY_QUADS + chunk * CHUNK_QUADS + 0u];
            scores[0][1] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][1]))));
        }
        {
            let k = key_0[0];
            let x = query_quads[2u * KEY_QUADS + chunk * CHUNK_QUADS + 0u];
            scores[0][2] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][2]))));
        }
        {
            let k = key_0[0];
            let x = query_quads[3u * KEY_QUADS + chunk * CHUNK_QUADS + 0u];
            scores[0][3] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][3]))));
        }
        {
            let k = key_0[1];
            let x = query_quads[0u * KEY_QUADS + chunk * CHUNK_QUADS + 1u];
            scores[0][0] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][0]))));
        }
        {
            let k = key_0[1];
            let x = query_quads[1u * KEY_QUADS + chunk * CHUNK_QUADS + 1u];
            scores[0][1] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][1]))));
        }
        {
            let k = key_0[1];
            let x = query_quads[2u * KEY_QUADS + chunk * CHUNK_QUADS + 1u];
            scores[0][2] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][2]))));
        }
        {
            let k = key_0[1];
            let x = query_quads[3u * KEY_QUADS + chunk * CHUNK_QUADS + 1u];
            scores[0][3] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][3]))));
        }
        {
            let k = key_1[0];
            let x = query_quads[0u * KEY_QUADS + chunk * CHUNK_QUADS + 2u];
            scores[0][0] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][0]))));
        }
        {
            let k = key_1[0];
            let x = query_quads[1u * KEY_QUADS + chunk * CHUNK_QUADS + 2u];
            scores[0][1] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][1]))));
        }
        {
            let k = key_1[0];
            let x = query_quads[2u * KEY_QUADS + chunk * CHUNK_QUADS + 2u];
            scores[0][2] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][2]))));
        }
        {
            let k = key_1[0];
            let x = query_quads[3u * KEY_QUADS + chunk * CHUNK_QUADS + 2u];
            scores[0][3] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][3]))));
        }
        {
            let k = key_1[1];
            let x = query_quads[0u * KEY_QUADS + chunk * CHUNK_QUADS + 3u];
            scores[0][0] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][0]))));
        }
        {
            let k = key_1[1];
            let x = query_quads[1u * KEY_QUADS + chunk * CHUNK_QUADS + 3u];
            scores[0][1] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][1]))));
        }
        {
            let k = key_1[1];
            let x = query_quads[2u * KEY_QUADS + chunk * CHUNK_QUADS + 3u];
            scores[0][2] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][2]))));
        }
        {
            let k = key_1[1];
            let x = query_quads[3u * KEY_QUADS + chunk * CHUNK_QUADS + 3u];
            scores[0][3] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][3]))));
        }
        {
            let k = key_2[0];
            let x = query_quads[0u * KEY_QUADS + chunk * CHUNK_QUADS + 4u];
            scores[0][0] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][0]))));
        }
        {
            let k = key_2[0];
            let x = query_quads[1u * KEY_QUADS + chunk * CHUNK_QUADS + 4u];
            scores[0][1] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][1]))));
        }
        {
            let k = key_2[0];
            let x = query_quads[2u * KEY_QUADS + chunk * CHUNK_QUADS + 4u];
            scores[0][2] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][2]))));
        }
        {
            let k = key_2[0];
            let x = query_quads[3u * KEY_QUADS + chunk * CHUNK_QUADS + 4u];
            scores[0][3] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][3]))));
        }
        {
            let k = key_2[1];
            let x = query_quads[0u * KEY_QUADS + chunk * CHUNK_QUADS + 5u];
            scores[0][0] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][0]))));
        }
        {
            let k = key_2[1];
            let x = query_quads[1u * KEY_QUADS + chunk * CHUNK_QUADS + 5u];
            scores[0][1] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][1]))));
        }
        {
            let k = key_2[1];
            let x = query_quads[2u * KEY_QUADS + chunk * CHUNK_QUADS + 5u];
            scores[0][2] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][2]))));
        }
        {
            let k = key_2[1];
            let x = query_quads[3u * KEY_QUADS + chunk * CHUNK_QUADS + 5u];
            scores[0][3] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][3]))));
        }
        {
            let k = key_3[0];
            let x = query_quads[0u * KEY_QUADS + chunk * CHUNK_QUADS + 6u];
            scores[0][0] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][0]))));
        }
        {
            let k = key_3[0];
            let x = query_quads[1u * KEY_QUADS + chunk * CHUNK_QUADS + 6u];
            scores[0][1] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][1]))));
        }
        {
            let k = key_3[0];
            let x = query_quads[2u * KEY_QUADS + chunk * CHUNK_QUADS + 6u];
            scores[0][2] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][2]))));
        }
        {
            let k = key_3[0];
            let x = query_quads[3u * KEY_QUADS + chunk * CHUNK_QUADS + 6u];
            scores[0][3] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][3]))));
        }
        {
            let k = key_3[1];
            let x = query_quads[0u * KEY_QUADS + chunk * CHUNK_QUADS + 7u];
            scores[0][0] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][0]))));
        }
        {
            let k = key_3[1];
            let x = query_quads[1u * KEY_QUADS + chunk * CHUNK_QUADS + 7u];
            scores[0][1] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][1]))));
        }
        {
            let k = key_3[1];
            let x = query_quads[2u * KEY_QUADS + chunk * CHUNK_QUADS + 7u];
            scores[0][2] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][2]))));
        }
        {
            let k = key_3[1];
            let x = query_quads[3u * KEY_QUADS + chunk * CHUNK_QUADS + 7u];
            scores[0][3] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[0][3]))));
        }
    }
    return scores;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let head = group.y;
    let item = item_at(group.x);
    let first_query = item.first_query;
    let last_query = item.last_query;
    let end = item.end;
    rotation = item.rotation;
    if end > item.position && local < HEAD_PIECES {
        append(item.row, item.position, work[item.table + item.position / PAGE], head, local);
    }
    storageBarrier();
    for (var i = local; i < QUERIES * KEY_QUADS; i += THREADS) {
        let query = min(first_query + i / KEY_QUADS, last_query);
        query_quads[i] = whole_query(item.row, query_head(head, query), i % KEY_QUADS) * 8.8388346e-2f;
    }
    workgroupBarrier();
    let quad = local % HEAD_QUADS;
    let position_lane = local / HEAD_QUADS;
    var peaks: Bundles;
    peaks[0] = vec4(MASKED);
    var masses = Bundles();
    var mixed = array<vec4<f32>, QUERIES>();
    for (var tile = item.start / THREADS * THREADS; tile < end; tile += THREADS) {
        let sheet = sheet_of(work[item.table + tile / PAGE], head);
        let position = tile + local;
        var scores = Bundles(vec4(MASKED), );
        if position >= item.start && position < end {
            scores = scores_at(sheet, position);
        }
        let tile_peaks = largest(scores, local);
        {
            let peak = max(peaks[0], tile_peaks[0]);
            let fade = exp(peaks[0] - peak);
            let mass = exp(scores[0] - peak);
            peaks[0] = peak;
            masses[0] = fma(masses[0], fade, mass);
            shared_tile[0u * THREADS + local] = mass;
            mixed[0] *= fade[0];
            mixed[1] *= fade[1];
            mixed[2] *= fade[2];
            mixed[3] *= fade[3];
        }
        workgroupBarrier();
        if position_lane < POSITION_LANES {
            for (var at = tile + position_lane; at < min(tile + THREADS, end); at += TURN_POSITIONS) {
                let i = at - tile;
                let value_0 = read_value(sheet, clamp(at + 0u * POSITION_LANES, 0u, end - 1u), quad);
                let value_1 = read_value(sheet, clamp(at + 1u * POSITION_LANES, 0u, end - 1u), quad);
                let value_2 = read_value(sheet, clamp(at + 2u * POSITION_LANES, 0u, end - 1u), quad);
                let value_3 = read_value(sheet, clamp(at + 3u * POSITION_LANES, 0u, end - 1u), quad);
                let value_4 = read_value(sheet, clamp(at + 4u * POSITION_LANES, 0u, end - 1u), quad);
                let value_5 = read_value(sheet, clamp(at + 5u * POSITION_LANES, 0u, end - 1u), quad);
                let value_6 = read_value(sheet, clamp(at + 6u * POSITION_LANES, 0u, end - 1u), quad);
                let value_7 = read_value(sheet, clamp(at + 7u * POSITION_LANES, 0u, end - 1u), quad);
                if THREADS % TURN_POSITIONS == 0u || i + 0u * POSITION_LANES < THREADS {
                    let mass_0 = shared_tile[0u * THREADS + i + 0u * POSITION_LANES];
                    mixed[0] = fma(value_0, vec4(mass_0[0]), mixed[0]);
                    mixed[1] = fma(value_0, vec4(mass_0[1]), mixed[1]);
                    mixed[2] = fma(value_0, vec4(mass_0[2]), mixed[2]);
                    mixed[3] = fma(value_0, vec4(mass_0[3]), mixed[3]);
                }
                if THREADS % TURN_POSITIONS == 0u || i + 1u * POSITION_LANES < THREADS {
                    let mass_0 = shared_tile[0u * THREADS + i + 1u * POSITION_LANES];
                    mixed[0] = fma(value_1, vec4(mass_0[0]), mixed[0]);
                    mixed[1] = fma(value_1, vec4(mass_0[1]), mixed[1]);
                    mixed[2] = fma(value_1, vec4(mass_0[2]), mixed[2]);
                    mixed[3] = fma(value_1, vec4(mass_0[3]), mixed[3]);
                }
                if THREADS % TURN_POSITIONS == 0u || i + 2u * POSITION_LANES < THREADS {
                    let mass_0 = shared_tile[0u * THREADS + i + 2u * POSITION_LANES];
                    mixed[0] = fma(value_2, vec4(mass_0[0]), mixed[0]);
                    mixed[1] = fma(value_2, vec4(mass_0[1]), mixed[1]);
                    mixed[2] = fma(value_2, vec4(mass_0[2]), mixed[2]);
                    mixed[3] = fma(value_2, vec4(mass_0[3]), mixed[3]);
                }
                if THREADS % TURN_POSITIONS == 0u || i + 3u * POSITION_LANES < THREADS {
                    let mass_0 = shared_tile[0u * THREADS + i + 3u * POSITION_LANES];
                    mixed[0] = fma(value_3, vec4(mass_0[0]), mixed[0]);
                    mixed[1] = fma(value_3, vec4(mass_0[1]), mixed[1]);
                    mixed[2] = fma(value_3, vec4(mass_0[2]), mixed[2]);
                    mixed[3] = fma(value_3, vec4(mass_0[3]), mixed[3]);
                }
                if THREADS % TURN_POSITIONS == 0u || i + 4u * POSITION_LANES < THREADS {
                    let mass_0 = shared_tile[0u * THREADS + i + 4u * POSITION_LANES];
                    mixed[0] = fma(value_4, vec4(mass_0[0]), mixed[0]);
                    mixed[1] = fma(value_4, vec4(mass_0[1]), mixed[1]);
                    mixed[2] = fma(value_4, vec4(mass_0[2]), mixed[2]);
                    mixed[3] = fma(value_4, vec4(mass_0[3]), mixed[3]);
                }
                if THREADS % TURN_POSITIONS == 0u || i + 5u * POSITION_LANES < THREADS {
                    let mass_0 = shared_tile[0u * THREADS + i + 5u * POSITION_LANES];
                    mixed[0] = fma(value_5, vec4(mass_0[0]), mixed[0]);
                    mixed[1] = fma(value_5, vec4(mass_0[1]), mixed[1]);
                    mixed[2] = fma(value_5, vec4(mass_0[2]), mixed[2]);
                    mixed[3] = fma(value_5, vec4(mass_0[3]), mixed[3]);
                }
                if THREADS % TURN_POSITIONS == 0u || i + 6u * POSITION_LANES < THREADS {
                    let mass_0 = shared_tile[0u * THREADS + i + 6u * POSITION_LANES];
                    mixed[0] = fma(value_6, vec4(mass_0[0]), mixed[0]);
                    mixed[1] = fma(value_6, vec4(mass_0[1]), mixed[1]);
                    mixed[2] = fma(value_6, vec4(mass_0[2]), mixed[2]);
                    mixed[3] = fma(value_6, vec4(mass_0[3]), mixed[3]);
                }
                if THREADS % TURN_POSITIONS == 0u || i + 7u * POSITION_LANES < THREADS {
                    let mass_0 = shared_tile[0u * THREADS + i + 7u * POSITION_LANES];
                    mixed[0] = fma(value_7, vec4(mass_0[0]), mixed[0]);
                    mixed[1] = fma(value_7, vec4(mass_0[1]), mixed[1]);
                    mixed[2] = fma(value_7, vec4(mass_0[2]), mixed[2]);
                    mixed[3] = fma(value_7, vec4(mass_0[3]), mixed[3]);
                }
            }
        }
        workgroupBarrier();
    }
    let totals = total(masses, local);
    for (var c = 0u; c < min(4u, QUERIES); c++) {
        var mine_0 = mixed[0];
        mine_0 = select(mine_0, mixed[1], c == 1u);
        mine_0 = select(mine_0, mixed[2], c == 2u);
        mine_0 = select(mine_0, mixed[3], c == 3u);
        shared_tile[0u * THREADS + local] = mine_0;
        workgroupBarrier();
        if local < HEAD_QUADS && first_query + 0u + c <= last_query {
            write(item, first_query + 0u + c, head, local, 0u, component(peaks[0], c), component(totals[0], c));
        }
        workgroupBarrier();
    }
}

fn component(values: vec4<f32>, index: u32) -> f32 {
    let pair = select(values.xy, values.zw, index >= 2u);
    return select(pair.x, pair.y, index % 2u == 1u);
}

fn write(item: AttentionItem, query: u32, kv_head: u32, quad: u32, bundle: u32, peak: f32, mass: f32) {
    var sum = vec4(0.0);
    for (var lane = 0u; lane < POSITION_LANES; lane++) {
        sum += shared_tile[bundle * THREADS + lane * HEAD_QUADS + quad];
    }
    let head = query_head(kv_head, query);
    if item.slot == UNSPLIT {
        write_head(item.row, head, quad, sum, peak, mass);
        return;
    }
    let at = partial_at(item.slot, head);
    partials[at + quad] = sum;
    if quad == 0u {
        partials[at + HEAD_QUADS] = vec4(peak, mass, 0.0, 0.0);
    }
}
