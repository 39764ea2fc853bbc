// Tiled attention on cooperative matrices: scores = keys × queries, and sums += values × weights.
//
// Keys and values come through workgroup memory. That dequantizes them, transposes the values, and keeps out the NaN
// that a page may hold where nothing has been written. Their loads start a phase early, where there are registers for it.
// A subgroup has a share of the queries, and every ROW_SHARES-th tile of positions or of dimensions. There are lanes
// enough for the largest subgroups, so with smaller ones some subgroups have no share.

#include "common/cooperative.wgsl"

@group(0) @binding(0) var<storage, read> queries: array<vec4<f16>>;

const SIDE = {{ matrices.side }}u;
const SIDE_QUADS = SIDE / 4u;
const ROW_SHARES = {{ row_shares }}u;
const SHARE_QUERIES = {{ share_queries }}u;
// Two quads of padding spread rows over the banks of workgroup memory, and keep them aligned to 16 bytes.
const KEY_STRIDE = KEY_QUADS + 2u;
const SEGMENT_STRIDE = SEGMENTS + 2u;

// This has a tile's keys as [position][quad], and then its values as [row of a dimension][segment].
var<workgroup> staged: array<vec4<f16>, max(POSITIONS * KEY_STRIDE, HEAD_SIZE * SEGMENT_STRIDE)>;
// The softmax's weights are [query][segment].
var<workgroup> tile_weights: array<vec4<f16>, QUERIES * SEGMENT_STRIDE>;

// Stores a segment's weights, which come as [position][query], and gives their sum as they were rounded.
fn put_weights(segment: u32, bundle: u32, weights: array<vec4<f32>, 4>) -> vec4<f32> {
    var sum: vec4<f32>;
    #for q in range(4)
    let rounded_{{ q }} = vec4<f16>(vec4(weights[0][{{ q }}], weights[1][{{ q }}], weights[2][{{ q }}], weights[3][{{ q }}]));
    tile_weights[(bundle * 4u + {{ q }}u) * SEGMENT_STRIDE + segment] = rounded_{{ q }};
    sum[{{ q }}] = dot(vec4<f32>(rounded_{{ q }}), vec4(1.0));
    #endfor
    return sum;
}

// A lane moves one chunk of a key at a time, as (position, chunk), and one quad of a segment's values, as (segment, quad).
// A lane past the last job loads what another does, and stores nothing.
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
    #for quad in range(chunk_quads)
    staged[job.x * KEY_STRIDE + job.y * CHUNK_QUADS + {{ quad }}u] = chunk[{{ quad }}];
    #endfor
}

fn put_values(job: vec2<u32>, values: mat4x4<f16>) {
    #for i in range(4)
    staged[row_of(job.y, {{ i }}u) * SEGMENT_STRIDE + job.x] = vec4(values[0][{{ i }}], values[1][{{ i }}], values[2][{{ i }}], values[3][{{ i }}]);
    #endfor
}

#macro load_keys(at, declare)
#for turn in range(key_turns)
{{ declare }} key_{{ turn }} = key_halves(sheet_at(item, head, {{ at }}), {{ at }} + key_job(local, {{ turn }}u).x, key_job(local, {{ turn }}u).y);
#endfor
#endmacro

#macro load_values()
let sheet = sheet_at(item, head, tile);
#for turn, i in pairs(range(value_turns), range(4))
let value_{{ turn }}_{{ i }} = value_halves(sheet, nearest(item, tile + row_of(value_job(local, {{ turn }}u).x, {{ i }}u)), value_job(local, {{ turn }}u).y);
#endfor
#endmacro

#macro start_run()
let row_share = subgroup % ROW_SHARES;
let share_query = subgroup / ROW_SHARES * SHARE_QUERIES;
let multiplies = share_query < QUERIES && (share_query == 0u || item.first_query + share_query <= item.last_query);
#for d, q in pairs(range(sum_tiles), range(query_tiles))
var sums_{{ d }}_{{ q }} = SumTile();
#endfor
{{ load_keys("tile", "var") if prefetches }}
#endmacro

