// A projection with the RMS norm before it. Each tile of TOKENS tokens takes one pass over the weights. The kernel that
// includes this defines `stage_item` and `multiply_half`.
//
// A workgroup is LANES lanes wide and SLICES deep: each slice takes its own SPANS spans of the row in every round. The
// round's input is staged in workgroup memory, times the norm's gain and with its sums, so that scales, biases and the
// norm's divisor apply to whole sums. A stream is a matrix whose row a lane sums: a gated part has two, and others one.
// Grid for one token: (row groups of all parts, the choices of experts if there are any), or by head (row groups, heads,
// tokens).
// Grid for several: (tiles of tokens, row groups), so that workgroups which read the same weights run together.

#from "common/dequantize.wgsl" import locate_span, load_span, dequantize_span
#include "common/projection.wgsl"

@group(0) @binding(2) var<storage, read> input: array<vec4<f32>>;

const TOKENS = {{ tokens }}u;
const LANES = {{ lanes }}u;
const SLICES = {{ slices }}u;
const SPANS = {{ spans }}u;
const STREAMS = {{ streams }}u;
const THREADS = LANES * SLICES;
const ROUND_SPANS = SLICES * SPANS;
const ROUND_ITEMS = ROUND_SPANS * 16u / ITEM_QUADS;
const ROUNDS = (ROW_SPANS + ROUND_SPANS - 1u) / ROUND_SPANS;

// Each lane's sums end up here as [token][stream][slice][lane], to be added across slices.
var<workgroup> products: array<f32, TOKENS * STREAMS * THREADS>;
// The squares of the input add up here as [token][item], over all rounds.
var<workgroup> squares: array<f32, TOKENS * ROUND_ITEMS>;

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
    for (var item = local; item < token_count() * ROUND_ITEMS; item += THREADS) {
        let token = {{ "0u" if tokens == 1 else "item / ROUND_ITEMS" }};
        #if gather
        let row = this_step.output_rows[token / 4u][token % 4u];
        #elif experts
        let row = choice / {{ experts.choices_per_input }}u;
        #else
        let row = first_token + token;
        #endif
        let first = first_span * 16u + (item - token * ROUND_ITEMS) * ITEM_QUADS;
        var x = array<vec4<f32>, ITEM_QUADS>();
        var square = select(squares[item], 0.0, first_span == 0u);
        if COLUMNS % (64u * ROUND_SPANS) == 0u || first < COLUMNS / 4u {
            #for i in range(item_quads)
            x[{{ i }}] = input[row * (COLUMNS / 4u) + first + {{ i }}u];
            #if norm
            square = add_dot(square, x[{{ i }}], x[{{ i }}]);
            x[{{ i }}] *= vector_quad({{ norm.gain_at }}u, first + {{ i }}u);
            #endif
            #endfor
        }
        #if norm
        squares[item] = square;
        #endif
        stage_item(item, x);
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
    for (var i = 0u; i < ROUND_ITEMS; i++) {
        sum += squares[token * ROUND_ITEMS + i];
    }
    return inverseSqrt(sum / f32(COLUMNS) + {{ norm.epsilon }});
    #else
    return 1.0;
    #endif
}

// Starts the loads of a run's integers. Floats are loaded where they are multiplied.
#macro load_run(part)
#for read in part.reads if read.matrix.format.kind != "float"
{
    {{ load_span(read) }}
    loaded_{{ read.id }} = Loaded(head_{{ read.id }}, stored_{{ read.id }});
}
#endfor
#endmacro

#macro take_span(read)
{{ locate_span(read) }}
let index_{{ read.id }} = {{ read.index }};
let head_{{ read.id }} = loaded_{{ read.id }}.head;
let stored_{{ read.id }} = loaded_{{ read.id }}.stored;
{{ dequantize_span(read) }}
#endmacro

#for part in parts
fn part_{{ part.index }}(group: u32, local: u32) {
    let lane = local % LANES;
    let slice = {{ "local / LANES" if slices > 1 else "0u" }};
    // A lane past the part's end repeats the last row, and stores nothing.
    let row = min(group * LANES + lane, {{ part.last_row }}u);
    var sums = array<array<f32, STREAMS>, TOKENS>();

    // A run is the SPANS spans that a slice takes. Past the row's end, its last unit is multiplied by zeros.
    var run = slice;
    #for read in part.reads
    var loaded_{{ read.id }} = Loaded();
    #endfor
    {{ load_run(part) }}
    #if stages_codebooks
    stage_codebooks(local, THREADS);
    #endif
    // The weights are to be on their way during the staging. A compiler moves loads down to their use unless a loop
    // carries them, so it is not told how many rounds there are: a step always has a token.
    let rounds = select(ROUNDS, 0u, this_step.tokens == 0u);
    for (var round = 0u; round < rounds; round++) {
        stage(round * ROUND_SPANS, local);
        workgroupBarrier();
        if ROW_SPANS % ROUND_SPANS == 0u || run * SPANS < ROW_SPANS {
            #for half in part.halves
            #for read in half.dequantizes
            {{ take_span(read) }}
            #endfor
            {
                {{ multiply_half(half) }}
            }
            #endfor
        }
        run += SLICES;
        if round + 1u < rounds {
            {{ load_run(part) }}
            workgroupBarrier();
        }
    }

    #for t, stream in pairs(range(tokens), part.streams)
    products[({{ t }}u * STREAMS + {{ stream.index }}u) * THREADS + local] = sums[{{ t }}][{{ stream.index }}];
    #endfor
    workgroupBarrier();

    for (var token = slice; token < token_count(); token += SLICES) {
        let scale = norm_scale(token);
        if group * LANES + lane == row {
            let to = {{ "choice" if experts else "first_token + token" }};
            finish_{{ part.index }}(to, row, addend_{{ part.index }}(to, row), array(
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
    choice = group.y{{ " + group.z * HEADS" if experts.heads }};
    // A browser takes a private variable to differ between lanes, and would then refuse the barriers.
    if !open_expert(group.y) {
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
