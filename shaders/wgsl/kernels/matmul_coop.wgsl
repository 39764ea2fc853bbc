// A projection of many tokens on cooperative matrices: f16 operands, f32 sums.
//
// Each of a workgroup's 128 lanes dequantizes one span of one row into workgroup memory; a gated part gives half of the
// lanes to each matrix. Each subgroup then multiplies its share of those rows by TOKENS tokens, read straight from
// the input. Shares are sized for the largest subgroup, so with smaller ones some subgroups only dequantize.
// Grid: (token tiles, row groups of all parts).

enable f16;
enable wgpu_cooperative_matrix;
// Cooperative operations need control flow that is uniform in a subgroup, which naga cannot tell from any other.
diagnostic(off, derivative_uniformity);

#from "common/dequantize.wgsl" import load_span, dequantize_span, weight_quad
#include "common/projection.wgsl"
#include "common/half_tiles.wgsl"

@group(0) @binding(2) var<storage, read> input: array<vec4<f16>>;

const TOKENS = {{ tokens }}u;
const THREADS = 128u;
const LANES = {{ lanes }}u;
const SUBGROUP_ROWS = {{ subgroup_rows }}u;
// A span is 16 quads. Two of padding spread the rows over the memory banks, and keep them aligned to 16 bytes.
const ROW_STRIDE = 18u;

alias WeightTile = coop_mat{{ side }}x{{ side }}<f16, A>;
alias InputTile = coop_mat{{ side }}x{{ side }}<f16, B>;
alias SumTile = coop_mat{{ side }}x{{ side }}<f32, C>;

// One span of every row is held here as [lane][quad], from which the matrices of weights are loaded.
var<workgroup> decoded: array<vec4<f16>, THREADS * ROW_STRIDE>;
// One tile of tokens at a time is stored here as [token][lane], since WGSL cannot read a matrix's elements.
var<workgroup> products: array<f32, SIDE * THREADS>;

// Multiplies tile `k` of the span's columns: each of the subgroup's tiles of rows by each tile of tokens.
#macro multiply_tiles(k)
#for r in range(row_tiles)
let w_{{ r }} = coopLoadT<WeightTile>(&decoded[(first_row + {{ r }}u * SIDE) * ROW_STRIDE + {{ k }}u * SIDE_QUADS], ROW_STRIDE);
#endfor
#for t in range(token_tiles)
let x_{{ t }} = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + {{ t }}u, span * (64u / SIDE) + {{ k }}u)], SIDE_QUADS);
#for r in range(row_tiles)
sums_{{ r }}_{{ t }} = coopMultiplyAdd(w_{{ r }}, x_{{ t }}, sums_{{ r }}_{{ t }});
#endfor
#endfor
#endmacro

#for part in parts
fn part_{{ part.index }}(group: u32, first_token: u32, local: u32, subgroup: u32) {
    let lane = local % LANES;
    let row = min(group * LANES + lane, {{ part.last_row }}u);
    let first_row = subgroup * SUBGROUP_ROWS;
    #for r, t in pairs(range(row_tiles), range(token_tiles))
    var sums_{{ r }}_{{ t }} = SumTile();
    #endfor

    for (var span = 0u; span < ROW_SPANS; span++) {
        #for read in part.reads
        if local / LANES == {{ read.stream }}u {
            {{ load_span(read) }}
            {{ dequantize_span(read) }}
            #for quad in elements(16)
            decoded[local * ROW_STRIDE + {{ quad }}u] = vec4<f16>({{ weight_quad(read, quad) }});
            #endfor
        }
        #endfor
        workgroupBarrier();
        if first_row < THREADS {
            #for k in range(span_tiles)
            {
                {{ multiply_tiles(k) }}
            }
            #endfor
        }
        workgroupBarrier();
    }

    #for t in range(token_tiles)
    if first_row < THREADS {
        #for r in range(row_tiles)
        coopStore(sums_{{ r }}_{{ t }}, &products[first_row + {{ r }}u * SIDE], THREADS);
        #endfor
    }
    workgroupBarrier();
    for (var i = local / LANES; i < SIDE; i += THREADS / LANES) {
        let token = first_token + {{ t }}u * SIDE + i;
        if output_row(token) != NO_ROW && group * LANES + lane == row {
            let scale = exp2(f32(input[half_quad_at(token, EXPONENT_QUAD)].x));
            finish_{{ part.index }}(output_row(token), row, array(
                #for stream in part.streams
                products[i * THREADS + {{ stream.index }}u * LANES + lane] * scale,
                #endfor
            ));
        }
    }
    workgroupBarrier();
    #endfor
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
    #for part in parts
    {{ "else" if not loop.first }} if group.y < {{ part.end_group }}u {
        part_{{ part.index }}(group.y - {{ part.first_group }}u, group.x * TOKENS, local, subgroup);
    }
    #endfor
}
