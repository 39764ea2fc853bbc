enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);
const TILE_HEIGHT = 16u;
alias LeftTile = coop_mat16x16<f16, A>;
alias RightTile = coop_mat16x16<f16, B>;
alias SumTile = coop_mat16x16<f32, C>;
@group(0) @binding(0) var<storage, read> queries: array<vec4<f16>>;
const SIDE = 16u;
const SIDE_QUADS = SIDE / 4u;
const ROW_SHARES = 2u;
const SHARE_QUERIES = 16u;
const KEY_STRIDE = KEY_QUADS + 2u;
const SEGMENT_STRIDE = SEGMENTS + 2u;
var<workgroup> staged: array<vec4<f16>, max(POSITIONS * KEY_STRIDE, HEAD_SIZE * SEGMENT_STRIDE)>;
var<workgroup> tile_weights: array<vec4<f16>, QUERIES * SEGMENT_STRIDE>;

fn put_weights(segment: u32, bundle: u32, weights: array<vec4<f32>, 4>) -> vec4<f32> {
    var sum: vec4<f32>;
    let rounded_0 = vec4<f16>(vec4(weights[0][0], weights[1][0], weights[2][0], weights[3][0]));
    tile_weights[(bundle * 4u + 0u) * SEGMENT_STRIDE + segment] = rounded_0;
    sum[0] = dot(vec4<f32>(rounded_0), vec4(1.0));
    let rounded_1 = vec4<f16>(vec4(weights[0][1], weights[1][1], weights[2][1], weights[3][1]));
    tile_weights[(bundle * 4u + 1u) * SEGMENT_STRIDE + segment] = rounded_1;
    sum[1] = dot(vec4<f32>(rounded_1), vec4(1.0));
    let rounded_2 = vec4<f16>(vec4(weights[0][2], weights[1][2], weights[2][2], weights[3][2]));
    tile_weights[(bundle * 4u + 2u) * SEGMENT_STRIDE + segment] = rounded_2;
    sum[2] = dot(vec4<f32>(rounded_2), vec4(1.0));
    let rounded_3 = vec4<f16>(vec4(weights[0][3], weights[1][3], weights[2][3], weights[3][3]));
    tile_weights[(bundle * 4u + 3u) * SEGMENT_STRIDE + segment] = rounded_3;
    sum[3] = dot(vec4<f32>(rounded_3), vec4(1.0));
    return sum;
}

const KEY_JOBS = POSITIONS * KEY_CHUNKS;
const VALUE_JOBS = SEGMENTS * HEAD_QUADS;

fn has_job(jobs: u32, local: u32, turn: u32) -> bool {
    return (turn + 1u) * THREADS <= jobs || turn * THREADS + local < jobs;
}

fn key_job(local: u32, turn: u32) -> vec2<u32> {
    let job = select(0u, turn * THREADS + local, has_job(KEY_JOBS, local, turn));
    return vec2(job % POSITIONS, job / POSITIONS);
}

fn value_job(local: u32, turn: u32) -> vec2<u32> {
    let job = select(0u, turn * THREADS + local, has_job(VALUE_JOBS, local, turn));
    return vec2(job / 8u % SEGMENTS, job / (8u * SEGMENTS) * 8u + job % 8u);
}

fn put_key(job: vec2<u32>, chunk: array<vec4<f16>, CHUNK_QUADS>) {
    staged[job.x * KEY_STRIDE + job.y * CHUNK_QUADS + 0u] = chunk[0];
    staged[job.x * KEY_STRIDE + job.y * CHUNK_QUADS + 1u] = chunk[1];
}

fn put_values(job: vec2<u32>, values: mat4x4<f16>) {
    staged[row_of(job.y, 0u) * SEGMENT_STRIDE + job.x] = vec4(values[0][0], values[1][0], values[2][0], values[3][0]);
    staged[row_of(job.y, 1u) * SEGMENT_STRIDE + job.x] = vec4(values[0][1], values[1][1], values[2][1], values[3][1]);
    staged[row_of(job.y, 2u) * SEGMENT_STRIDE + job.x] = vec4(values[0][2], values[1][2], values[2][2], values[3][2]);
    staged[row_of(job.y, 3u) * SEGMENT_STRIDE + job.x] = vec4(values[0][3], values[1][3], values[2][3], values[3][3]);
}

