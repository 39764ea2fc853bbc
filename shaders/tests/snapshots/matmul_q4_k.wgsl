enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);

fn unpack_halves(word: u32) -> vec2<f32> {
    let raised = (~((word & 0x7c007c00u) + 0x7c007c00u) >> 5u) & 0x04000400u;
    return unpack2x16float(word | raised) - unpack2x16float((word & 0x80008000u) | raised);
}

@group(0) @binding(0) var<storage, read> weights: array<vec4<u32>>;
const TILE_ROWS = 32u;
struct Unit { at: u32, lane: u32 }
alias Stored = array<vec4<u32>, 4>;
struct Span { bytes: array<vec4<u32>, 4>, scale: vec4<f32>, bias: vec4<f32> }

fn locate(matrix_at: u32, row_units: u32, unit_bytes: u32, row: u32, unit: u32) -> Unit {
    return Unit(matrix_at + (row / TILE_ROWS * row_units + unit) * (unit_bytes * TILE_ROWS / 16u), row % TILE_ROWS);
}

fn chunk(unit: Unit, index: u32) -> vec4<u32> {
    return weights[unit.at + unit.lane + index * TILE_ROWS];
}

fn low_nibbles(words: vec4<u32>) -> vec4<u32> {
    return words & vec4(0x0f0f0f0fu);
}

fn nibble_span(a: vec4<u32>, b: vec4<u32>, scale: vec2<f32>, bias: vec2<f32>) -> Span {
    let high = vec4(0xf0f0f0f0u);
    let lowered = scale * vec2(1.0, 1.0 / 16.0);
    return Span(array(low_nibbles(a), low_nibbles(b), a & high, b & high), lowered.xxyy, bias.xxyy);
}

fn k_factors(head: vec4<u32>, index: u32) -> vec4<f32> {
    let early = head.yz & vec2(0x3f3f3f3fu);
    let late = (vec2(head.w, head.w >> 4u) & vec2(0x0f0f0f0fu)) | ((head.yz >> vec2(2u)) & vec2(0x30303030u));
    let factors = select(early, late, index >= 2u) >> vec2(index % 2u * 16u);
    let d = unpack_halves(head.x);
    return vec4(vec2<f32>(unpack4xU8(factors.x).xy) * d.x, vec2<f32>(unpack4xU8(factors.y).xy) * -d.y);
}

fn q4_k_head(unit: Unit) -> vec4<u32> {
    return chunk(unit, 0u);
}

fn q4_k_load(unit: Unit, index: u32) -> Stored {
    return Stored(chunk(unit, 1u + 2u * index), chunk(unit, 2u + 2u * index), vec4(0u), vec4(0u));
}

fn q4_k_span(head: vec4<u32>, stored: Stored, index: u32) -> Span {
    let factors = k_factors(head, index);
    return nibble_span(stored[0], stored[1], factors.xy, factors.zw);
}

struct Step {
    output_rows: array<vec4<u32>, 2>,
    outputs: u32,
    first_output: u32,
    tokens: u32,
}

@group(0) @binding(1) var<uniform> this_step: Step;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;
const COLUMNS = 4096u;
const ROW_SPANS = (COLUMNS + 63u) / 64u;
const NO_ROW = 0xffffffffu;
const expert_row = 0u;

fn open_expert(route: u32) -> bool {
    return true;
}

fn output_row(input_row: u32) -> u32 {
    return select(NO_ROW, input_row, input_row < this_step.tokens);
}

fn finish_0(token: u32, row: u32, products: array<f32, 1>) {
    var value_0 = products[0];
    let at = token * 4096u + 0u + row;
    output[at] += value_0;
}

const SIDE = 16u;
const SIDE_QUADS = SIDE / 4u;
const EXPONENT_QUAD = ROW_SPANS * 16u;

fn half_tile_at(token_tile: u32, column_tile: u32) -> u32 {
    return (token_tile * (EXPONENT_QUAD / SIDE_QUADS + 1u) + column_tile) * (SIDE * SIDE_QUADS);
}

fn half_quad_at(token: u32, quad: u32) -> u32 {
    return half_tile_at(token / SIDE, quad / SIDE_QUADS) + token % SIDE * SIDE_QUADS + quad % SIDE_QUADS;
}

