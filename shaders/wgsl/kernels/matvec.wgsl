// A projection of 1 to 8 tokens, in one pass over the weights, with the RMS norm before it.
//
// A workgroup is LANES rows wide and SLICES deep: each slice takes its own SPANS spans of the row in every round. The
// round's input is staged in workgroup memory, times the norm's gain and with a sum for every 16 values, so the inner
// loop is one conversion and one multiply-add a weight. Scales, biases and the norm's divisor apply to whole sums.
// Grid: (row groups of all parts).

#from "common/decode.wgsl" import open_unit, open_span, quad
#include "common/projection.wgsl"

@group(0) @binding(2) var<storage, read> input: array<vec4<f32>>;

const TOKENS = {{ tokens }}u;
const LANES = {{ lanes }}u;
const SLICES = {{ slices }}u;
const SPANS = {{ spans }}u;
const STREAMS = {{ parts[0].streams | length }}u;
const THREADS = LANES * SLICES;
const ROUND_SPANS = SLICES * SPANS;
const ROUND_QUARTERS = ROUND_SPANS * 4u;
const STAGERS = min(THREADS, ROUND_QUARTERS);
// A span is 16 quads. One more keeps neighbouring slices in different banks.
const SPAN_STRIDE = 17u;

var<workgroup> staged: array<vec4<f32>, TOKENS * ROUND_SPANS * SPAN_STRIDE>;
var<workgroup> quarter_sums: array<f32, TOKENS * ROUND_QUARTERS>;
var<workgroup> products: array<f32, TOKENS * STREAMS * THREADS>;
var<workgroup> squares: array<f32, TOKENS * STAGERS>;

// Stages one token's input from `first_span` on, with zeros past its end. Returns this lane's share of its squares.
fn stage(token: u32, first_span: u32, local: u32) -> f32 {
    #if gather
    let row = this_step.output_rows[token / 4u][token % 4u];
    #else
    let row = token;
    #endif
    var square = 0.0;
    for (var quarter = local; quarter < ROUND_QUARTERS; quarter += THREADS) {
        let first = first_span * 16u + quarter * 4u;
        var x = array<vec4<f32>, 4>();
        if first < COLUMNS / 4u {
            #for i in range(4)
            x[{{ i }}] = input[row * (COLUMNS / 4u) + first + {{ i }}u];
            #if norm
            square = add_dot(square, x[{{ i }}], x[{{ i }}]);
            x[{{ i }}] *= vector_quad({{ norm.gain_at }}u, first + {{ i }}u);
            #endif
            #endfor
        }
        let at = token * ROUND_SPANS * SPAN_STRIDE + quarter * 4u + quarter / 4u;
        #for i in range(4)
        staged[at + {{ i }}u] = x[{{ i }}];
        #endfor
        #if biased
        let sum = x[0] + x[1] + x[2] + x[3];
        quarter_sums[token * ROUND_QUARTERS + quarter] = sum.x + sum.y + sum.z + sum.w;
        #endif
    }
    return square;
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
    for (var i = 0u; i < STAGERS; i++) {
        sum += squares[token * STAGERS + i];
    }
    return inverseSqrt(sum / f32(COLUMNS) + {{ norm.epsilon }});
    #else
    return 1.0;
    #endif
}

#for part in parts
#set part_index = loop.index0
fn part_{{ part_index }}(group: u32, local: u32) {
    let first_row = group * LANES * {{ rows_per_lane }}u;
    let lane = local % LANES;
    let slice = {{ "local / LANES" if slices > 1 else "0u" }};
    #for stream in part.streams
    let row_{{ stream.id }} = min(first_row + {{ stream.row }}u * LANES + lane, {{ part.rows - 1 }}u);
    #endfor
    var sums = array<array<f32, STREAMS>, TOKENS>();
    var square = array<f32, TOKENS>();

    for (var round = 0u; round < (ROW_SPANS + ROUND_SPANS - 1u) / ROUND_SPANS; round++) {
        #for t in range(tokens)
        square[{{ t }}] += stage({{ t }}u, round * ROUND_SPANS, local);
        #endfor
        workgroupBarrier();

        // Counted in runs of SPANS. Units past the row's end repeat its last one, against zeros.
        let run = round * SLICES + slice;
        if run * SPANS < ROW_SPANS {
            #for j in range(spans)
            #for stream in part.streams
            #set per_unit = stream.format.unit_spans
            #set id = stream.id ~ "_" ~ j
            #if spans < per_unit
            {{ open_unit(id, stream, "row_" ~ stream.id, "run / %du" | format(per_unit // spans)) }}
            {{ open_span(id, stream, "run %% %du * SPANS + %du" | format(per_unit // spans, j)) }}
            #else
            {{ open_unit(id, stream, "row_" ~ stream.id, "min(run * %du + %du, %du)" | format(spans // per_unit, j // per_unit, stream.row_units - 1)) }}
            {{ open_span(id, stream, (j % per_unit) ~ "u") }}
            #endif
            #endfor
            #endfor

            #for j in range(spans)
            {
                let span = slice * SPANS + {{ j }}u;
                var dots = array<array<f32, STREAMS>, TOKENS>();
                #for i in range(16)
                {
                    #for stream in part.streams
                    let w_{{ stream.id }} = {{ quad(stream.id ~ "_" ~ j, stream, i) }};
                    #endfor
                    #for t in range(tokens)
                    let x_{{ t }} = staged[({{ t }}u * ROUND_SPANS + span) * SPAN_STRIDE + {{ i }}u];
                    #for stream in part.streams
                    #set dot = "dots[%d][%d]" | format(t, stream.id)
                    #set sum = "sums[%d][%d]" | format(t, stream.id)
                    #set factors = "span_%d_%d" | format(stream.id, j)
                    {{ dot }} = add_dot({{ dot }}, w_{{ stream.id }}, x_{{ t }});
                    #if (i + 1) * 4 % stream.format.scale_weights == 0
                    {{ sum }} = fma({{ dot }}, {{ factors }}.scale[{{ i // 4 }}], {{ sum }});
                    {{ dot }} = 0.0;
                    #endif
                    #if stream.format.biased and i % 4 == 3
                    {{ sum }} = fma(quarter_sums[{{ t }}u * ROUND_QUARTERS + span * 4u + {{ i // 4 }}u], {{ factors }}.bias[{{ i // 4 }}], {{ sum }});
                    #endif
                    #endfor
                    #endfor
                }
                #endfor
            }
            #endfor
        }
        workgroupBarrier();
    }

    #for t in range(tokens)
    #for stream in part.streams
    products[({{ t }}u * STREAMS + {{ stream.id }}u) * THREADS + local] = sums[{{ t }}][{{ stream.id }}];
    #endfor
    #if norm
    if local < STAGERS {
        squares[{{ t }}u * STAGERS + local] = square[{{ t }}];
    }
    #endif
    #endfor
    workgroupBarrier();

    for (var token = slice; token < min(TOKENS, this_step.{{ "outputs" if gather else "tokens" }}); token += SLICES) {
        let scale = norm_scale(token);
        #for streams in part.streams | batch(part.matrices | length)
        if first_row + {{ loop.index0 }}u * LANES + lane < {{ part.rows }}u {
            finish_{{ part_index }}(token, row_{{ streams[0].id }}, array(
                #for stream in streams
                product(token, {{ stream.id }}u, lane) * scale,
                #endfor
            ));
        }
        #endfor
    }
}
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    #for part in parts
    {{ "else" if not loop.first }} if group.x < {{ part.end_group }}u {
        part_{{ loop.index0 }}(group.x - {{ part.first_group }}u, local);
    }
    #endfor
}
