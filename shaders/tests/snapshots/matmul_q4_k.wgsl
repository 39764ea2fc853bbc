enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);
const TILE_HEIGHT = 16u;
alias LeftTile = coop_mat16x16<f16, A>;
alias RightTile = coop_mat16x16<f16, B>;
alias SumTile = coop_mat16x16<f32, C>;

fn unpack_halves(word: u32) -> vec2<f32> {
    let raised = (~((word & 0x7c007c00u) + 0x7c007c00u) >> 5u) & 0x04000400u;
    return unpack2x16float(word | raised) - unpack2x16float((word & 0x80008000u) | raised);
}

@group(0) @binding(0) var<storage, read> weights: array<vec4<u32>>;
const TILE_ROWS = 32u;
struct Unit { at: u32, lane: u32 }
alias Stored = array<vec4<u32>, 4>;
struct Loaded { head: vec4<u32>, stored: Stored }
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

fn high_nibbles(words: vec4<u32>) -> vec4<u32> {
    return (words >> vec4(4u)) & vec4(0x0f0f0f0fu);
}

fn nibble_span(a: vec4<u32>, b: vec4<u32>, scale: vec2<f32>, bias: vec2<f32>) -> Span {
    return Span(array(low_nibbles(a), low_nibbles(b), high_nibbles(a), high_nibbles(b)), scale.xxyy, bias.xxyy);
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

fn addend_0(token: u32, row: u32) -> f32 {
    if token != NO_ROW {
        return output[token * 4096u + 0u + row];
    }
    return 0.0;
}

fn finish_0(token: u32, row: u32, addend: f32, products: array<f32, 1>) {
    var value_0 = products[0];
    let at = token * 4096u + 0u + row;
    output[at] = addend + value_0;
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

struct HalfFactors { middle: f16, scale: f16, bias: f16 }

fn half_factors(scale: f32, bias: f32, middle: f32) -> HalfFactors {
    return HalfFactors(f16(9.0 + middle / 128.0), f16(scale * 128.0), f16(fma(middle, scale, bias)));
}

fn half_quad(signed_bytes: u32, factors: HalfFactors) -> vec4<f16> {
    let pairs = (vec2(signed_bytes, signed_bytes >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x48804880u);
    return fma(bitcast<vec4<f16>>(pairs) - factors.middle, vec4(factors.scale), vec4(factors.bias));
}

@group(0) @binding(2) var<storage, read> input: array<vec4<f16>>;
const THREADS = 256u;
const STAGERS = 128u;
const TOKENS = 128u;
const ROWS = 128u;
const LANES = 128u;
const SLICES = 1u;
const SLOTS = SLICES * ROWS;
const SHARE_ROWS = 64u;
const SHARE_TOKENS = 32u;
const ROUNDS = (ROW_SPANS + SLICES - 1u) / SLICES;
const SPAN_STRIDE = 18u;
const PRODUCT_STRIDE = SLOTS + 4u;
var<workgroup> decoded: array<vec4<f16>, SLOTS * SPAN_STRIDE>;
var<workgroup> staged: array<vec4<f16>, TOKENS * SPAN_STRIDE>;
var<workgroup> products: array<f32, SIDE * PRODUCT_STRIDE>;

fn pair_of(pair: u32) -> vec2<u32> {
    let token = pair / (8u * SIDE) * SIDE + pair / (SIDE_QUADS / 2u) % SIDE;
    return vec2(token, pair % (8u * SIDE) / (SIDE * SIDE_QUADS / 2u) * SIDE_QUADS + pair % (SIDE_QUADS / 2u) * 2u);
}

fn product(token: u32, row: u32) -> f32 {
    var sum = products[token * PRODUCT_STRIDE + row];
    return sum;
}

fn load_0(stream: u32, row: u32, span: u32) -> Loaded {
    if true {
        let unit_0 = locate(0u, 16u, 144u, expert_row + row, span / 4u);
        let index_0 = span % 4u;
        let head_0 = q4_k_head(unit_0);
        let stored_0 = q4_k_load(unit_0, index_0);
        return Loaded(head_0, stored_0);
    }
    return Loaded();
}

fn decode_0(stream: u32, row: u32, span: u32, loaded: Loaded, to: u32) {
    if true {
        let span_0 = q4_k_span(loaded.head, loaded.stored, span % 4u);
        let factors_0 = half_factors(span_0.scale[0], span_0.bias[0], 8.0);
        let factors_1 = half_factors(span_0.scale[1], span_0.bias[1], 8.0);
        let factors_2 = half_factors(span_0.scale[2], span_0.bias[2], 8.0);
        let factors_3 = half_factors(span_0.scale[3], span_0.bias[3], 8.0);
        decoded[to + 0u] = half_quad(span_0.bytes[0][0], factors_0);
        decoded[to + 1u] = half_quad(span_0.bytes[0][1], factors_0);
        decoded[to + 2u] = half_quad(span_0.bytes[0][2], factors_0);
        decoded[to + 3u] = half_quad(span_0.bytes[0][3], factors_0);
        decoded[to + 4u] = half_quad(span_0.bytes[1][0], factors_1);
        decoded[to + 5u] = half_quad(span_0.bytes[1][1], factors_1);
        decoded[to + 6u] = half_quad(span_0.bytes[1][2], factors_1);
        decoded[to + 7u] = half_quad(span_0.bytes[1][3], factors_1);
        decoded[to + 8u] = half_quad(span_0.bytes[2][0], factors_2);
        decoded[to + 9u] = half_quad(span_0.bytes[2][1], factors_2);
        decoded[to + 10u] = half_quad(span_0.bytes[2][2], factors_2);
        decoded[to + 11u] = half_quad(span_0.bytes[2][3], factors_2);
        decoded[to + 12u] = half_quad(span_0.bytes[3][0], factors_3);
        decoded[to + 13u] = half_quad(span_0.bytes[3][1], factors_3);
        decoded[to + 14u] = half_quad(span_0.bytes[3][2], factors_3);
        decoded[to + 15u] = half_quad(span_0.bytes[3][3], factors_3);
    }
}

fn part_0(group: u32, first_token: u32, local: u32, subgroup: u32) {
    let lane = local % LANES;
    let row = min(group * LANES + lane, 4095u);
    let stream = local % ROWS / LANES;
    let slice = local / ROWS % SLICES;
    let decodes = THREADS == SLOTS || local < SLOTS;
    let stages = local >= THREADS - STAGERS;
    let first_pair = pair_of(local % STAGERS);
    let first_slot = subgroup % (SLOTS / SHARE_ROWS) * SHARE_ROWS;
    let share = subgroup / (SLOTS / SHARE_ROWS);
    let share_token = first_token + share * SHARE_TOKENS;
    let multiplies = share < TOKENS / SHARE_TOKENS && (share == 0u || output_row(share_token) != NO_ROW);
    var sums_0_0 = SumTile();
    var sums_0_1 = SumTile();
    var sums_1_0 = SumTile();
    var sums_1_1 = SumTile();
    var sums_2_0 = SumTile();
    var sums_2_1 = SumTile();
    var sums_3_0 = SumTile();
    var sums_3_1 = SumTile();
    var loaded = Loaded();
    if decodes {
        loaded = load_0(stream, row, min(slice, ROW_SPANS - 1u));
    }
    var pair_0 = array<vec4<f16>, 2>();
    var pair_1 = array<vec4<f16>, 2>();
    var pair_2 = array<vec4<f16>, 2>();
    var pair_3 = array<vec4<f16>, 2>();
    var pair_4 = array<vec4<f16>, 2>();
    var pair_5 = array<vec4<f16>, 2>();
    var pair_6 = array<vec4<f16>, 2>();
    var pair_7 = array<vec4<f16>, 2>();
    if stages {
        let from_0 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(0u * STAGERS / (8u * SIDE), 0u * (64u / SIDE));
        pair_0 = array(input[from_0], input[from_0 + 1u]);
        let from_1 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(1u * STAGERS / (8u * SIDE), 0u * (64u / SIDE));
        pair_1 = array(input[from_1], input[from_1 + 1u]);
        let from_2 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(2u * STAGERS / (8u * SIDE), 0u * (64u / SIDE));
        pair_2 = array(input[from_2], input[from_2 + 1u]);
        let from_3 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(3u * STAGERS / (8u * SIDE), 0u * (64u / SIDE));
        pair_3 = array(input[from_3], input[from_3 + 1u]);
        let from_4 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(4u * STAGERS / (8u * SIDE), 0u * (64u / SIDE));
        pair_4 = array(input[from_4], input[from_4 + 1u]);
        let from_5 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(5u * STAGERS / (8u * SIDE), 0u * (64u / SIDE));
        pair_5 = array(input[from_5], input[from_5 + 1u]);
        let from_6 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(6u * STAGERS / (8u * SIDE), 0u * (64u / SIDE));
        pair_6 = array(input[from_6], input[from_6 + 1u]);
        let from_7 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(7u * STAGERS / (8u * SIDE), 0u * (64u / SIDE));
        pair_7 = array(input[from_7], input[from_7 + 1u]);
    }
    for (var round = 0u; round < ROUNDS; round++) {
        if decodes {
            let span = min(round * SLICES + slice, ROW_SPANS - 1u);
            decode_0(stream, row, span, loaded, local * SPAN_STRIDE);
            loaded = load_0(stream, row, min(span + SLICES, ROW_SPANS - 1u));
        }
        if stages {
            staged[(first_pair.x + 0u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 0u] = pair_0[0];
            staged[(first_pair.x + 0u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 1u] = pair_0[1];
            staged[(first_pair.x + 1u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 0u] = pair_1[0];
            staged[(first_pair.x + 1u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 1u] = pair_1[1];
            staged[(first_pair.x + 2u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 0u] = pair_2[0];
            staged[(first_pair.x + 2u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 1u] = pair_2[1];
            staged[(first_pair.x + 3u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 0u] = pair_3[0];
            staged[(first_pair.x + 3u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 1u] = pair_3[1];
            staged[(first_pair.x + 4u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 0u] = pair_4[0];
            staged[(first_pair.x + 4u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 1u] = pair_4[1];
            staged[(first_pair.x + 5u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 0u] = pair_5[0];
            staged[(first_pair.x + 5u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 1u] = pair_5[1];
            staged[(first_pair.x + 6u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 0u] = pair_6[0];
            staged[(first_pair.x + 6u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 1u] = pair_6[1];
            staged[(first_pair.x + 7u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 0u] = pair_7[0];
            staged[(first_pair.x + 7u * STAGERS / 8u) * SPAN_STRIDE + first_pair.y + 1u] = pair_7[1];
            let from_0 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(0u * STAGERS / (8u * SIDE), min(round + 1u, ROUNDS - 1u) * (64u / SIDE));
            pair_0 = array(input[from_0], input[from_0 + 1u]);
            let from_1 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(1u * STAGERS / (8u * SIDE), min(round + 1u, ROUNDS - 1u) * (64u / SIDE));
            pair_1 = array(input[from_1], input[from_1 + 1u]);
            let from_2 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(2u * STAGERS / (8u * SIDE), min(round + 1u, ROUNDS - 1u) * (64u / SIDE));
            pair_2 = array(input[from_2], input[from_2 + 1u]);
            let from_3 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(3u * STAGERS / (8u * SIDE), min(round + 1u, ROUNDS - 1u) * (64u / SIDE));
            pair_3 = array(input[from_3], input[from_3 + 1u]);
            let from_4 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(4u * STAGERS / (8u * SIDE), min(round + 1u, ROUNDS - 1u) * (64u / SIDE));
            pair_4 = array(input[from_4], input[from_4 + 1u]);
            let from_5 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(5u * STAGERS / (8u * SIDE), min(round + 1u, ROUNDS - 1u) * (64u / SIDE));
            pair_5 = array(input[from_5], input[from_5 + 1u]);
            let from_6 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(6u * STAGERS / (8u * SIDE), min(round + 1u, ROUNDS - 1u) * (64u / SIDE));
            pair_6 = array(input[from_6], input[from_6 + 1u]);
            let from_7 = half_quad_at(first_token + first_pair.x, first_pair.y) + half_tile_at(7u * STAGERS / (8u * SIDE), min(round + 1u, ROUNDS - 1u) * (64u / SIDE));
            pair_7 = array(input[from_7], input[from_7 + 1u]);
        }
        workgroupBarrier();
        let span = round * SLICES + first_slot / ROWS % SLICES;
        if multiplies && (ROW_SPANS % SLICES == 0u || span < ROW_SPANS) {
            {
                let w_0 = coopLoadT<LeftTile>(&decoded[(first_slot + 0u * TILE_HEIGHT) * SPAN_STRIDE + 0u * SIDE_QUADS], SPAN_STRIDE);
                let w_1 = coopLoadT<LeftTile>(&decoded[(first_slot + 1u * TILE_HEIGHT) * SPAN_STRIDE + 0u * SIDE_QUADS], SPAN_STRIDE);
                let w_2 = coopLoadT<LeftTile>(&decoded[(first_slot + 2u * TILE_HEIGHT) * SPAN_STRIDE + 0u * SIDE_QUADS], SPAN_STRIDE);
                let w_3 = coopLoadT<LeftTile>(&decoded[(first_slot + 3u * TILE_HEIGHT) * SPAN_STRIDE + 0u * SIDE_QUADS], SPAN_STRIDE);
                let x_0 = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + 0u * SIDE) * SPAN_STRIDE + 0u * SIDE_QUADS], SPAN_STRIDE);
                sums_0_0 = coopMultiplyAdd(w_0, x_0, sums_0_0);
                sums_1_0 = coopMultiplyAdd(w_1, x_0, sums_1_0);
                sums_2_0 = coopMultiplyAdd(w_2, x_0, sums_2_0);
                sums_3_0 = coopMultiplyAdd(w_3, x_0, sums_3_0);
                let x_1 = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + 1u * SIDE) * SPAN_STRIDE + 0u * SIDE_QUADS], SPAN_STRIDE);
                sums_0_1 = coopMultiplyAdd(w_0, x_1, sums_0_1);
                sums_1_1 = coopMultiplyAdd(w_1, x_1, sums_1_1);
                sums_2_1 = coopMultiplyAdd(w_2, x_1, sums_2_1);
                sums_3_1 = coopMultiplyAdd(w_3, x_1, sums_3_1);
            }
            {
                let w_0 = coopLoadT<LeftTile>(&decoded[(first_slot + 0u * TILE_HEIGHT) * SPAN_STRIDE + 1u * SIDE_QUADS], SPAN_STRIDE);
                let w_1 = coopLoadT<LeftTile>(&decoded[(first_slot + 1u * TILE_HEIGHT) * SPAN_STRIDE + 1u * SIDE_QUADS], SPAN_STRIDE);
                let w_2 = coopLoadT<LeftTile>(&decoded[(first_slot + 2u * TILE_HEIGHT) * SPAN_STRIDE + 1u * SIDE_QUADS], SPAN_STRIDE);
                let w_3 = coopLoadT<LeftTile>(&decoded[(first_slot + 3u * TILE_HEIGHT) * SPAN_STRIDE + 1u * SIDE_QUADS], SPAN_STRIDE);
                let x_0 = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + 0u * SIDE) * SPAN_STRIDE + 1u * SIDE_QUADS], SPAN_STRIDE);
                sums_0_0 = coopMultiplyAdd(w_0, x_0, sums_0_0);
                sums_1_0 = coopMultiplyAdd(w_1, x_0, sums_1_0);
                sums_2_0 = coopMultiplyAdd(w_2, x_0, sums_2_0);
                sums_3_0 = coopMultiplyAdd(w_3, x_0, sums_3_0);
                let x_1 = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + 1u * SIDE) * SPAN_STRIDE + 1u * SIDE_QUADS], SPAN_STRIDE);
                sums_0_1 = coopMultiplyAdd(w_0, x_1, sums_0_1);
                sums_1_1 = coopMultiplyAdd(w_1, x_1, sums_1_1);
                sums_2_1 = coopMultiplyAdd(w_2, x_1, sums_2_1);
                sums_3_1 = coopMultiplyAdd(w_3, x_1, sums_3_1);
            }
            {
                let w_0 = coopLoadT<LeftTile>(&decoded[(first_slot + 0u * TILE_HEIGHT) * SPAN_STRIDE + 2u * SIDE_QUADS], SPAN_STRIDE);
                let w_1 = coopLoadT<LeftTile>(&decoded[(first_slot + 1u * TILE_HEIGHT) * SPAN_STRIDE + 2u * SIDE_QUADS], SPAN_STRIDE);
                let w_2 = coopLoadT<LeftTile>(&decoded[(first_slot + 2u * TILE_HEIGHT) * SPAN_STRIDE + 2u * SIDE_QUADS], SPAN_STRIDE);
                let w_3 = coopLoadT<LeftTile>(&decoded[(first_slot + 3u * TILE_HEIGHT) * SPAN_STRIDE + 2u * SIDE_QUADS], SPAN_STRIDE);
                let x_0 = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + 0u * SIDE) * SPAN_STRIDE + 2u * SIDE_QUADS], SPAN_STRIDE);
                sums_0_0 = coopMultiplyAdd(w_0, x_0, sums_0_0);
                sums_1_0 = coopMultiplyAdd(w_1, x_0, sums_1_0);
                sums_2_0 = coopMultiplyAdd(w_2, x_0, sums_2_0);
                sums_3_0 = coopMultiplyAdd(w_3, x_0, sums_3_0);
                let x_1 = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + 1u * SIDE) * SPAN_STRIDE + 2u * SIDE_QUADS], SPAN_STRIDE);
                sums_0_1 = coopMultiplyAdd(w_0, x_1, sums_0_1);
                sums_1_1 = coopMultiplyAdd(w_1, x_1, sums_1_1);
                sums_2_1 = coopMultiplyAdd(w_2, x_1, sums_2_1);
                sums_3_1 = coopMultiplyAdd(w_3, x_1, sums_3_1);
            }
            {
                let w_0 = coopLoadT<LeftTile>(&decoded[(first_slot + 0u * TILE_HEIGHT) * SPAN_STRIDE + 3u * SIDE_QUADS], SPAN_STRIDE);
                let w_1 = coopLoadT<LeftTile>(&decoded[(first_slot + 1u * TILE_HEIGHT) * SPAN_STRIDE + 3u * SIDE_QUADS], SPAN_STRIDE);
                let w_2 = coopLoadT<LeftTile>(&decoded[(first_slot + 2u * TILE_HEIGHT) * SPAN_STRIDE + 3u * SIDE_QUADS], SPAN_STRIDE);
                let w_3 = coopLoadT<LeftTile>(&decoded[(first_slot + 3u * TILE_HEIGHT) * SPAN_STRIDE + 3u * SIDE_QUADS], SPAN_STRIDE);
                let x_0 = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + 0u * SIDE) * SPAN_STRIDE + 3u * SIDE_QUADS], SPAN_STRIDE);
                sums_0_0 = coopMultiplyAdd(w_0, x_0, sums_0_0);
                sums_1_0 = coopMultiplyAdd(w_1, x_0, sums_1_0);
                sums_2_0 = coopMultiplyAdd(w_2, x_0, sums_2_0);
                sums_3_0 = coopMultiplyAdd(w_3, x_0, sums_3_0);
                let x_1 = coopLoad<RightTile>(&staged[(share * SHARE_TOKENS + 1u * SIDE) * SPAN_STRIDE + 3u * SIDE_QUADS], SPAN_STRIDE);
                sums_0_1 = coopMultiplyAdd(w_0, x_1, sums_0_1);
                sums_1_1 = coopMultiplyAdd(w_1, x_1, sums_1_1);
                sums_2_1 = coopMultiplyAdd(w_2, x_1, sums_2_1);
                sums_3_1 = coopMultiplyAdd(w_3, x_1, sums_3_1);
            }
        }
        workgroupBarrier();
    }
    for (var turn = 0u; turn < TOKENS / SIDE; turn++) {
        let token_0 = min(local / LANES + 0u * (THREADS / LANES), SIDE - 1u);
        let to_0 = output_row(first_token + turn * SIDE + token_0);
        let stores_0 = to_0 != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_0 = input[half_quad_at(first_token + turn * SIDE + token_0, EXPONENT_QUAD)].x;
        let addend_of_0 = addend_0(select(NO_ROW, to_0, stores_0), row);
        let token_1 = min(local / LANES + 1u * (THREADS / LANES), SIDE - 1u);
        let to_1 = output_row(first_token + turn * SIDE + token_1);
        let stores_1 = to_1 != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_1 = input[half_quad_at(first_token + turn * SIDE + token_1, EXPONENT_QUAD)].x;
        let addend_of_1 = addend_0(select(NO_ROW, to_1, stores_1), row);
        let token_2 = min(local / LANES + 2u * (THREADS / LANES), SIDE - 1u);
        let to_2 = output_row(first_token + turn * SIDE + token_2);
        let stores_2 = to_2 != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_2 = input[half_quad_at(first_token + turn * SIDE + token_2, EXPONENT_QUAD)].x;
        let addend_of_2 = addend_0(select(NO_ROW, to_2, stores_2), row);
        let token_3 = min(local / LANES + 3u * (THREADS / LANES), SIDE - 1u);
        let to_3 = output_row(first_token + turn * SIDE + token_3);
        let stores_3 = to_3 != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_3 = input[half_quad_at(first_token + turn * SIDE + token_3, EXPONENT_QUAD)].x;
        let addend_of_3 = addend_0(select(NO_ROW, to_3, stores_3), row);
        let token_4 = min(local / LANES + 4u * (THREADS / LANES), SIDE - 1u);
        let to_4 = output_row(first_token + turn * SIDE + token_4);
        let stores_4 = to_4 != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_4 = input[half_quad_at(first_token + turn * SIDE + token_4, EXPONENT_QUAD)].x;
        let addend_of_4 = addend_0(select(NO_ROW, to_4, stores_4), row);
        let token_5 = min(local / LANES + 5u * (THREADS / LANES), SIDE - 1u);
        let to_5 = output_row(first_token + turn * SIDE + token_5);
        let stores_5 = to_5 != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_5 = input[half_quad_at(first_token + turn * SIDE + token_5, EXPONENT_QUAD)].x;
        let addend_of_5 = addend_0(select(NO_ROW, to_5, stores_5), row);
        let token_6 = min(local / LANES + 6u * (THREADS / LANES), SIDE - 1u);
        let to_6 = output_row(first_token + turn * SIDE + token_6);
        let stores_6 = to_6 != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_6 = input[half_quad_at(first_token + turn * SIDE + token_6, EXPONENT_QUAD)].x;
        let addend_of_6 = addend_0(select(NO_ROW, to_6, stores_6), row);
        let token_7 = min(local / LANES + 7u * (THREADS / LANES), SIDE - 1u);
        let to_7 = output_row(first_token + turn * SIDE + token_7);
        let stores_7 = to_7 != NO_ROW && group * LANES + lane == row && local < SIDE * LANES;
        let exponent_7 = input[half_quad_at(first_token + turn * SIDE + token_7, EXPONENT_QUAD)].x;
        let addend_of_7 = addend_0(select(NO_ROW, to_7, stores_7), row);
        if share == turn / (SHARE_TOKENS / SIDE) {
            if turn % (SHARE_TOKENS / SIDE) == 0u {
                coopStore(sums_0_0, &products[first_slot + 0u * TILE_HEIGHT], PRODUCT_STRIDE);
                coopStore(sums_1_0, &products[first_slot + 1u * TILE_HEIGHT], PRODUCT_STRIDE);
                coopStore(sums_2_0, &products[first_slot + 2u * TILE_HEIGHT], PRODUCT_STRIDE);
                coopStore(sums_3_0, &products[first_slot + 3u * TILE_HEIGHT], PRODUCT_STRIDE);
            }
            if turn % (SHARE_TOKENS / SIDE) == 1u {
                coopStore(sums_0_1, &products[first_slot + 0u * TILE_HEIGHT], PRODUCT_STRIDE);
                coopStore(sums_1_1, &products[first_slot + 1u * TILE_HEIGHT], PRODUCT_STRIDE);
                coopStore(sums_2_1, &products[first_slot + 2u * TILE_HEIGHT], PRODUCT_STRIDE);
                coopStore(sums_3_1, &products[first_slot + 3u * TILE_HEIGHT], PRODUCT_STRIDE);
            }
        }
        workgroupBarrier();
        if stores_0 {
            let scale = exp2(f32(exponent_0));
            finish_0(to_0, row, addend_of_0, array(
                product(token_0, 0u * LANES + lane) * scale,
            ));
        }
        if stores_1 {
            let scale = exp2(f32(exponent_1));
            finish_0(to_1, row, addend_of_1, array(
                product(token_1, 0u * LANES + lane) * scale,
            ));
        }
        if stores_2 {
            let scale = exp2(f32(exponent_2));
            finish_0(to_2, row, addend_of_2, array(
                product(token_2, 0u * LANES + lane) * scale,
            ));
        }
        if stores_3 {
            let scale = exp2(f32(exponent_3));
            finish_0(to_3, row, addend_of_3, array(
                product(token_3, 0u * LANES + lane) * scale,
            ));
        }
        if stores_4 {
            let scale = exp2(f32(exponent_4));
            finish_0(to_4, row, addend_of_4, array(
                product(token_4, 0u * LANES + lane) * scale,
            ));
        }
        if stores_5 {
            let scale = exp2(f32(exponent_5));
            finish_0(to_5, row, addend_of_5, array(
                product(token_5, 0u * LANES + lane) * scale,
            ));
        }
        if stores_6 {
            let scale = exp2(f32(exponent_6));
            finish_0(to_6, row, addend_of_6, array(
                product(token_6, 0u * LANES + lane) * scale,
            ));
        }
        if stores_7 {
            let scale = exp2(f32(exponent_7));
            finish_0(to_7, row, addend_of_7, array(
                product(token_7, 0u * LANES + lane) * scale,
            ));
        }
        workgroupBarrier();
    }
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