@group(0) @binding(2) var<storage, read> input: array<vec4<f16>>;
const TOKENS = 64u;
const THREADS = 128u;
const LANES = 128u;
const SUBGROUP_ROWS = 32u;
const ROW_STRIDE = 18u;
alias WeightTile = coop_mat16x16<f16, A>;
alias InputTile = coop_mat16x16<f16, B>;
alias SumTile = coop_mat16x16<f32, C>;
var<workgroup> decoded: array<vec4<f16>, THREADS * ROW_STRIDE>;
var<workgroup> products: array<f32, SIDE * THREADS>;

fn part_0(group: u32, first_token: u32, local: u32, subgroup: u32) {
    let lane = local % LANES;
    let row = min(group * LANES + lane, 4095u);
    let first_row = subgroup * SUBGROUP_ROWS;
    var sums_0_0 = SumTile();
    var sums_0_1 = SumTile();
    var sums_0_2 = SumTile();
    var sums_0_3 = SumTile();
    var sums_1_0 = SumTile();
    var sums_1_1 = SumTile();
    var sums_1_2 = SumTile();
    var sums_1_3 = SumTile();
    for (var span = 0u; span < ROW_SPANS; span++) {
        if local / LANES == 0u {
            let unit_0 = locate(0u, 16u, 144u, expert_row + row, span / 4u);
            let index_0 = span % 4u;
            let head_0 = q4_k_head(unit_0);
            let stored_0 = q4_k_load(unit_0, index_0);
            let span_0 = q4_k_span(head_0, stored_0, index_0);
            decoded[local * ROW_STRIDE + 0u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[0][0])), vec4(span_0.scale[0]), vec4(span_0.bias[0])));
            decoded[local * ROW_STRIDE + 1u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[0][1])), vec4(span_0.scale[0]), vec4(span_0.bias[0])));
            decoded[local * ROW_STRIDE + 2u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[0][2])), vec4(span_0.scale[0]), vec4(span_0.bias[0])));
            decoded[local * ROW_STRIDE + 3u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[0][3])), vec4(span_0.scale[0]), vec4(span_0.bias[0])));
            decoded[local * ROW_STRIDE + 4u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[1][0])), vec4(span_0.scale[1]), vec4(span_0.bias[1])));
            decoded[local * ROW_STRIDE + 5u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[1][1])), vec4(span_0.scale[1]), vec4(span_0.bias[1])));
            decoded[local * ROW_STRIDE + 6u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[1][2])), vec4(span_0.scale[1]), vec4(span_0.bias[1])));
            decoded[local * ROW_STRIDE + 7u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[1][3])), vec4(span_0.scale[1]), vec4(span_0.bias[1])));
            decoded[local * ROW_STRIDE + 8u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[2][0])), vec4(span_0.scale[2]), vec4(span_0.bias[2])));
            decoded[local * ROW_STRIDE + 9u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[2][1])), vec4(span_0.scale[2]), vec4(span_0.bias[2])));
            decoded[local * ROW_STRIDE + 10u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[2][2])), vec4(span_0.scale[2]), vec4(span_0.bias[2])));
            decoded[local * ROW_STRIDE + 11u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[2][3])), vec4(span_0.scale[2]), vec4(span_0.bias[2])));
            decoded[local * ROW_STRIDE + 12u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[3][0])), vec4(span_0.scale[3]), vec4(span_0.bias[3])));
            decoded[local * ROW_STRIDE + 13u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[3][1])), vec4(span_0.scale[3]), vec4(span_0.bias[3])));
            decoded[local * ROW_STRIDE + 14u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[3][2])), vec4(span_0.scale[3]), vec4(span_0.bias[3])));
            decoded[local * ROW_STRIDE + 15u] = vec4<f16>(fma(vec4<f32>(unpack4xU8(span_0.bytes[3][3])), vec4(span_0.scale[3]), vec4(span_0.bias[3])));
        }
        workgroupBarrier();
        if first_row < THREADS {
            {
                let w_0 = coopLoadT<WeightTile>(&decoded[(first_row + 0u * SIDE) * ROW_STRIDE + 0u * SIDE_QUADS], ROW_STRIDE);
                let w_1 = coopLoadT<WeightTile>(&decoded[(first_row + 1u * SIDE) * ROW_STRIDE + 0u * SIDE_QUADS], ROW_STRIDE);
                let x_0 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 0u, span * (64u / SIDE) + 0u)], SIDE_QUADS);
                sums_0_0 = coopMultiplyAdd(w_0, x_0, sums_0_0);
                sums_1_0 = coopMultiplyAdd(w_1, x_0, sums_1_0);
                let x_1 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 1u, span * (64u / SIDE) + 0u)], SIDE_QUADS);
                sums_0_1 = coopMultiplyAdd(w_0, x_1, sums_0_1);
                sums_1_1 = coopMultiplyAdd(w_1, x_1, sums_1_1);
                let x_2 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 2u, span * (64u / SIDE) + 0u)], SIDE_QUADS);
                sums_0_2 = coopMultiplyAdd(w_0, x_2, sums_0_2);
                sums_1_2 = coopMultiplyAdd(w_1, x_2, sums_1_2);
                let x_3 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 3u, span * (64u / SIDE) + 0u)], SIDE_QUADS);
                sums_0_3 = coopMultiplyAdd(w_0, x_3, sums_0_3);
                sums_1_3 = coopMultiplyAdd(w_1, x_3, sums_1_3);
            }
            {
                let w_0 = coopLoadT<WeightTile>(&decoded[(first_row + 0u * SIDE) * ROW_STRIDE + 1u * SIDE_QUADS], ROW_STRIDE);
                let w_1 = coopLoadT<WeightTile>(&decoded[(first_row + 1u * SIDE) * ROW_STRIDE + 1u * SIDE_QUADS], ROW_STRIDE);
                let x_0 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 0u, span * (64u / SIDE) + 1u)], SIDE_QUADS);
                sums_0_0 = coopMultiplyAdd(w_0, x_0, sums_0_0);
                sums_1_0 = coopMultiplyAdd(w_1, x_0, sums_1_0);
                let x_1 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 1u, span * (64u / SIDE) + 1u)], SIDE_QUADS);
                sums_0_1 = coopMultiplyAdd(w_0, x_1, sums_0_1);
                sums_1_1 = coopMultiplyAdd(w_1, x_1, sums_1_1);
                let x_2 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 2u, span * (64u / SIDE) + 1u)], SIDE_QUADS);
                sums_0_2 = coopMultiplyAdd(w_0, x_2, sums_0_2);
                sums_1_2 = coopMultiplyAdd(w_1, x_2, sums_1_2);
                let x_3 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 3u, span * (64u / SIDE) + 1u)], SIDE_QUADS);
                sums_0_3 = coopMultiplyAdd(w_0, x_3, sums_0_3);
                sums_1_3 = coopMultiplyAdd(w_1, x_3, sums_1_3);
            }
            {
                let w_0 = coopLoadT<WeightTile>(&decoded[(first_row + 0u * SIDE) * ROW_STRIDE + 2u * SIDE_QUADS], ROW_STRIDE);
                let w_1 = coopLoadT<WeightTile>(&decoded[(first_row + 1u * SIDE) * ROW_STRIDE + 2u * SIDE_QUADS], ROW_STRIDE);
                let x_0 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 0u, span * (64u / SIDE) + 2u)], SIDE_QUADS);
                sums_0_0 = coopMultiplyAdd(w_0, x_0, sums_0_0);
                sums_1_0 = coopMultiplyAdd(w_1, x_0, sums_1_0);
                let x_1 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 1u, span * (64u / SIDE) + 2u)], SIDE_QUADS);
                sums_0_1 = coopMultiplyAdd(w_0, x_1, sums_0_1);
                sums_1_1 = coopMultiplyAdd(w_1, x_1, sums_1_1);
                let x_2 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 2u, span * (64u / SIDE) + 2u)], SIDE_QUADS);
                sums_0_2 = coopMultiplyAdd(w_0, x_2, sums_0_2);
                sums_1_2 = coopMultiplyAdd(w_1, x_2, sums_1_2);
                let x_3 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 3u, span * (64u / SIDE) + 2u)], SIDE_QUADS);
                sums_0_3 = coopMultiplyAdd(w_0, x_3, sums_0_3);
                sums_1_3 = coopMultiplyAdd(w_1, x_3, sums_1_3);
            }
            {
                let w_0 = coopLoadT<WeightTile>(&decoded[(first_row + 0u * SIDE) * ROW_STRIDE + 3u * SIDE_QUADS], ROW_STRIDE);
                let w_1 = coopLoadT<WeightTile>(&decoded[(first_row + 1u * SIDE) * ROW_STRIDE + 3u * SIDE_QUADS], ROW_STRIDE);
                let x_0 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 0u, span * (64u / SIDE) + 3u)], SIDE_QUADS);
                sums_0_0 = coopMultiplyAdd(w_0, x_0, sums_0_0);
                sums_1_0 = coopMultiplyAdd(w_1, x_0, sums_1_0);
                let x_1 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 1u, span * (64u / SIDE) + 3u)], SIDE_QUADS);
                sums_0_1 = coopMultiplyAdd(w_0, x_1, sums_0_1);
                sums_1_1 = coopMultiplyAdd(w_1, x_1, sums_1_1);
                let x_2 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 2u, span * (64u / SIDE) + 3u)], SIDE_QUADS);
                sums_0_2 = coopMultiplyAdd(w_0, x_2, sums_0_2);
                sums_1_2 = coopMultiplyAdd(w_1, x_2, sums_1_2);
                let x_3 = coopLoad<InputTile>(&input[half_tile_at(first_token / SIDE + 3u, span * (64u / SIDE) + 3u)], SIDE_QUADS);
                sums_0_3 = coopMultiplyAdd(w_0, x_3, sums_0_3);
                sums_1_3 = coopMultiplyAdd(w_1, x_3, sums_1_3);
            }
        }
        workgroupBarrier();
    }
    if first_row < THREADS {
        coopStore(sums_0_0, &products[first_row + 0u * SIDE], THREADS);
        coopStore(sums_1_0, &products[first_row + 1u * SIDE], THREADS);
    }
    workgroupBarrier();
    for (var i = local / LANES; i < SIDE; i += THREADS / LANES) {
        let token = first_token + 0u * SIDE + i;
        if output_row(token) != NO_ROW && group * LANES + lane == row {
            let scale = exp2(f32(input[half_quad_at(token, EXPONENT_QUAD)].x));
            finish_0(output_row(token), row, array(
                products[i * THREADS + 0u * LANES + lane] * scale,
            ));
        }
    }
    workgroupBarrier();
    if first_row < THREADS {
        coopStore(sums_0_1, &products[first_row + 0u * SIDE], THREADS);
        coopStore(sums_1_1, &products[first_row + 1u * SIDE], THREADS);
    }
    workgroupBarrier();
    for (var i = local / LANES; i < SIDE; i += THREADS / LANES) {
        let token = first_token + 1u * SIDE + i;
        if output_row(token) != NO_ROW && group * LANES + lane == row {
            let scale = exp2(f32(input[half_quad_at(token, EXPONENT_QUAD)].x));
            finish_0(output_row(token), row, array(
                products[i * THREADS + 0u * LANES + lane] * scale,
            ));
        }
    }
    workgroupBarrier();
    if first_row < THREADS {
        coopStore(sums_0_2, &products[first_row + 0u * SIDE], THREADS);
        coopStore(sums_1_2, &products[first_row + 1u * SIDE], THREADS);
    }
    workgroupBarrier();
    for (var i = local / LANES; i < SIDE; i += THREADS / LANES) {
        let token = first_token + 2u * SIDE + i;
        if output_row(token) != NO_ROW && group * LANES + lane == row {
            let scale = exp2(f32(input[half_quad_at(token, EXPONENT_QUAD)].x));
            finish_0(output_row(token), row, array(
                products[i * THREADS + 0u * LANES + lane] * scale,
            ));
        }
    }
    workgroupBarrier();
    if first_row < THREADS {
        coopStore(sums_0_3, &products[first_row + 0u * SIDE], THREADS);
        coopStore(sums_1_3, &products[first_row + 1u * SIDE], THREADS);
    }
    workgroupBarrier();
    for (var i = local / LANES; i < SIDE; i += THREADS / LANES) {
        let token = first_token + 3u * SIDE + i;
        if output_row(token) != NO_ROW && group * LANES + lane == row {
            let scale = exp2(f32(input[half_quad_at(token, EXPONENT_QUAD)].x));
            finish_0(output_row(token), row, array(
                products[i * THREADS + 0u * LANES + lane] * scale,
            ));
        }
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    if !open_expert(group.x * TOKENS) {
        return;
    }
    if group.y < 32u {
        part_0(group.y - 0u, group.x * TOKENS, local, subgroup);
    }
}