const HEAD_SIZE = 128u;
const HEAD_QUADS = HEAD_SIZE / 4u;
const KEY_SIZE = 128u;
const KEY_QUADS = KEY_SIZE / 4u;
const GROUP = 4u;
const HEADS = 8u * GROUP;
struct Piece { first_kv_head: u32, kv_heads: u32 }
@group(1) @binding(0) var<uniform> bound: Piece;
@group(1) @binding(1) var<storage, read_write> keys: array<vec4<u32>>;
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

@group(1) @binding(2) var<storage, read_write> values: array<vec2<u32>>;

fn stored_value(sheet: u32, position: u32, quad: u32) -> vec2<u32> {
    return values[value_at(sheet, position, quad)];
}

const KEY_CHUNKS = KEY_SIZE / 8u;
const CHUNK_QUADS = 2u;
const PIECE_QUADS = 2u;

fn key_halves(sheet: u32, position: u32, chunk: u32) -> array<vec4<f16>, 2> {
    let halves = keys[key_at(sheet, position, chunk)];
    return array(bitcast<vec4<f16>>(halves.xy), bitcast<vec4<f16>>(halves.zw));
}

fn value_halves(sheet: u32, position: u32, quad: u32) -> vec4<f16> {
    return bitcast<vec4<f16>>(stored_value(sheet, position, quad));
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

const STRIP_QUADS = 4u;

fn query_quad_at(kv_head: u32, query: u32, quad: u32) -> u32 {
    let strip = kv_head * (KEY_QUADS / STRIP_QUADS) + quad / STRIP_QUADS;
    return (strip * (this_step.tokens * GROUP) + query) * STRIP_QUADS + quad % STRIP_QUADS;
}

struct Step {
    output_rows: array<vec4<u32>, 2>,
    outputs: u32,
    first_output: u32,
    tokens: u32,
}

@group(0) @binding(1) var<uniform> this_step: Step;
const THREADS = 256u;
const QUERIES = 64u;
const POSITIONS = 64u;
const BUNDLES = QUERIES / 4u;
const SEGMENTS = POSITIONS / 4u;
const BUNDLE_LANES = min(THREADS / BUNDLES, SEGMENTS);
const SCORE_STRIDE = BUNDLES + 1u;
const FIRST_WEIGHT = 6.0;
const LAST_WEIGHT = 15.0;
const NO_LEVEL = -1e30;
const MASKED = -1e38;
const NO_TILE = 0xffffffffu;
var<workgroup> scores: array<vec4<f32>, POSITIONS * SCORE_STRIDE>;
var<workgroup> peaks: array<atomic<i32>, QUERIES + 4u>;
const RISING_TILE = QUERIES;

fn sortable(bits: i32) -> i32 {
    return bits ^ ((bits >> 31u) & 0x7fffffff);
}

fn row_of(segment: u32, index: u32) -> u32 {
    return segment / 8u * 32u + index * 8u + segment % 8u;
}

fn queries_of(item: AttentionItem, bundle: u32) -> vec4<u32> {
    return item.first_query + bundle * 4u + vec4(0u, 1u, 2u, 3u);
}

fn sees_all(item: AttentionItem, tile: u32) -> bool {
    let is_within = tile + POSITIONS <= min(item.position + item.first_query / GROUP + item.ahead + 1u, item.end);
    return is_within;
}

fn sees(item: AttentionItem, bundle: u32, position: u32) -> vec4<bool> {
    let own = item.position + queries_of(item, bundle) / GROUP;
    let is_within = vec4(position) <= min(own + item.ahead, vec4(item.end - 1u));
    return is_within;
}

fn nearest(item: AttentionItem, position: u32) -> u32 {
    return clamp(position, 0u, item.end - 1u);
}

fn sheet_at(item: AttentionItem, head: u32, tile: u32) -> u32 {
    return sheet_of(work[item.table + tile / PAGE], head);
}

fn weigh(item: AttentionItem, tile: u32, segment: u32, bundle: u32, level: vec4<f32>) -> vec4<f32> {
    var score_0 = scores[row_of(segment, 0u) * SCORE_STRIDE + bundle] * 1.2751743e-1f;
    var score_1 = scores[row_of(segment, 1u) * SCORE_STRIDE + bundle] * 1.2751743e-1f;
    var score_2 = scores[row_of(segment, 2u) * SCORE_STRIDE + bundle] * 1.2751743e-1f;
    var score_3 = scores[row_of(segment, 3u) * SCORE_STRIDE + bundle] * 1.2751743e-1f;
    if !sees_all(item, tile) {
        score_0 = select(vec4(MASKED), score_0, sees(item, bundle, tile + row_of(segment, 0u)));
        score_1 = select(vec4(MASKED), score_1, sees(item, bundle, tile + row_of(segment, 1u)));
        score_2 = select(vec4(MASKED), score_2, sees(item, bundle, tile + row_of(segment, 2u)));
        score_3 = select(vec4(MASKED), score_3, sees(item, bundle, tile + row_of(segment, 3u)));
    }
    let top = max(max(score_0, score_1), max(score_2, score_3));
    if any(top - level > vec4(LAST_WEIGHT)) {
        if top[0] - level[0] > LAST_WEIGHT && queries_of(item, bundle)[0] <= item.last_query {
            atomicMax(&peaks[bundle * 4u + 0u], sortable(bitcast<i32>(top[0])));
            atomicStore(&peaks[RISING_TILE], i32(tile));
        }
        if top[1] - level[1] > LAST_WEIGHT && queries_of(item, bundle)[1] <= item.last_query {
            atomicMax(&peaks[bundle * 4u + 1u], sortable(bitcast<i32>(top[1])));
            atomicStore(&peaks[RISING_TILE], i32(tile));
        }
        if top[2] - level[2] > LAST_WEIGHT && queries_of(item, bundle)[2] <= item.last_query {
            atomicMax(&peaks[bundle * 4u + 2u], sortable(bitcast<i32>(top[2])));
            atomicStore(&peaks[RISING_TILE], i32(tile));
        }
        if top[3] - level[3] > LAST_WEIGHT && queries_of(item, bundle)[3] <= item.last_query {
            atomicMax(&peaks[bundle * 4u + 3u], sortable(bitcast<i32>(top[3])));
            atomicStore(&peaks[RISING_TILE], i32(tile));
        }
    }
    return put_weights(segment, bundle, array(exp2(score_0 - level), exp2(score_1 - level), exp2(score_2 - level), exp2(score_3 - level)));
}

fn level_of(query: u32) -> f32 {
    return bitcast<f32>(sortable(atomicLoad(&peaks[query]))) - FIRST_WEIGHT;
}

fn partial_of(item: AttentionItem, head: u32, query: u32) -> u32 {
    return partial_at(item.slot + query / GROUP * item.splits, query_head(head, query));
}

fn add_sums(item: AttentionItem, head: u32, turn: u32, local: u32, is_first: bool, fade: vec4<f32>) {
    let bundle = local / BUNDLE_LANES;
    for (var segment = local % BUNDLE_LANES; segment < SEGMENTS; segment += BUNDLE_LANES) {
        let quad = turn * SEGMENTS + segment;
        if bundle >= BUNDLES || quad >= HEAD_QUADS {
            return;
        }
        let sums = transpose(mat4x4(scores[row_of(segment, 0u) * SCORE_STRIDE + bundle], scores[row_of(segment, 1u) * SCORE_STRIDE + bundle], scores[row_of(segment, 2u) * SCORE_STRIDE + bundle], scores[row_of(segment, 3u) * SCORE_STRIDE + bundle], ));
        let query_0 = item.first_query + bundle * 4u + 0u;
        if query_0 <= item.last_query {
            let at = partial_of(item, head, query_0) + quad;
            var sum = sums[0];
            if !is_first {
                sum += partials[at];
            }
            partials[at] = sum * fade[0];
        }
        let query_1 = item.first_query + bundle * 4u + 1u;
        if query_1 <= item.last_query {
            let at = partial_of(item, head, query_1) + quad;
            var sum = sums[1];
            if !is_first {
                sum += partials[at];
            }
            partials[at] = sum * fade[1];
        }
        let query_2 = item.first_query + bundle * 4u + 2u;
        if query_2 <= item.last_query {
            let at = partial_of(item, head, query_2) + quad;
            var sum = sums[2];
            if !is_first {
                sum += partials[at];
            }
            partials[at] = sum * fade[2];
        }
        let query_3 = item.first_query + bundle * 4u + 3u;
        if query_3 <= item.last_query {
            let at = partial_of(item, head, query_3) + quad;
            var sum = sums[3];
            if !is_first {
                sum += partials[at];
            }
            partials[at] = sum * fade[3];
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let head = group.y;
    let item = item_at(group.x);
    let first_query = item.row * GROUP + item.first_query;
    let bundle = local / BUNDLE_LANES;
    let bundle_lane = local % BUNDLE_LANES;
    let has_bundle = THREADS == BUNDLES * BUNDLE_LANES || bundle < BUNDLES;
    if local < QUERIES {
        atomicStore(&peaks[local], sortable(bitcast<i32>(NO_LEVEL)));
        atomicStore(&peaks[RISING_TILE], bitcast<i32>(NO_TILE));
    }
    var level = vec4(NO_LEVEL);
    var mass = vec4(0.0);
    let first_tile = item.start / POSITIONS * POSITIONS;
    var tile = first_tile;
    var raised_tile = NO_TILE;
    while tile < item.end {
        let run_start = tile;
        let row_share = subgroup % ROW_SHARES;
        let share_query = subgroup / ROW_SHARES * SHARE_QUERIES;
        let multiplies = share_query < QUERIES && (share_query == 0u || item.first_query + share_query <= item.last_query);
        var sums_0_0 = SumTile();
        var sums_1_0 = SumTile();
        var sums_2_0 = SumTile();
        var sums_3_0 = SumTile();
        var key_0 = key_halves(sheet_at(item, head, tile), tile + key_job(local, 0u).x, key_job(local, 0u).y);
        var key_1 = key_halves(sheet_at(item, head, tile), tile + key_job(local, 1u).x, key_job(local, 1u).y);
        var key_2 = key_halves(sheet_at(item, head, tile), tile + key_job(local, 2u).x, key_job(local, 2u).y);
        var key_3 = key_halves(sheet_at(item, head, tile), tile + key_job(local, 3u).x, key_job(local, 3u).y);
        for (; tile < item.end; tile += POSITIONS) {
            if has_job(KEY_JOBS, local, 0u) {
                put_key(key_job(local, 0u), key_0);
            }
            if has_job(KEY_JOBS, local, 1u) {
                put_key(key_job(local, 1u), key_1);
            }
            if has_job(KEY_JOBS, local, 2u) {
                put_key(key_job(local, 2u), key_2);
            }
            if has_job(KEY_JOBS, local, 3u) {
                put_key(key_job(local, 3u), key_3);
            }
            let sheet = sheet_at(item, head, tile);
            let value_0_0 = value_halves(sheet, nearest(item, tile + row_of(value_job(local, 0u).x, 0u)), value_job(local, 0u).y);
            let value_0_1 = value_halves(sheet, nearest(item, tile + row_of(value_job(local, 0u).x, 1u)), value_job(local, 0u).y);
            let value_0_2 = value_halves(sheet, nearest(item, tile + row_of(value_job(local, 0u).x, 2u)), value_job(local, 0u).y);
            let value_0_3 = value_halves(sheet, nearest(item, tile + row_of(value_job(local, 0u).x, 3u)), value_job(local, 0u).y);
            let value_1_0 = value_halves(sheet, nearest(item, tile + row_of(value_job(local, 1u).x, 0u)), value_job(local, 1u).y);
            let value_1_1 = value_halves(sheet, nearest(item, tile + row_of(value_job(local, 1u).x, 1u)), value_job(local, 1u).y);
            let value_1_2 = value_halves(sheet, nearest(item, tile + row_of(value_job(local, 1u).x, 2u)), value_job(local, 1u).y);
            let value_1_3 = value_halves(sheet, nearest(item, tile + row_of(value_job(local, 1u).x, 3u)), value_job(local, 1u).y);
            workgroupBarrier();
            if multiplies && (ROW_SHARES * TILE_HEIGHT <= POSITIONS || row_share * TILE_HEIGHT < POSITIONS) {
                var scores_0_0 = SumTile();
                var scores_1_0 = SumTile();
                for (var quad = 0u; quad < KEY_QUADS; quad += SIDE_QUADS) {
                    let right_0 = coopLoad<RightTile>(&queries[query_quad_at(bound.first_kv_head + head, first_query + share_query + 0u * SIDE, quad)], SIDE_QUADS);
                    let left_0 = coopLoadT<LeftTile>(&staged[(0u * ROW_SHARES + row_share) * TILE_HEIGHT * KEY_STRIDE + quad], KEY_STRIDE);
                    scores_0_0 = coopMultiplyAdd(left_0, right_0, scores_0_0);
                    let left_1 = coopLoadT<LeftTile>(&staged[(1u * ROW_SHARES + row_share) * TILE_HEIGHT * KEY_STRIDE + quad], KEY_STRIDE);
                    scores_1_0 = coopMultiplyAdd(left_1, right_0, scores_1_0);
                }
                coopStoreT(scores_0_0, &scores[(0u * ROW_SHARES + row_share) * TILE_HEIGHT * SCORE_STRIDE + (share_query + 0u * SIDE) / 4u], SCORE_STRIDE);
                coopStoreT(scores_1_0, &scores[(1u * ROW_SHARES + row_share) * TILE_HEIGHT * SCORE_STRIDE + (share_query + 0u * SIDE) / 4u], SCORE_STRIDE);
            }
            workgroupBarrier();
            if has_job(VALUE_JOBS, local, 0u) {
                put_values(value_job(local, 0u), mat4x4(value_0_0, value_0_1, value_0_2, value_0_3));
            }
            if has_job(VALUE_JOBS, local, 1u) {
                put_values(value_job(local, 1u), mat4x4(value_1_0, value_1_1, value_1_2, value_1_3));
            }
            var tile_mass = vec4(0.0);
            if has_bundle {
                tile_mass += weigh(item, tile, bundle_lane + 0u * BUNDLE_LANES, bundle, level);
            }
            workgroupBarrier();
            let rising_tile = atomicLoad(&peaks[RISING_TILE]);
            if rising_tile == i32(tile) && tile != raised_tile {
                break;
            }
            mass += tile_mass;
            let next = select(tile, tile + POSITIONS, tile + POSITIONS < item.end);
            key_0 = key_halves(sheet_at(item, head, next), next + key_job(local, 0u).x, key_job(local, 0u).y);
            key_1 = key_halves(sheet_at(item, head, next), next + key_job(local, 1u).x, key_job(local, 1u).y);
            key_2 = key_halves(sheet_at(item, head, next), next + key_job(local, 2u).x, key_job(local, 2u).y);
            key_3 = key_halves(sheet_at(item, head, next), next + key_job(local, 3u).x, key_job(local, 3u).y);
            if multiplies {
                for (var segment = 0u; segment < SEGMENTS; segment += SIDE_QUADS) {
                    let right_0 = coopLoad<RightTile>(&tile_weights[(share_query + 0u * SIDE) * SEGMENT_STRIDE + segment], SEGMENT_STRIDE);
                    let left_0 = coopLoadT<LeftTile>(&staged[(0u * ROW_SHARES + row_share) * TILE_HEIGHT * SEGMENT_STRIDE + segment], SEGMENT_STRIDE);
                    sums_0_0 = coopMultiplyAdd(left_0, right_0, sums_0_0);
                    let left_1 = coopLoadT<LeftTile>(&staged[(1u * ROW_SHARES + row_share) * TILE_HEIGHT * SEGMENT_STRIDE + segment], SEGMENT_STRIDE);
                    sums_1_0 = coopMultiplyAdd(left_1, right_0, sums_1_0);
                    let left_2 = coopLoadT<LeftTile>(&staged[(2u * ROW_SHARES + row_share) * TILE_HEIGHT * SEGMENT_STRIDE + segment], SEGMENT_STRIDE);
                    sums_2_0 = coopMultiplyAdd(left_2, right_0, sums_2_0);
                    let left_3 = coopLoadT<LeftTile>(&staged[(3u * ROW_SHARES + row_share) * TILE_HEIGHT * SEGMENT_STRIDE + segment], SEGMENT_STRIDE);
                    sums_3_0 = coopMultiplyAdd(left_3, right_0, sums_3_0);
                }
            }
            workgroupBarrier();
        }
        let raised = vec4(level_of(bundle % BUNDLES * 4u + 0u), level_of(bundle % BUNDLES * 4u + 1u), level_of(bundle % BUNDLES * 4u + 2u), level_of(bundle % BUNDLES * 4u + 3u), );
        let fade = exp2(level - raised);
        mass *= fade;
        level = raised;
        raised_tile = tile;
        for (var turn = 0u; tile > run_start && turn * POSITIONS < HEAD_SIZE; turn++) {
            if multiplies && turn == (0u * ROW_SHARES + row_share) * TILE_HEIGHT / POSITIONS {
                coopStoreT(sums_0_0, &scores[(0u * ROW_SHARES + row_share) * TILE_HEIGHT % POSITIONS * SCORE_STRIDE + (share_query + 0u * SIDE) / 4u], SCORE_STRIDE);
            }
            if multiplies && turn == (1u * ROW_SHARES + row_share) * TILE_HEIGHT / POSITIONS {
                coopStoreT(sums_1_0, &scores[(1u * ROW_SHARES + row_share) * TILE_HEIGHT % POSITIONS * SCORE_STRIDE + (share_query + 0u * SIDE) / 4u], SCORE_STRIDE);
            }
            if multiplies && turn == (2u * ROW_SHARES + row_share) * TILE_HEIGHT / POSITIONS {
                coopStoreT(sums_2_0, &scores[(2u * ROW_SHARES + row_share) * TILE_HEIGHT % POSITIONS * SCORE_STRIDE + (share_query + 0u * SIDE) / 4u], SCORE_STRIDE);
            }
            if multiplies && turn == (3u * ROW_SHARES + row_share) * TILE_HEIGHT / POSITIONS {
                coopStoreT(sums_3_0, &scores[(3u * ROW_SHARES + row_share) * TILE_HEIGHT % POSITIONS * SCORE_STRIDE + (share_query + 0u * SIDE) / 4u], SCORE_STRIDE);
            }
            workgroupBarrier();
            add_sums(item, head, turn, local, run_start == first_tile, fade);
            workgroupBarrier();
        }
    }
    if has_bundle {
        scores[bundle_lane * SCORE_STRIDE + bundle] = mass;
    }
    workgroupBarrier();
    if has_bundle && bundle_lane == 0u {
        for (var lane = 1u; lane < BUNDLE_LANES; lane++) {
            mass += scores[lane * SCORE_STRIDE + bundle];
        }
        if queries_of(item, bundle)[0] <= item.last_query {
            let at = partial_of(item, head, queries_of(item, bundle)[0]) + HEAD_QUADS;
            partials[at] = vec4(level[0] * log(2.0), mass[0], 0.0, 0.0);
        }
        if queries_of(item, bundle)[1] <= item.last_query {
            let at = partial_of(item, head, queries_of(item, bundle)[1]) + HEAD_QUADS;
            partials[at] = vec4(level[1] * log(2.0), mass[1], 0.0, 0.0);
        }
        if queries_of(item, bundle)[2] <= item.last_query {
            let at = partial_of(item, head, queries_of(item, bundle)[2]) + HEAD_QUADS;
            partials[at] = vec4(level[2] * log(2.0), mass[2], 0.0, 0.0);
        }
        if queries_of(item, bundle)[3] <= item.last_query {
            let at = partial_of(item, head, queries_of(item, bundle)[3]) + HEAD_QUADS;
            partials[at] = vec4(level[3] * log(2.0), mass[3], 0.0, 0.0);
        }
    }
}
