// Tiled attention in f32, which needs no device feature.
//
// For scores a lane owns a position, and all lanes read the same query, which GPUs serve from a scalar cache or as a
// broadcast. For values a lane owns four dimensions of a few bundles, so no sum crosses lanes.

@group(0) @binding(0) var<storage, read> queries: array<vec4<f32>>;

const LANE_BUNDLES = {{ lane_bundles }}u;

// Stores a segment's weights in place of its scores, and gives their sum.
fn put_weights(segment: u32, bundle: u32, weights: array<vec4<f32>, 4>) -> vec4<f32> {
    #for i in range(4)
    scores[row_of(segment, {{ i }}u) * SCORE_STRIDE + bundle] = weights[{{ i }}];
    #endfor
    return weights[0] + weights[1] + weights[2] + weights[3];
}

#macro start_run()
let quad = local % HEAD_QUADS;
let first_bundle = local / HEAD_QUADS * LANE_BUNDLES;
// The sums are [dimension][query].
#for b, i in pairs(range(lane_bundles), range(4))
var sums_{{ b }}_{{ i }} = vec4(0.0);
#endfor
#endmacro

#macro score_tile()
let sheet = sheet_at(item, head, tile);
#for b in bundles
var scores_{{ b }} = vec4(0.0);
#endfor
var next_key = read_key(sheet, tile + local, 0u);
for (var chunk = 0u; chunk < KEY_CHUNKS; chunk++) {
    let key = next_key;
    next_key = read_key(sheet, tile + local, min(chunk + 1u, KEY_CHUNKS - 1u));
    #for k in range(chunk_quads)
    let at_{{ k }} = query_quad_at(bound.first_kv_head + head, first_query, chunk * CHUNK_QUADS + {{ k }}u);
    #for q in elements(queries)
    scores_{{ q.vector }}[{{ q.component }}] = add_dot(scores_{{ q.vector }}[{{ q.component }}], key[{{ k }}], queries[at_{{ k }} + {{ q }}u]);
    #endfor
    #endfor
}
#for b in bundles
scores[local * SCORE_STRIDE + {{ b }}u] = scores_{{ b }};
#endfor
#endmacro

#macro stage_values()
#endmacro

#macro mix_tile()
if first_bundle < BUNDLES {
    // Each turn takes four positions, so that their loads overlap.
    for (var row = 0u; row < min(POSITIONS, item.end - tile); row += 4u) {
        #for p in range(4)
        let value_{{ p }} = read_value(sheet, nearest(item, tile + row + {{ p }}u), quad);
        #endfor
        #for p, b in pairs(range(4), range(lane_bundles))
        let weights_{{ p }}_{{ b }} = scores[(row + {{ p }}u) * SCORE_STRIDE + first_bundle + {{ b }}u];
        #for i in range(4)
        sums_{{ b }}_{{ i }} = fma(weights_{{ p }}_{{ b }}, vec4(value_{{ p }}[{{ i }}]), sums_{{ b }}_{{ i }});
        #endfor
        #endfor
    }
}
#endmacro

#macro put_sums()
if first_bundle < BUNDLES && quad / SEGMENTS == turn {
    #for b, i in pairs(range(lane_bundles), range(4))
    scores[row_of(quad % SEGMENTS, {{ i }}u) * SCORE_STRIDE + first_bundle + {{ b }}u] = sums_{{ b }}_{{ i }};
    #endfor
}
#endmacro

#include "common/dots.wgsl"
#include "common/attention_tiles.wgsl"
