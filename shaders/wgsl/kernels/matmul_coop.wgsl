// A projection of many tokens on cooperative matrices.
//
// A workgroup takes ROWS rows by TOKENS tokens; a gated part gives half of the rows to each matrix. In each round, a
// lane dequantizes one span of one row into a slot of workgroup memory, and starts the loads of its next. Few tokens
// would leave a large GPU idle, so then there are fewer rows and several slices, each with its own spans of them.
// A subgroup multiplies its share of the slots by its share of the tokens. There are lanes enough for the largest
// subgroups, so with smaller ones some subgroups have no share.
// Grid: (token tiles, row groups of all parts).

#include "common/cooperative.wgsl"
#from "common/dequantize.wgsl" import locate_span, load_span, dequantize_span, unscaled_quad
#include "common/projection.wgsl"
#include "common/half_tiles.wgsl"
#include "common/half_weights.wgsl"

@group(0) @binding(2) var<storage, read> input: array<vec4<f16>>;

const THREADS = {{ threads }}u;
const STAGERS = {{ stagers }}u;
const TOKENS = {{ tokens }}u;
const ROWS = {{ rows }}u;
const LANES = {{ lanes }}u;
const SLICES = {{ slices }}u;
const SLOTS = SLICES * ROWS;
const SHARE_ROWS = {{ share_rows }}u;
const SHARE_TOKENS = {{ share_tokens }}u;
const ROUNDS = (ROW_SPANS + SLICES - 1u) / SLICES;
// A span is 16 quads. The padding here and in `products` spreads neighbours over the banks of workgroup memory.
const SPAN_STRIDE = 18u;
const PRODUCT_STRIDE = SLOTS + 4u;

// The weights of a round are [slot][quad].
var<workgroup> decoded: array<vec4<f16>, SLOTS * SPAN_STRIDE>;
#if stages_input
// Its input is [token][quad]. Each of the last STAGERS lanes carries pairs of quads there, from the round before.
var<workgroup> staged: array<vec4<f16>, TOKENS * SPAN_STRIDE>;
#endif
// One tile of tokens at a time is stored here as [token][slot], since WGSL cannot read a matrix's elements.
var<workgroup> products: array<f32, SIDE * PRODUCT_STRIDE>;

// Gives the token and the first quad of a lane's first pair. Neighbouring lanes have neighbouring pairs of the input.
fn pair_of(pair: u32) -> vec2<u32> {
    let token = pair / (8u * SIDE) * SIDE + pair / (SIDE_QUADS / 2u) % SIDE;
    return vec2(token, pair % (8u * SIDE) / (SIDE * SIDE_QUADS / 2u) * SIDE_QUADS + pair % (SIDE_QUADS / 2u) * 2u);
}

#macro load_pairs(span)
#for turn in range(stage_turns) if stages_input
let from_{{ turn }} = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at({{ turn }}u * STAGERS / (8u * SIDE), {{ span }} * (64u / SIDE));
pair_{{ turn }} = array(input[from_{{ turn }}], input[from_{{ turn }} + 1u]);
#endfor
#endmacro

#macro stage_pairs()
#for turn, quad in pairs(range(stage_turns), range(2)) if stages_input
staged[(first_pair.x + {{ turn }}u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + {{ quad }}u] = pair_{{ turn }}[{{ quad }}];
#endfor
#endmacro

#macro decode_integers(read)
let span_0 = {{ read.matrix.format.name }}_span(loaded.head, loaded.stored, {{ read.index }});
#for quarter in range(4)
let factors_{{ quarter }} = half_factors(span_0.scale[{{ quarter }}], span_0.bias[{{ quarter }}], {{ read.matrix.format.middle }}.0);
#endfor
#for quad in elements(16)
decoded[to + {{ quad }}u] = half_quad(span_0.bytes[{{ quad.vector }}][{{ quad.component }}], factors_{{ quad.vector }});
#endfor
#endmacro

#macro decode_floats(read)
{{ locate_span(read) }}
#for quad in elements(16)
decoded[to + {{ quad }}u] = vec4<f16>({{ unscaled_quad(read, quad) }}).xzyw;
#endfor
#endmacro

// Multiplies tile `k` of the span's columns: each of the subgroup's tiles of rows by each of its tiles of tokens.
#macro multiply_tiles(k, into)
#for r in range(row_tiles)
let w_{{ r }} = coopLoadT<LeftTile>(&decoded[(first_slot + {{ r }}u * TILE_HEIGHT) * SPAN_STRIDE + {{ k }}u * SIDE_QUADS], SPAN_STRIDE);
#endfor
#for t in range(token_tiles)
#if stages_input
let x_{{ t }} = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + {{ t }}u * SIDE) * SPAN_STRIDE + {{ k }}u * SIDE_QUADS], SPAN_STRIDE);
#else
let x_{{ t }} = coopLoad<RightTile>(&input[half_tile_at(share_token / SIDE + {{ t }}u, span * (64u / SIDE) + {{ k }}u)], SIDE_QUADS);
#endif
#for r in range(row_tiles)
{{ into }}_{{ r }}_{{ t }} = coopMultiplyAdd(w_{{ r }}, x_{{ t }}, {{ into }}_{{ r }}_{{ t }});
#endfor
#endfor
#endmacro

// With `half_sums`, a span's products add up in f16, which GeForce cards do twice as fast, and then join the f32 sums.
#macro multiply_span()
#for r, t in pairs(range(row_tiles), range(token_tiles)) if half_sums
var span_sums_{{ r }}_{{ t }} = HalfSumTile();
#endfor
#for k in range(span_tiles)
{
    {{ multiply_tiles(k, "span_sums" if half_sums else "sums") }}
}
#endfor
#for r, t in pairs(range(row_tiles), range(token_tiles)) if half_sums
sums_{{ r }}_{{ t }} = sums_{{ r }}_{{ t }} + widened(span_sums_{{ r }}_{{ t }});
#endfor
#endmacro

