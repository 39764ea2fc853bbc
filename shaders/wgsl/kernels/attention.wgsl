// Attention for sequences of one token, with an online softmax, so that no score matrix exists.
//
// A workgroup takes one item of the work list: up to QUERIES heads of the token, and a range of positions. It walks those
// a tile of THREADS at a time. For scores a lane owns a position; for values it owns four dimensions of every few
// positions. Nothing depends on the size of a subgroup.
// Grid: (items, the bound key-value heads).

#include "common/kv_cache.wgsl"
#include "common/appending.wgsl"
#include "common/queries.wgsl"
#include "common/attention_items.wgsl"
#include "common/head_output.wgsl"

const THREADS = {{ threads }}u;
const QUERIES = {{ queries }}u;
// A bundle is four queries, whose scores make one vector.
const BUNDLES = {{ bundles | length }}u;
// A value takes HEAD_QUADS lanes, so this many positions are weighted side by side.
const POSITION_LANES = THREADS / HEAD_QUADS;
// A lane loads several values before it waits for any.
const TURN_POSITIONS = {{ value_loads }}u * POSITION_LANES;
// A reduction over all lanes takes two stages: FOLD values become one, and then the FOLDS results do.
const FOLD = 8u;
const FOLDS = THREADS / FOLD;
const MASKED = -1e38;

// The rotated and scaled queries are [query][quad]. Every lane reads the same one at once, as a broadcast.
var<workgroup> query_quads: array<vec4<f32>, QUERIES * KEY_QUADS>;
// Lanes exchange scores, softmax weights and results through this, as [bundle][lane].
var<workgroup> shared_tile: array<vec4<f32>, BUNDLES * THREADS>;
var<workgroup> folded: array<vec4<f32>, BUNDLES * FOLDS>;

alias Bundles = array<vec4<f32>, BUNDLES>;

// These give every lane the largest, or the sum, of all lanes' values for each query.
#for name, combine in [("largest", "max(a, b)"), ("total", "a + b")]
fn {{ name }}(mine: Bundles, local: u32) -> Bundles {
    #for b in bundles
    shared_tile[{{ b }}u * THREADS + local] = mine[{{ b }}];
    #endfor
    workgroupBarrier();
    if local < BUNDLES * FOLDS {
        let first = local / FOLDS * THREADS + local % FOLDS;
        var a = shared_tile[first];
        for (var i = 1u; i < FOLD; i++) {
            let b = shared_tile[first + i * FOLDS];
            a = {{ combine }};
        }
        folded[local] = a;
    }
    workgroupBarrier();
    var all: Bundles;
    #for bundle in bundles
    {
        var a = folded[{{ bundle }}u * FOLDS];
        for (var i = 1u; i < FOLDS; i++) {
            let b = folded[{{ bundle }}u * FOLDS + i];
            a = {{ combine }};
        }
        all[{{ bundle }}] = a;
    }
    #endfor
    return all;
}
#endfor

