// Causal attention with an online softmax, so that no score matrix exists.
//
// A workgroup takes QUERIES queries that share a key-value head (a token's heads, then the next token's), and walks
// the KV cache a tile of THREADS positions at a time. For scores a lane owns a position; for values it owns four
// dimensions of every few positions. Nothing depends on the size of a subgroup.
// Grid: (query tiles, key-value heads, splits of the KV cache). Only a single token is split.

#include "common/kv_cache.wgsl"
#include "common/head_output.wgsl"

const THREADS = {{ threads }}u;
const QUERIES = {{ queries }}u;
// A bundle is four queries, whose scores make one vector.
const BUNDLES = {{ bundles | length }}u;
// A value takes HEAD_QUADS lanes, so this many positions are weighted side by side.
const POSITION_LANES = THREADS / HEAD_QUADS;
// A reduction over all lanes takes two stages: FOLD values become one, and then the FOLDS results do.
const FOLD = 8u;
const FOLDS = THREADS / FOLD;
const MASKED = -1e38;

// The rotated and scaled queries are [query][quad]. Every lane reads the same one at once, as a broadcast.
var<workgroup> query_quads: array<vec4<f32>, QUERIES * HEAD_QUADS>;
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

fn scores_at(head: u32, position: u32) -> Bundles {
    var scores = Bundles();
    // Each turn takes several chunks, so that their loads overlap.
    for (var chunk = 0u; chunk < KEY_CHUNKS; chunk += {{ key_chunks }}u) {
        #for c in range(key_chunks)
        let key_{{ c }} = read_key(head, position, chunk + {{ c }}u);
        #endfor
        #for key, q in pairs(key_quads, elements(queries))
        {
            let k = key_{{ key.chunk }}[{{ key.quad }}];
            let x = query_quads[{{ q }}u * HEAD_QUADS + chunk * CHUNK_QUADS + {{ key.index }}u];
            scores[{{ q.vector }}][{{ q.component }}] = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, scores[{{ q.vector }}][{{ q.component }}]))));
        }
        #endfor
    }
    return scores;
}

fn query_at(head: u32, query: u32) -> u32 {
    return head_at(query / GROUP, {{ query }}u, (FIRST_KV_HEAD + head) * GROUP + query % GROUP);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let head = group.y;
    let first_query = group.x * QUERIES;
    let last_query = min(first_query + QUERIES, sequence.tokens * GROUP) - 1u;
    let split = splits();
    let start = oldest(sequence.position + first_query / GROUP) + group.z * split.size;
    let end = min(start + split.size, sequence.position + last_query / GROUP + 1u);

    #if decode and key is not none
    // In decode, the token's key and value are stored by the split that reads them, which saves a dispatch.
    if group.z == split.count - 1u && local < HEAD_PIECES {
        append(0u, head, local);
    }
    storageBarrier();
    #endif
    for (var i = local; i < QUERIES * HEAD_QUADS; i += THREADS) {
        let query = min(first_query + i / HEAD_QUADS, last_query);
        query_quads[i] = rotated_query(query_at(head, query), i % HEAD_QUADS, sequence.position + query / GROUP) * {{ scale }};
    }
    #if query_norm
    // The divisor of a query's norm is applied to its scores, so the queries need no second pass.
    var squares = Bundles();
    if local < HEAD_QUADS {
        #for q in elements(queries)
        let x_{{ q }} = projected[query_at(head, min(first_query + {{ q }}u, last_query)) + local];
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
    let newest_{{ b }} = sequence.position + (first_query + {{ b.first }}u + vec4(0u, 1u, 2u, 3u)) / GROUP;
    #endfor
    var masses = Bundles();
    var mixed = array<vec4<f32>, QUERIES>();

    for (var tile = start; tile < end; tile += THREADS) {
        let position = tile + local;
        var scores = Bundles();
        if position < end {
            scores = scores_at(head, position);
        }
        #for b in bundles
        {
            var seen = vec4(position) <= min(newest_{{ b }}, vec4(end - 1u));
            #if window and not decode
            seen &= vec4(position + {{ window }}u) > newest_{{ b }};
            #endif
            scores[{{ b }}] = select(vec4(MASKED), scores[{{ b }}]{% if query_norm %} * norm_{{ b }}{% endif %}, seen);
        }
        #endfor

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

        // Positions past the end have no mass, but their stale values could be NaN, so the last is read instead.
        if position_lane < POSITION_LANES {
            // The loop counts positions and not turns, which keeps compilers from unrolling it further.
            for (var at = tile + position_lane; at < min(tile + THREADS, end); at += 4u * POSITION_LANES) {
                let i = at - tile;
                let value_0 = read_value(head, min(at + 0u * POSITION_LANES, end - 1u), quad);
                let value_1 = read_value(head, min(at + 1u * POSITION_LANES, end - 1u), quad);
                let value_2 = read_value(head, min(at + 2u * POSITION_LANES, end - 1u), quad);
                let value_3 = read_value(head, min(at + 3u * POSITION_LANES, end - 1u), quad);
                #for u in range(4)
                if THREADS % (4u * POSITION_LANES) == 0u || i + {{ u }}u * POSITION_LANES < THREADS {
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
            write(first_query + {{ b.first }}u + c, head, group.z, split.count, local, {{ b }}u, component(peaks[{{ b }}], c), component(totals[{{ b }}], c));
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

// Adds up one quad of a query's result. It goes to the output, or to `partials` if the KV cache is split.
fn write(query: u32, kv_head: u32, split: u32, count: u32, quad: u32, bundle: u32, peak: f32, mass: f32) {
    var sum = vec4(0.0);
    for (var lane = 0u; lane < POSITION_LANES; lane++) {
        sum += shared_tile[bundle * THREADS + lane * HEAD_QUADS + quad];
    }
    let head = (FIRST_KV_HEAD + kv_head) * GROUP + query % GROUP;
    if count == 1u {
        write_head(query / GROUP, head, quad, sum, peak, mass);
        return;
    }
    let at = (head * count + split) * PARTIAL_QUADS;
    partials[at + quad] = sum;
    if quad == 0u {
        partials[at + HEAD_QUADS] = vec4(peak, mass, 0.0, 0.0);
    }
}
