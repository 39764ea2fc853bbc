// Causal attention with an online softmax, so that no score matrix exists.
//
// A workgroup takes QUERIES queries that share a key-value head (a token's heads, then the next token's), and walks
// the cache a tile of THREADS positions at a time. For scores a lane owns a position; for values it owns four
// dimensions of every few positions. Nothing depends on the size of a subgroup.
// Grid: (query tiles, key-value heads, splits of the cache). Only a single token is split.

#include "common/cache.wgsl"
#include "common/head_output.wgsl"

#set bundles = (queries + 3) // 4
const THREADS = {{ threads }}u;
const QUERIES = {{ queries }}u;
// Four queries' scores make one vector.
const BUNDLES = {{ bundles }}u;
const POSITION_LANES = THREADS / HEAD_QUADS;
const FOLD = 8u;
const FOLDS = THREADS / FOLD;
const MASKED = -1e38;

var<workgroup> query_quads: array<vec4<f32>, QUERIES * HEAD_QUADS>;
var<workgroup> shared_tile: array<vec4<f32>, BUNDLES * THREADS>;
var<workgroup> folded: array<vec4<f32>, BUNDLES * FOLDS>;

alias Bundles = array<vec4<f32>, BUNDLES>;

// The largest and the sum of every lane's value, for each query.
#for name, combine in [("largest", "max(a, b)"), ("total", "a + b")]
fn {{ name }}(mine: Bundles, local: u32) -> Bundles {
    #for b in range(bundles)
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
    #for bundle in range(bundles)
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
    // Four chunks a turn, so that their loads overlap.
    #set unroll = 2 if heads.q8_0 else 4
    for (var chunk = 0u; chunk < KEY_CHUNKS; chunk += {{ unroll }}u) {
        #for c in range(unroll)
        let key_{{ c }} = read_key(head, position, chunk + {{ c }}u);
        #endfor
        #for i in range(8)
        #for q in range(queries)
        {
            let k = key_{{ i // (8 // unroll) }}[{{ i % (8 // unroll) }}];
            let x = query_quads[{{ q }}u * HEAD_QUADS + chunk * CHUNK_QUADS + {{ i }}u];
            #set score = "scores[%d][%d]" | format(q // 4, q % 4)
            {{ score }} = fma(k.w, x.w, fma(k.z, x.z, fma(k.y, x.y, fma(k.x, x.x, {{ score }}))));
        }
        #endfor
        #endfor
    }
    return scores;
}

fn query_at(head: u32, query: u32) -> u32 {
    return head_at(query / GROUP, {{ heads.inputs.query }}u, (FIRST_KV_HEAD + head) * GROUP + query % GROUP);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let head = group.y;
    let first_query = group.x * QUERIES;
    let last_query = min(first_query + QUERIES, sequence.tokens * GROUP) - 1u;
    let split = splits();
    let start = oldest(sequence.position + first_query / GROUP) + group.z * split.size;
    let end = min(start + split.size, sequence.position + last_query / GROUP + 1u);

    #if lone and heads.inputs.key is not none
    // A lone token's key and value are stored by the split that reads them, which saves a dispatch.
    if group.z == split.count - 1u && local < HEAD_PIECES {
        append(0u, head, local);
    }
    storageBarrier();
    #endif
    for (var i = local; i < QUERIES * HEAD_QUADS; i += THREADS) {
        let query = min(first_query + i / HEAD_QUADS, last_query);
        query_quads[i] = rotated_query(query_at(head, query), i % HEAD_QUADS, sequence.position + query / GROUP) * {{ scale }};
    }
    #if heads.inputs.query_norm
    // The norm's divisor applies to whole scores.
    var squares = Bundles();
    if local < HEAD_QUADS {
        #for q in range(queries)
        let x_{{ q }} = projected[query_at(head, min(first_query + {{ q }}u, last_query)) + local];
        squares[{{ q // 4 }}][{{ q % 4 }}] = dot(x_{{ q }}, x_{{ q }});
        #endfor
    }
    squares = total(squares, local);
    #for b in range(bundles)
    let norm_{{ b }} = inverseSqrt(squares[{{ b }}] / f32(HEAD_SIZE) + {{ heads.inputs.query_norm.epsilon }});
    #endfor
    #else
    workgroupBarrier();
    #endif

    let quad = local % HEAD_QUADS;
    let position_lane = local / HEAD_QUADS;
    var peaks: Bundles;
    #for b in range(bundles)
    peaks[{{ b }}] = vec4(MASKED);
    let newest_{{ b }} = sequence.position + (first_query + {{ 4 * b }}u + vec4(0u, 1u, 2u, 3u)) / GROUP;
    #endfor
    var masses = Bundles();
    var mixed = array<vec4<f32>, QUERIES>();

    for (var tile = start; tile < end; tile += THREADS) {
        let position = tile + local;
        var scores = Bundles();
        if position < end {
            scores = scores_at(head, position);
        }
        #for b in range(bundles)
        {
            var seen = vec4(position) <= min(newest_{{ b }}, vec4(end - 1u));
            #if heads.window and not lone
            seen &= vec4(position + {{ heads.window }}u) > newest_{{ b }};
            #endif
            scores[{{ b }}] = select(vec4(MASKED), scores[{{ b }}]{{ " * norm_%d" | format(b) if heads.inputs.query_norm }}, seen);
        }
        #endfor

        let tile_peaks = largest(scores, local);
        #for b in range(bundles)
        {
            let peak = max(peaks[{{ b }}], tile_peaks[{{ b }}]);
            let fade = exp(peaks[{{ b }}] - peak);
            let mass = exp(scores[{{ b }}] - peak);
            peaks[{{ b }}] = peak;
            masses[{{ b }}] = fma(masses[{{ b }}], fade, mass);
            shared_tile[{{ b }}u * THREADS + local] = mass;
            #for q in range(4 * b, [4 * b + 4, queries] | min)
            mixed[{{ q }}] *= fade[{{ q % 4 }}];
            #endfor
        }
        #endfor
        workgroupBarrier();

        // Positions past the end have no mass, but their stale values could be NaN, so the last is read instead.
        #set unroll = 4
        if position_lane < POSITION_LANES {
            // Counted in positions, which keeps compilers from unrolling it further.
            for (var at = tile + position_lane; at < min(tile + THREADS, end); at += {{ unroll }}u * POSITION_LANES) {
                let i = at - tile;
                #for u in range(unroll)
                let value_{{ u }} = read_value(head, min(at + {{ u }}u * POSITION_LANES, end - 1u), quad);
                #endfor
                #for u in range(unroll)
                if THREADS % ({{ unroll }}u * POSITION_LANES) == 0u || i + {{ u }}u * POSITION_LANES < THREADS {
                    #for b in range(bundles)
                    let mass_{{ b }} = shared_tile[{{ b }}u * THREADS + i + {{ u }}u * POSITION_LANES];
                    #endfor
                    #for q in range(queries)
                    mixed[{{ q }}] = fma(value_{{ u }}, vec4(mass_{{ q // 4 }}[{{ q % 4 }}]), mixed[{{ q }}]);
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
        #for b in range(bundles)
        var mine_{{ b }} = mixed[{{ 4 * b }}];
        #for q in range(4 * b + 1, [4 * b + 4, queries] | min)
        mine_{{ b }} = select(mine_{{ b }}, mixed[{{ q }}], c == {{ q % 4 }}u);
        #endfor
        shared_tile[{{ b }}u * THREADS + local] = mine_{{ b }};
        #endfor
        workgroupBarrier();
        #for b in range(bundles)
        if local < HEAD_QUADS && first_query + {{ 4 * b }}u + c <= last_query {
            write(first_query + {{ 4 * b }}u + c, head, group.z, split.count, local, {{ b }}u, component(peaks[{{ b }}], c), component(totals[{{ b }}], c));
        }
        #endfor
        workgroupBarrier();
    }
}

// Selected rather than indexed, since some compilers move an indexed vector to memory.
fn component(values: vec4<f32>, index: u32) -> f32 {
    let pair = select(values.xy, values.zw, index >= 2u);
    return select(pair.x, pair.y, index % 2u == 1u);
}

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