fn scores_at(sheet: u32, position: u32) -> Bundles {
    var scores = Bundles();
    // Each turn takes several chunks, so that their loads overlap.
    for (var chunk = 0u; chunk < KEY_CHUNKS; chunk += {{ key_chunks }}u) {
        #for c in range(key_chunks)
        let key_{{ c }} = read_key(sheet, position, chunk + {{ c }}u);
        #endfor
        #for key, q in pairs(key_quads, elements(queries))
        {
            let k = key_{{ key.chunk }}[{{ key.quad }}];
            let x = query_quads[{{ q }}u * KEY_QUADS + chunk * CHUNK_QUADS + {{ key.index }}u];
            scores[{{ q.vector }}][{{ q.component }}] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[{{ q.vector }}][{{ q.component }}]))));
        }
        #endfor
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

    #if appends
    // The token's key and value are stored by the one workgroup that reads them, which saves a dispatch.
    if end > item.position && local < HEAD_PIECES {
        append(item.row, item.position, work[item.table + item.position / PAGE], head, local);
    }
    storageBarrier();
    #endif
    for (var i = local; i < QUERIES * KEY_QUADS; i += THREADS) {
        let query = min(first_query + i / KEY_QUADS, last_query);
        query_quads[i] = whole_query(item.row, query_head(head, query), i % KEY_QUADS) * {{ scale }};
    }
    #if query_norm
    // The divisor of a query's norm is applied to its scores, so the queries need no second pass.
    var squares = Bundles();
    if local < HEAD_QUADS {
        #for q in elements(queries)
        let x_{{ q }} = projected[head_at(item.row, {{ query }}u, query_head(head, min(first_query + {{ q }}u, last_query))) + local];
        squares[{{ q.vector }}][{{ q.component }}] = dot(x_{{ q }}, x_{{ q }});
        #endfor
    }
    squares = total(squares, local);
    #for b in bundles
    let norm_{{ b }} = inverseSqrt(squares[{{ b }}] / f32(HEAD_SIZE) + {{ query_norm.epsilon }});
    #endfor
    #else
    workgroupBarrier();
    #endif

    let quad = local % HEAD_QUADS;
    let position_lane = local / HEAD_QUADS;
    // The online softmax keeps, for each query, its largest score, its sum of weights and its weighted values.
    var peaks: Bundles;
    #for b in bundles
    peaks[{{ b }}] = vec4(MASKED);
    #endfor
    var masses = Bundles();
    var mixed = array<vec4<f32>, QUERIES>();

    // Tiles start at multiples of their size, so each is within one page. Without a window, so does an item.
    for (var tile = item.start / THREADS * THREADS; tile < end; tile += THREADS) {
        let sheet = sheet_of(work[item.table + tile / PAGE], head);
        let position = tile + local;
        var scores = Bundles({% for b in bundles %}vec4(MASKED), {% endfor %});
        if position >= item.start && position < end {
            scores = scores_at(sheet, position);
            #for b in bundles if query_norm
            scores[{{ b }}] *= norm_{{ b }};
            #endfor
            #for b in bundles if score_cap
            scores[{{ b }}] = capped(scores[{{ b }}], {{ score_cap }});
            #endfor
        }

        let tile_peaks = largest(scores, local);
        #for b in bundles
        {
            let peak = max(peaks[{{ b }}], tile_peaks[{{ b }}]);
            let fade = exp(peaks[{{ b }}] - peak);
            let mass = exp(scores[{{ b }}] - peak);
            peaks[{{ b }}] = peak;
            masses[{{ b }}] = fma(masses[{{ b }}], fade, mass);
            shared_tile[{{ b }}u * THREADS + local] = mass;
            #for q in b.elements
            mixed[{{ q }}] *= fade[{{ q.component }}];
            #endfor
        }
        #endfor
        workgroupBarrier();

        // Positions outside the item's have no mass, but their values could be NaN, so the nearest within it is read.
        if position_lane < POSITION_LANES {
            #if window
            // Whole turns of the loop that lie before the window are skipped.
            let unseen = (max(item.start, tile) - tile) / TURN_POSITIONS * TURN_POSITIONS;
            #endif
            // The loop counts positions and not turns, which keeps compilers from unrolling it further.
            for (var at = tile + position_lane{{ " + unseen" if window }}; at < min(tile + THREADS, end); at += TURN_POSITIONS) {
                let i = at - tile;
                #for u in range(value_loads)
                let value_{{ u }} = read_value(sheet, clamp(at + {{ u }}u * POSITION_LANES, {{ "item.start" if window else "0u" }}, end - 1u), quad);
                #endfor
                #for u in range(value_loads)
                if THREADS % TURN_POSITIONS == 0u || i + {{ u }}u * POSITION_LANES < THREADS {
                    #for b in bundles
                    let mass_{{ b }} = shared_tile[{{ b }}u * THREADS + i + {{ u }}u * POSITION_LANES];
                    #endfor
                    #for q in elements(queries)
                    mixed[{{ q }}] = fma(value_{{ u }}, vec4(mass_{{ q.vector }}[{{ q.component }}]), mixed[{{ q }}]);
                    #endfor
                }
                #endfor
            }
        }
        workgroupBarrier();
    }

    let totals = total(masses, local);
    // Adds up the position lanes, one query of each bundle at a time.
    for (var c = 0u; c < min(4u, QUERIES); c++) {
        #for b in bundles
        var mine_{{ b }} = mixed[{{ b.first }}];
        #for q in b.elements[1:]
        mine_{{ b }} = select(mine_{{ b }}, mixed[{{ q }}], c == {{ q.component }}u);
        #endfor
        shared_tile[{{ b }}u * THREADS + local] = mine_{{ b }};
        #endfor
        workgroupBarrier();
        #for b in bundles
        if local < HEAD_QUADS && first_query + {{ b.first }}u + c <= last_query {
            write(item, first_query + {{ b.first }}u + c, head, local, {{ b }}u, component(peaks[{{ b }}], c), component(totals[{{ b }}], c));
        }
        #endfor
        workgroupBarrier();
    }
}

// The component is selected rather than indexed, since some compilers move an indexed vector to memory.
fn component(values: vec4<f32>, index: u32) -> f32 {
    let pair = select(values.xy, values.zw, index >= 2u);
    return select(pair.x, pair.y, index % 2u == 1u);
}

// Adds up one quad of a query's result. It goes to the output, or to `partials` if the item is a split.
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
