// Attention for tiles of QUERIES queries by POSITIONS positions. The kernel that includes this multiplies them.
//
// An online softmax would rescale its sums whenever a score sets a record, and WGSL cannot touch a matrix's elements. So
// weights are taken against a level that stays fixed for a run of tiles. A run ends when a score is far above it, which
// is seldom. The sums are then added to `partials`, the level rises, and that tile starts the next run.
// Grid: (items, the bound key-value heads).

#include "common/activations.wgsl"
#include "common/kv_cache.wgsl"
#include "common/attention_items.wgsl"
#include "common/partials.wgsl"
#include "common/rotated_queries.wgsl"
#include "common/step.wgsl"

const THREADS = {{ threads }}u;
const QUERIES = {{ queries }}u;
const POSITIONS = {{ positions }}u;
// A bundle is four queries, whose scores make one vector. A segment is four positions, or four dimensions of the sums.
const BUNDLES = QUERIES / 4u;
const SEGMENTS = POSITIONS / 4u;
// In the softmax a lane has one bundle, and every BUNDLE_LANES-th segment.
const BUNDLE_LANES = min(THREADS / BUNDLES, SEGMENTS);
// The padding spreads neighbouring rows over the banks of workgroup memory.
const SCORE_STRIDE = BUNDLES + 1u;

// Scores are in powers of two. A run starts with a largest weight of 2^6, and ends before one passes 2^15. So as halves
// they cannot overflow, and those that a driver may flush are below a millionth of the largest.
const FIRST_WEIGHT = 6.0;
const LAST_WEIGHT = 15.0;
const NO_LEVEL = -1e30;
const MASKED = -1e38;
const NO_TILE = 0xffffffffu;

// Lanes exchange scores, and at the end of a run their sums, through this, as [row][bundle].
var<workgroup> scores: array<vec4<f32>, POSITIONS * SCORE_STRIDE>;
// This has each query's largest score of those that were too far above its level, and then the last tile that had one.
// It is a multiple of 16 bytes, so that the arrays which matrices load stay aligned wherever a driver puts it.
var<workgroup> peaks: array<atomic<i32>, QUERIES + 4u>;
const RISING_TILE = QUERIES;

// Turns a float's bits into an integer that sorts as the float does, and back.
fn sortable(bits: i32) -> i32 {
    return bits ^ ((bits >> 31u) & 0x7fffffff);
}

// The row of a segment's `index`th member. They lie 8 apart, so that neighbouring lanes have neighbouring rows.
fn row_of(segment: u32, index: u32) -> u32 {
    return segment / 8u * 32u + index * 8u + segment % 8u;
}

fn queries_of(item: AttentionItem, bundle: u32) -> vec4<u32> {
    return item.first_query + bundle * 4u + vec4(0u, 1u, 2u, 3u);
}

// Whether every query of the item sees every position of a tile.
fn sees_all(item: AttentionItem, tile: u32) -> bool {
    let is_within = tile + POSITIONS <= min(item.position + item.first_query / GROUP + item.ahead + 1u, item.end);
    return is_within{% if window %} && tile + {{ window }}u > item.position + item.last_query / GROUP{% endif %};
}

fn sees(item: AttentionItem, bundle: u32, position: u32) -> vec4<bool> {
    let own = item.position + queries_of(item, bundle) / GROUP;
    let is_within = vec4(position) <= min(own + item.ahead, vec4(item.end - 1u));
    return is_within{% if window %} & (vec4(position + {{ window }}u) > own){% endif %};
}

// Positions outside the item's have no weight, but their values could be NaN, so the nearest within it is read.
fn nearest(item: AttentionItem, position: u32) -> u32 {
    return clamp(position, {{ "item.start" if window else "0u" }}, item.end - 1u);
}

fn sheet_at(item: AttentionItem, head: u32, tile: u32) -> u32 {
    return sheet_of(work[item.table + tile / PAGE], head);
}

