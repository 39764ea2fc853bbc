// A projection of many tokens in register tiles. The kernel that includes this defines `multiply_span`.
//
// A lane owns a few rows for TOKENS tokens, and dequantizes each weight once for all of them. Every lane of a workgroup
// reads the same input, which GPUs serve from a scalar cache or as a broadcast, so nothing is shared and nobody waits.
// Grid: (token tiles, row groups of all parts): workgroups that run together read the same weights.

#from "common/dequantize.wgsl" import load_span, dequantize_span
#include "common/projection.wgsl"

const TOKENS = {{ tokens }}u;
const LANES = {{ lanes }}u;
const STREAMS = {{ streams }}u;

#for part in parts
fn part_{{ part.index }}(group: u32, first_token: u32, lane: u32) {
    let first_row = group * LANES * {{ rows_per_lane }}u;
    #for stream in part.streams
    let row_{{ stream.index }} = min(first_row + {{ stream.row }}u * LANES + lane, {{ part.last_row }}u);
    #endfor
    var sums = array<array<f32, STREAMS>, TOKENS>();

    for (var span = 0u; span < ROW_SPANS; span++) {
        #for read in part.reads
        {{ load_span(read) }}
        {{ dequantize_span(read) }}
        #endfor
        {{ multiply_span(part) }}
    }

    #for row in part.lane_rows
    if first_row + {{ row.index }}u * LANES + lane < {{ part.rows }}u {
        #for t in range(tokens)
        let token_{{ t }} = output_row(first_token + {{ t }}u);
        if token_{{ t }} != NO_ROW {
            finish_{{ part.index }}(token_{{ t }}, row_{{ row.stream }}, addend_{{ part.index }}(token_{{ t }}, row_{{ row.stream }}), array({{ row.sums[t] }}));
        }
        #endfor
    }
    #endfor
}
#endfor

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    if !open_expert(group.x * TOKENS) {
        return;
    }
    #if stages_codebooks
    stage_codebooks(lane, LANES);
    workgroupBarrier();
    #endif
    #for part in parts
    {{ "else" if not loop.first }} if group.y < {{ part.end_group }}u {
        part_{{ part.index }}(group.y - {{ part.first_group }}u, group.x * TOKENS, lane);
    }
    #endfor
}