#macro score_tile()
{{ load_keys("tile", "let") if not prefetches }}
#for turn in range(key_turns)
if has_job(KEY_JOBS, local, {{ turn }}u) {
    put_key(key_job(local, {{ turn }}u), key_{{ turn }});
}
#endfor
{{ load_values() if prefetches }}
workgroupBarrier();
if multiplies && (ROW_SHARES * TILE_HEIGHT <= POSITIONS || row_share * TILE_HEIGHT < POSITIONS) {
    #for p, q in pairs(range(position_tiles), range(query_tiles))
    var scores_{{ p }}_{{ q }} = SumTile();
    #endfor
    for (var quad = 0u; quad < KEY_QUADS; quad += SIDE_QUADS) {
        #for q in range(query_tiles)
        let right_{{ q }} = coopLoad<RightTile>(&queries[query_quad_at(bound.first_kv_head + head, first_query + share_query + {{ q }}u * SIDE, quad)], SIDE_QUADS);
        #endfor
        #for p in range(position_tiles)
        let left_{{ p }} = coopLoadT<LeftTile>(&staged[({{ p }}u * ROW_SHARES + row_share) * TILE_HEIGHT * KEY_STRIDE + quad], KEY_STRIDE);
        #for q in range(query_tiles)
        scores_{{ p }}_{{ q }} = coopMultiplyAdd(left_{{ p }}, right_{{ q }}, scores_{{ p }}_{{ q }});
        #endfor
        #endfor
    }
    #for p, q in pairs(range(position_tiles), range(query_tiles))
    coopStoreT(scores_{{ p }}_{{ q }}, &scores[({{ p }}u * ROW_SHARES + row_share) * TILE_HEIGHT * SCORE_STRIDE + (share_query + {{ q }}u * SIDE) / 4u], SCORE_STRIDE);
    #endfor
}
#endmacro

#macro stage_values()
{{ load_values() if not prefetches }}
#for turn in range(value_turns)
if has_job(VALUE_JOBS, local, {{ turn }}u) {
    put_values(value_job(local, {{ turn }}u), mat4x4(value_{{ turn }}_0, value_{{ turn }}_1, value_{{ turn }}_2, value_{{ turn }}_3));
}
#endfor
#endmacro

#macro mix_tile()
let next = select(tile, tile + POSITIONS, tile + POSITIONS < item.end);
{{ load_keys("next", "") if prefetches }}
if multiplies {
    for (var segment = 0u; segment < SEGMENTS; segment += SIDE_QUADS) {
        #for q in range(query_tiles)
        let right_{{ q }} = coopLoad<RightTile>(&tile_weights[(share_query + {{ q }}u * SIDE) * SEGMENT_STRIDE + segment], SEGMENT_STRIDE);
        #endfor
        #for d in range(sum_tiles)
        let left_{{ d }} = coopLoadT<LeftTile>(&staged[({{ d }}u * ROW_SHARES + row_share) * TILE_HEIGHT * SEGMENT_STRIDE + segment], SEGMENT_STRIDE);
        #for q in range(query_tiles)
        sums_{{ d }}_{{ q }} = coopMultiplyAdd(left_{{ d }}, right_{{ q }}, sums_{{ d }}_{{ q }});
        #endfor
        #endfor
    }
}
#endmacro

#macro put_sums()
#for d, q in pairs(range(sum_tiles), range(query_tiles))
if multiplies && turn == ({{ d }}u * ROW_SHARES + row_share) * TILE_HEIGHT / POSITIONS {
    coopStoreT(sums_{{ d }}_{{ q }}, &scores[({{ d }}u * ROW_SHARES + row_share) * TILE_HEIGHT % POSITIONS * SCORE_STRIDE + (share_query + {{ q }}u * SIDE) / 4u], SCORE_STRIDE);
}
#endfor
#endmacro

#include "common/attention_tiles.wgsl"
