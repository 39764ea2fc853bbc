// A projection with the RMS norm before it. Each tile of TOKENS tokens takes one pass over the weights.
//
// A workgroup is LANES lanes wide and SLICES deep: each slice takes its own SPANS spans of the row in every round. The
// round's input is staged in workgroup memory, times the norm's gain and with a sum for every 16 values, so the inner
// loop is one conversion and one multiply-add a weight. Scales, biases and the norm's divisor apply to whole sums.
// A stream is a matrix whose row a lane sums: a gated part has two, and any other has one.
// Grid for one token: (row groups of all parts, the choices of experts if there are any).
// Grid for several: (tiles of tokens, row groups), so that workgroups which read the same weights run together.

#from "common/dequantize.wgsl" import load_span, dequantize_span, unscaled_quad
#include "common/projection.wgsl"

@group(0) @binding(2) var<storage, read> input: array<vec4<f32>>;

const TOKENS = {{ tokens }}u;
const LANES = {{ lanes }}u;
const SLICES = {{ slices }}u;
const SPANS = {{ spans }}u;
const STREAMS = {{ streams }}u;
const THREADS = LANES * SLICES;
const ROUND_SPANS = SLICES * SPANS;
const ROUND_QUARTERS = ROUND_SPANS * 4u;
// A span is 16 quads. One of padding keeps neighbouring slices in different banks of workgroup memory.
const SPAN_STRIDE = 17u;

// The input of one round is [token][span][quad], and its sums are [token][quarter].
var<workgroup> staged: array<vec4<f32>, TOKENS * ROUND_SPANS * SPAN_STRIDE>;
var<workgroup> quarter_sums: array<f32, TOKENS * ROUND_QUARTERS>;
// Each lane's sums end up here as [token][stream][slice][lane], to be added across slices.
var<workgroup> products: array<f32, TOKENS * STREAMS * THREADS>;
// The squares of the input add up here as [token][quarter], over all rounds.
var<workgroup> squares: array<f32, TOKENS * ROUND_QUARTERS>;

#if experts
var<private> choice: u32;
#endif
#if tokens == 1
const first_token = 0u;
#else
var<private> first_token: u32;
#endif

// The tokens that this tile has, of the TOKENS that there is room for.
fn token_count() -> u32 {
    #if tokens == 1
    return 1u;
    #else
    return min(this_step.{{ "outputs" if gather else "tokens" }} - first_token, TOKENS);
    #endif
}

// Stages the input from `first_span` on, with zeros past its end, and adds to each token's squares.
fn stage(first_span: u32, local: u32) {
    for (var item = local; item < token_count() * ROUND_QUARTERS; item += THREADS) {
        let token = {{ "0u" if tokens == 1 else "item / ROUND_QUARTERS" }};
        #if gather
        let row = this_step.output_rows[token / 4u][token % 4u];
        #elif experts
        let row = choice / {{ experts.choices_per_input }}u;
        #else
        let row = first_token + token;
        #endif
        let first = first_span * 16u + (item - token * ROUND_QUARTERS) * 4u;
        var x = array<vec4<f32>, 4>();
        var square = select(squares[item], 0.0, first_span == 0u);
        if COLUMNS % (64u * ROUND_SPANS) == 0u || first < COLUMNS / 4u {
            #for i in range(4)
            x[{{ i }}] = input[row * (COLUMNS / 4u) + first + {{ i }}u];
            #if norm
            square = add_dot(square, x[{{ i }}], x[{{ i }}]);
            x[{{ i }}] *= vector_quad({{ norm.gain_at }}u, first + {{ i }}u);
            #endif
            #endfor
        }
        staged[item * 4u + item / 4u + 0u] = x[0];
        staged[item * 4u + item / 4u + 1u] = x[1];
        staged[item * 4u + item / 4u + 2u] = x[2];
        staged[item * 4u + item / 4u + 3u] = x[3];
        #if norm
        squares[item] = square;
        #endif
        #if biased
        let sum = x[0] + x[1] + x[2] + x[3];
        quarter_sums[item] = sum.x + sum.y + sum.z + sum.w;
        #endif
    }
}

fn product(token: u32, stream: u32, lane: u32) -> f32 {
    var sum = 0.0;
    for (var slice = 0u; slice < SLICES; slice++) {
        sum += products[(token * STREAMS + stream) * THREADS + slice * LANES + lane];
    }
    return sum;
}