#if half_sums
alias HalfSumTile = coop_mat{{ side }}x{{ side }}<f16, C>;

// WGSL cannot convert a matrix, so `spirv.rs` puts the conversion in place of each call of this.
fn widened(sums: HalfSumTile) -> SumTile {
    return SumTile();
}
#endif

#macro store_tiles(t)
if turn % (SHARE_TOKENS / SIDE) == {{ t }}u {
    #for r in range(row_tiles)
    coopStore(sums_{{ r }}_{{ t }}, &products[first_slot + {{ r }}u * TILE_HEIGHT], PRODUCT_STRIDE);
    #endfor
}
#endmacro

fn product(token: u32, row: u32) -> f32 {
    var sum = products[token * PRODUCT_STRIDE + row];
    #for slice in range(1, slices)
    sum += products[token * PRODUCT_STRIDE + {{ slice }}u * ROWS + row];
    #endfor
    return sum;
}

#for part in parts
fn load_{{ part.index }}(stream: u32, row: u32, span: u32) -> Loaded {
    #for read in part.reads if read.matrix.format.kind != "float"
    if {{ read.is_mine }} {
        {{ load_span(read) }}
        return Loaded(head_0, stored_0);
    }
    #endfor
    return Loaded();
}

fn decode_{{ part.index }}(stream: u32, row: u32, span: u32, loaded: Loaded, to: u32) {
    #for read in part.reads
    if {{ read.is_mine }} {
        {{ decode_floats(read) if read.matrix.format.kind == "float" else decode_integers(read) }}
    }
    #endfor
}

fn part_{{ part.index }}(group: u32, first_token: u32, local: u32, subgroup: u32) {
    // A lane past the part's end repeats the last row, and stores nothing.
    let lane = local % LANES;
    let row = min(group * LANES + lane, {{ part.last_row }}u);
    let stream = local % ROWS / LANES;
    let slice = local / ROWS % SLICES;
    let decodes = THREADS == SLOTS || local < SLOTS;
    let stages = local >= THREADS - STAGERS;
    let first_pair = pair_of(local % STAGERS);

    let first_slot = subgroup % (SLOTS / SHARE_ROWS) * SHARE_ROWS;
    let share = subgroup / (SLOTS / SHARE_ROWS);
    let share_token = first_token + share * SHARE_TOKENS;
    let multiplies = share < TOKENS / SHARE_TOKENS && (share == 0u || output_row(share_token) != NO_ROW);
    #for r, t in pairs(range(row_tiles), range(token_tiles))
    var sums_{{ r }}_{{ t }} = SumTile();
    #endfor

    var loaded = Loaded();
    if decodes {
        loaded = load_{{ part.index }}(stream, row, min(slice, ROW_SPANS - 1u));
    }
    #for turn in range(stage_turns) if stages_input
    var pair_{{ turn }} = array<vec4<f16>, 2>();
    #endfor
    if stages {
        {{ load_pairs("0u") }}
    }
    for (var round = 0u; round < ROUNDS; round++) {
        if decodes {
            let span = min(round * SLICES + slice, ROW_SPANS - 1u);
            decode_{{ part.index }}(stream, row, span, loaded, local * SPAN_STRIDE);
            loaded = load_{{ part.index }}(stream, row, min(span + SLICES, ROW_SPANS - 1u));
        }
        if stages {
            {{ stage_pairs() }}
            {{ load_pairs("min(round + 1u, ROUNDS - 1u)") }}
        }
        workgroupBarrier();
        let span = round * SLICES + first_slot / ROWS % SLICES;
        if multiplies && (ROW_SPANS % SLICES == 0u || span < ROW_SPANS) {
            {{ multiply_span() }}
        }
        workgroupBarrier();
    }

    for (var turn = 0u; turn < TOKENS / SIDE; turn++) {
        // What the results are added to and scaled by is loaded first, so that all those loads overlap.
        #for i in range(finish_turns)
        let token_{{ i }} = min(local / LANES + {{ i }}u * (THREADS / LANES), SIDE - 1u);
        let to_{{ i }} = output_row(first_token + turn * SIDE + token_{{ i }});
        let stores_{{ i }} = to_{{ i }} != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_{{ i }} = input[half_quad_at(first_token + turn * SIDE + token_{{ i }}, EXPONENT_QUAD)].x;
        let addend_of_{{ i }} = addend_{{ part.index }}(select(NO_ROW, to_{{ i }}, stores_{{ i }}), row);
        #endfor
        if share == turn / (SHARE_TOKENS / SIDE) {
            #for t in range(token_tiles)
            {{ store_tiles(t) }}
            #endfor
        }
        workgroupBarrier();
        #for i in range(finish_turns)
        if stores_{{ i }} {
            let scale = exp2(f32(exponent_{{ i }}));
            finish_{{ part.index }}(to_{{ i }}, row, addend_of_{{ i }}, array(
                #for stream in part.streams
                product(token_{{ i }}, {{ stream.index }}u * LANES + lane) * scale,
                #endfor
            ));
        }
        #endfor
        workgroupBarrier();
    }
}
#endfor

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    if !open_expert(group.x * TOKENS) {
        return;
    }
    #if stages_codebooks
    stage_codebooks(local, THREADS);
    workgroupBarrier();
    #endif
    #for part in parts
    {{ "else" if not loop.first }} if group.y < {{ part.end_group }}u {
        part_{{ part.index }}(group.y - {{ part.first_group }}u, group.x * TOKENS, local, subgroup);
    }
    #endfor
}