// Turns one segment's scores into weights, and gives their sum. Queries past the item's last have any scores at all.
fn weigh(item: AttentionItem, tile: u32, segment: u32, bundle: u32, level: vec4<f32>) -> vec4<f32> {
    #for i in range(4)
    var score_{{ i }} = scores[row_of(segment, {{ i }}u) * SCORE_STRIDE + bundle] * {{ scale }};
    #if cap
    score_{{ i }} = capped(score_{{ i }}, {{ cap }});
    #endif
    #endfor
    if !sees_all(item, tile) {
        #for i in range(4)
        score_{{ i }} = select(vec4(MASKED), score_{{ i }}, sees(item, bundle, tile + row_of(segment, {{ i }}u)));
        #endfor
    }
    let top = max(max(score_0, score_1), max(score_2, score_3));
    if any(top - level > vec4(LAST_WEIGHT)) {
        #for q in range(4)
        if top[{{ q }}] - level[{{ q }}] > LAST_WEIGHT && queries_of(item, bundle)[{{ q }}] <= item.last_query {
            atomicMax(&peaks[bundle * 4u + {{ q }}u], sortable(bitcast<i32>(top[{{ q }}])));
            atomicStore(&peaks[RISING_TILE], i32(tile));
        }
        #endfor
    }
    return put_weights(segment, bundle, array(exp2(score_0 - level), exp2(score_1 - level), exp2(score_2 - level), exp2(score_3 - level)));
}

fn level_of(query: u32) -> f32 {
    return bitcast<f32>(sortable(atomicLoad(&peaks[query]))) - FIRST_WEIGHT;
}

fn partial_of(item: AttentionItem, head: u32, query: u32) -> u32 {
    return partial_at(item.slot + query / GROUP * item.splits, query_head(head, query));
}

// Adds the sums of POSITIONS dimensions, which are in `scores`, to those of the earlier runs, unless it is the first.
// `fade` takes the result to the next run's level.
fn add_sums(item: AttentionItem, head: u32, turn: u32, local: u32, is_first: bool, fade: vec4<f32>) {
    let bundle = local / BUNDLE_LANES;
    for (var segment = local % BUNDLE_LANES; segment < SEGMENTS; segment += BUNDLE_LANES) {
        let quad = turn * SEGMENTS + segment;
        if bundle >= BUNDLES || quad >= HEAD_QUADS {
            return;
        }
        let sums = transpose(mat4x4({% for i in range(4) %}scores[row_of(segment, {{ i }}u) * SCORE_STRIDE + bundle], {% endfor %}));
        #for q in range(4)
        let query_{{ q }} = item.first_query + bundle * 4u + {{ q }}u;
        if query_{{ q }} <= item.last_query {
            let at = partial_of(item, head, query_{{ q }}) + quad;
            var sum = sums[{{ q }}];
            if !is_first {
                sum += partials[at];
            }
            partials[at] = sum * fade[{{ q }}];
        }
        #endfor
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
    #if matrices
    @builtin(subgroup_id) subgroup: u32,
    #endif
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
    // Tiles start at multiples of their size, so each is within one page.
    let first_tile = item.start / POSITIONS * POSITIONS;
    var tile = first_tile;
    var raised_tile = NO_TILE;
    while tile < item.end {
        let run_start = tile;
        {{ start_run() }}
        for (; tile < item.end; tile += POSITIONS) {
            {{ score_tile() }}
            workgroupBarrier();
            {{ stage_values() }}
            var tile_mass = vec4(0.0);
            if has_bundle {
                #for turn in range(lane_segments)
                tile_mass += weigh(item, tile, bundle_lane + {{ turn }}u * BUNDLE_LANES, bundle, level);
                #endfor
            }
            #if matrices
            workgroupBarrier();
            let rising_tile = atomicLoad(&peaks[RISING_TILE]);
            #else
            // This costs a second barrier, but it is the only load that a browser knows to be the same in all lanes.
            let rising_tile = workgroupUniformLoad(&peaks[RISING_TILE]);
            #endif
            if rising_tile == i32(tile) && tile != raised_tile {
                break;
            }
            mass += tile_mass;
            {{ mix_tile() }}
            workgroupBarrier();
        }

        let raised = vec4({% for q in range(4) %}level_of(bundle % BUNDLES * 4u + {{ q }}u), {% endfor %});
        let fade = exp2(level - raised);
        mass *= fade;
        level = raised;
        raised_tile = tile;
        for (var turn = 0u; tile > run_start && turn * POSITIONS < HEAD_SIZE; turn++) {
            {{ put_sums() }}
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
        #for q in range(4)
        if queries_of(item, bundle)[{{ q }}] <= item.last_query {
            let at = partial_of(item, head, queries_of(item, bundle)[{{ q }}]) + HEAD_QUADS;
            partials[at] = vec4(level[{{ q }}] * log(2.0), mass[{{ q }}], 0.0, 0.0);
        }
        #endfor
    }
}