fn norm_scale(token: u32) -> f32 {
    #if norm
    var sum = 0.0;
    for (var i = 0u; i < ROUND_QUARTERS; i++) {
        sum += squares[token * ROUND_QUARTERS + i];
    }
    return inverseSqrt(sum / f32(COLUMNS) + {{ norm.epsilon }});
    #else
    return 1.0;
    #endif
}

// Adds the product of one quad of a token's input with each stream. A scale or a bias applies once its last quad is in.
#macro multiply_quad(x)
let {{ x.name }} = staged[({{ x.token }}u * ROUND_SPANS + span) * SPAN_STRIDE + {{ x.quad }}u];
#for p in x.products
{{ p.dot }} = {% if p.starts_scale %}first_dot({% else %}add_dot({{ p.dot }}, {% endif %}{{ p.weights }}, {{ x.name }});
#if p.ends_scale
{{ p.sum }} = fma({{ p.dot }}, {{ p.span }}.scale[{{ x.quarter }}], {{ p.sum }});
#endif
#if p.ends_bias
{{ p.sum }} = fma(quarter_sums[{{ x.token }}u * ROUND_QUARTERS + span * 4u + {{ x.quarter }}u], {{ p.span }}.bias[{{ x.quarter }}], {{ p.sum }});
#endif
#endfor
#endmacro

// Converts half of a span to floats once, and multiplies it by every token.
// A bunch of tokens advances side by side, since each sum waits for its own last multiply-add.
#macro multiply_half(half)
let span = slice * SPANS + {{ half.span }}u;
#for w in half.weights
let {{ w.name }} = {{ unscaled_quad(w.read, w.quad) }};
#endfor
#for bunch in half.bunches
if {{ bunch.is_present }} {
    var dots: array<array<f32, STREAMS>, TOKENS>;
    #for x in bunch.inputs
    {{ multiply_quad(x) }}
    #endfor
}
#endfor
#endmacro

#for part in parts
fn part_{{ part.index }}(group: u32, local: u32) {
    let lane = local % LANES;
    let slice = {{ "local / LANES" if slices > 1 else "0u" }};
    // A lane past the part's end repeats the last row, and stores nothing.
    let row = min(group * LANES + lane, {{ part.last_row }}u);
    var sums = array<array<f32, STREAMS>, TOKENS>();

    for (var round = 0u; round < (ROW_SPANS + ROUND_SPANS - 1u) / ROUND_SPANS; round++) {
        // A run is the SPANS spans that a slice takes. Past the row's end, its last unit is multiplied by zeros.
        let run = round * SLICES + slice;
        // The weights are loaded first, so that they can be on their way during the staging and the barrier.
        #for read in part.reads
        {{ load_span(read) }}
        #endfor
        stage(round * ROUND_SPANS, local);
        workgroupBarrier();

        if ROW_SPANS % ROUND_SPANS == 0u || run * SPANS < ROW_SPANS {
            #for half in part.halves
            #for read in half.dequantizes
            {{ dequantize_span(read) }}
            #endfor
            {
                {{ multiply_half(half) }}
            }
            #endfor
        }
        workgroupBarrier();
    }

    #for t, stream in pairs(range(tokens), part.streams)
    products[({{ t }}u * STREAMS + {{ stream.index }}u) * THREADS + local] = sums[{{ t }}][{{ stream.index }}];
    #endfor
    workgroupBarrier();

    for (var token = slice; token < token_count(); token += SLICES) {
        let scale = norm_scale(token);
        if group * LANES + lane == row {
            finish_{{ part.index }}({{ "choice" if experts else "first_token + token" }}, row, array(
                #for stream in part.streams
                product(token, {{ stream.index }}u, lane) * scale,
                #endfor
            ));
        }
    }
}
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    #if experts
    choice = group.y;
    if !open_expert(choice) {
        return;
    }
    #endif
    #if tokens == 1
    let row_group = group.x;
    #else
    let row_group = group.y;
    first_token = group.x * TOKENS;
    #endif
    #for part in parts
    {{ "else" if not loop.first }} if row_group < {{ part.end_group }}u {
        part_{{ part.index }}(row_group - {{ part.first_group }}u, local);
    }
    #endfor
}
