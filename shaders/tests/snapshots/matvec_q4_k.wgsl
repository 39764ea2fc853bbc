const ITEM_QUADS = 4u;
const SPAN_STRIDE = 17u;
var<workgroup> staged: array<vec4<f32>, TOKENS * ROUND_SPANS * SPAN_STRIDE>;
var<workgroup> quarter_sums: array<f32, TOKENS * ROUND_ITEMS>;

fn stage_item(item: u32, x: array<vec4<f32>, ITEM_QUADS>) {
    staged[item * 4u + item / 4u + 0u] = x[0];
    staged[item * 4u + item / 4u + 1u] = x[1];
    staged[item * 4u + item / 4u + 2u] = x[2];
    staged[item * 4u + item / 4u + 3u] = x[3];
    let sum = x[0] + x[1] + x[2] + x[3];
    quarter_sums[item] = sum.x + sum.y + sum.z + sum.w;
}

fn unpack_halves(word: u32) -> vec2<f32> {
    let raised = (~((word & 0x7c007c00u) + 0x7c007c00u) >> 5u) & 0x04000400u;
    return unpack2x16float(word | raised) - unpack2x16float((word & 0x80008000u) | raised);
}

fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn first_dot(a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, a.x * b.x)));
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

@group(0) @binding(2) var<storage, read> input: array<vec4<f32>>;
const TOKENS = 1u;
const LANES = 64u;
const SLICES = 4u;
const SPANS = 4u;
const STREAMS = 1u;
const THREADS = LANES * SLICES;
const ROUND_SPANS = SLICES * SPANS;
const ROUND_ITEMS = ROUND_SPANS * 16u / ITEM_QUADS;
const ROUNDS = (ROW_SPANS + ROUND_SPANS - 1u) / ROUND_SPANS;
var<workgroup> products: array<f32, TOKENS * STREAMS * THREADS>;
var<workgroup> squares: array<f32, TOKENS * ROUND_ITEMS>;
const first_token = 0u;

fn token_count() -> u32 {
    return 1u;
}

fn stage(first_span: u32, local: u32) {
    for (var item = local; item < token_count() * ROUND_ITEMS; item += THREADS) {
        let token = 0u;
        let row = first_token + token;
        let first = first_span * 16u + (item - token * ROUND_ITEMS) * ITEM_QUADS;
        var x = array<vec4<f32>, ITEM_QUADS>();
        var square = select(squares[item], 0.0, first_span == 0u);
        if COLUMNS % (64u * ROUND_SPANS) == 0u || first < COLUMNS / 4u {
            x[0] = input[row * (COLUMNS / 4u) + first + 0u];
            x[1] = input[row * (COLUMNS / 4u) + first + 1u];
            x[2] = input[row * (COLUMNS / 4u) + first + 2u];
            x[3] = input[row * (COLUMNS / 4u) + first + 3u];
        }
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
    return 1.0;
}

fn part_0(group: u32, local: u32) {
    let lane = local % LANES;
    let slice = local / LANES;
    let row = min(group * LANES + lane, 4095u);
    var sums = array<array<f32, STREAMS>, TOKENS>();
    var run = slice;
    var loaded_0_0 = Loaded();
    var loaded_0_1 = Loaded();
    var loaded_0_2 = Loaded();
    var loaded_0_3 = Loaded();
    {
        let unit_0_0 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
        let index_0_0 = 0u;
        let head_0_0 = q4_k_head(unit_0_0);
        let stored_0_0 = q4_k_load(unit_0_0, index_0_0);
        loaded_0_0 = Loaded(head_0_0, stored_0_0);
    }
    {
        let unit_0_1 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
        let index_0_1 = 1u;
        let head_0_1 = q4_k_head(unit_0_1);
        let stored_0_1 = q4_k_load(unit_0_1, index_0_1);
        loaded_0_1 = Loaded(head_0_1, stored_0_1);
    }
    {
        let unit_0_2 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
        let index_0_2 = 2u;
        let head_0_2 = q4_k_head(unit_0_2);
        let stored_0_2 = q4_k_load(unit_0_2, index_0_2);
        loaded_0_2 = Loaded(head_0_2, stored_0_2);
    }
    {
        let unit_0_3 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
        let index_0_3 = 3u;
        let head_0_3 = q4_k_head(unit_0_3);
        let stored_0_3 = q4_k_load(unit_0_3, index_0_3);
        loaded_0_3 = Loaded(head_0_3, stored_0_3);
    }
    let rounds = select(ROUNDS, 0u, this_step.tokens == 0u);
    for (var round = 0u; round < rounds; round++) {
        stage(round * ROUND_SPANS, local);
        workgroupBarrier();
        if ROW_SPANS % ROUND_SPANS == 0u || run * SPANS < ROW_SPANS {
            let unit_0_0 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
            let index_0_0 = 0u;
            let head_0_0 = loaded_0_0.head;
            let stored_0_0 = loaded_0_0.stored;
            let span_0_0 = q4_k_span(head_0_0, stored_0_0, index_0_0);
            {
                let span = slice * SPANS + 0u;
                let w_0_0 = vec4<f32>(unpack4xU8(span_0_0.bytes[0][0]));
                let w_0_1 = vec4<f32>(unpack4xU8(span_0_0.bytes[0][1]));
                let w_0_2 = vec4<f32>(unpack4xU8(span_0_0.bytes[0][2]));
                let w_0_3 = vec4<f32>(unpack4xU8(span_0_0.bytes[0][3]));
                let w_0_4 = vec4<f32>(unpack4xU8(span_0_0.bytes[1][0]));
                let w_0_5 = vec4<f32>(unpack4xU8(span_0_0.bytes[1][1]));
                let w_0_6 = vec4<f32>(unpack4xU8(span_0_0.bytes[1][2]));
                let w_0_7 = vec4<f32>(unpack4xU8(span_0_0.bytes[1][3]));
                if true {
                    var dots: array<array<f32, STREAMS>, TOKENS>;
                    let x_0_0 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 0u];
                    dots[0][0] = first_dot(w_0_0, x_0_0);
                    let x_0_1 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 1u];
                    dots[0][0] = add_dot(dots[0][0], w_0_1, x_0_1);
                    let x_0_2 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 2u];
                    dots[0][0] = add_dot(dots[0][0], w_0_2, x_0_2);
                    let x_0_3 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 3u];
                    dots[0][0] = add_dot(dots[0][0], w_0_3, x_0_3);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 0u], span_0_0.bias[0], sums[0][0]);
                    let x_0_4 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 4u];
                    dots[0][0] = add_dot(dots[0][0], w_0_4, x_0_4);
                    let x_0_5 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 5u];
                    dots[0][0] = add_dot(dots[0][0], w_0_5, x_0_5);
                    let x_0_6 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 6u];
                    dots[0][0] = add_dot(dots[0][0], w_0_6, x_0_6);
                    let x_0_7 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 7u];
                    dots[0][0] = add_dot(dots[0][0], w_0_7, x_0_7);
                    sums[0][0] = fma(dots[0][0], span_0_0.scale[1], sums[0][0]);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 1u], span_0_0.bias[1], sums[0][0]);
                }
            }
            {
                let span = slice * SPANS + 0u;
                let w_0_0 = vec4<f32>(unpack4xU8(span_0_0.bytes[2][0]));
                let w_0_1 = vec4<f32>(unpack4xU8(span_0_0.bytes[2][1]));
                let w_0_2 = vec4<f32>(unpack4xU8(span_0_0.bytes[2][2]));
                let w_0_3 = vec4<f32>(unpack4xU8(span_0_0.bytes[2][3]));
                let w_0_4 = vec4<f32>(unpack4xU8(span_0_0.bytes[3][0]));
                let w_0_5 = vec4<f32>(unpack4xU8(span_0_0.bytes[3][1]));
                let w_0_6 = vec4<f32>(unpack4xU8(span_0_0.bytes[3][2]));
                let w_0_7 = vec4<f32>(unpack4xU8(span_0_0.bytes[3][3]));
                if true {
                    var dots: array<array<f32, STREAMS>, TOKENS>;
                    let x_0_0 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 8u];
                    dots[0][0] = first_dot(w_0_0, x_0_0);
                    let x_0_1 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 9u];
                    dots[0][0] = add_dot(dots[0][0], w_0_1, x_0_1);
                    let x_0_2 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 10u];
                    dots[0][0] = add_dot(dots[0][0], w_0_2, x_0_2);
                    let x_0_3 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 11u];
                    dots[0][0] = add_dot(dots[0][0], w_0_3, x_0_3);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 2u], span_0_0.bias[2], sums[0][0]);
                    let x_0_4 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 12u];
                    dots[0][0] = add_dot(dots[0][0], w_0_4, x_0_4);
                    let x_0_5 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 13u];
                    dots[0][0] = add_dot(dots[0][0], w_0_5, x_0_5);
                    let x_0_6 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 14u];
                    dots[0][0] = add_dot(dots[0][0], w_0_6, x_0_6);
                    let x_0_7 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 15u];
                    dots[0][0] = add_dot(dots[0][0], w_0_7, x_0_7);
                    sums[0][0] = fma(dots[0][0], span_0_0.scale[3], sums[0][0]);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 3u], span_0_0.bias[3], sums[0][0]);
                }
            }
            let unit_0_1 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
            let index_0_1 = 1u;
            let head_0_1 = loaded_0_1.head;
            let stored_0_1 = loaded_0_1.stored;
            let span_0_1 = q4_k_span(head_0_1, stored_0_1, index_0_1);
            {
                let span = slice * SPANS + 1u;
                let w_0_0 = vec4<f32>(unpack4xU8(span_0_1.bytes[0][0]));
                let w_0_1 = vec4<f32>(unpack4xU8(span_0_1.bytes[0][1]));
                let w_0_2 = vec4<f32>(unpack4xU8(span_0_1.bytes[0][2]));
                let w_0_3 = vec4<f32>(unpack4xU8(span_0_1.bytes[0][3]));
                let w_0_4 = vec4<f32>(unpack4xU8(span_0_1.bytes[1][0]));
                let w_0_5 = vec4<f32>(unpack4xU8(span_0_1.bytes[1][1]));
                let w_0_6 = vec4<f32>(unpack4xU8(span_0_1.bytes[1][2]));
                let w_0_7 = vec4<f32>(unpack4xU8(span_0_1.bytes[1][3]));
                if true {
                    var dots: array<array<f32, STREAMS>, TOKENS>;
                    let x_0_0 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 0u];
                    dots[0][0] = first_dot(w_0_0, x_0_0);
                    let x_0_1 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 1u];
                    dots[0][0] = add_dot(dots[0][0], w_0_1, x_0_1);
                    let x_0_2 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 2u];
                    dots[0][0] = add_dot(dots[0][0], w_0_2, x_0_2);
                    let x_0_3 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 3u];
                    dots[0][0] = add_dot(dots[0][0], w_0_3, x_0_3);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 0u], span_0_1.bias[0], sums[0][0]);
                    let x_0_4 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 4u];
                    dots[0][0] = add_dot(dots[0][0], w_0_4, x_0_4);
                    let x_0_5 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 5u];
                    dots[0][0] = add_dot(dots[0][0], w_0_5, x_0_5);
                    let x_0_6 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 6u];
                    dots[0][0] = add_dot(dots[0][0], w_0_6, x_0_6);
                    let x_0_7 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 7u];
                    dots[0][0] = add_dot(dots[0][0], w_0_7, x_0_7);
                    sums[0][0] = fma(dots[0][0], span_0_1.scale[1], sums[0][0]);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 1u], span_0_1.bias[1], sums[0][0]);
                }
            }
            {
                let span = slice * SPANS + 1u;
                let w_0_0 = vec4<f32>(unpack4xU8(span_0_1.bytes[2][0]));
                let w_0_1 = vec4<f32>(unpack4xU8(span_0_1.bytes[2][1]));
                let w_0_2 = vec4<f32>(unpack4xU8(span_0_1.bytes[2][2]));
                let w_0_3 = vec4<f32>(unpack4xU8(span_0_1.bytes[2][3]));
                let w_0_4 = vec4<f32>(unpack4xU8(span_0_1.bytes[3][0]));
                let w_0_5 = vec4<f32>(unpack4xU8(span_0_1.bytes[3][1]));
                let w_0_6 = vec4<f32>(unpack4xU8(span_0_1.bytes[3][2]));
                let w_0_7 = vec4<f32>(unpack4xU8(span_0_1.bytes[3][3]));
                if true {
                    var dots: array<array<f32, STREAMS>, TOKENS>;
                    let x_0_0 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 8u];
                    dots[0][0] = first_dot(w_0_0, x_0_0);
                    let x_0_1 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 9u];
                    dots[0][0] = add_dot(dots[0][0], w_0_1, x_0_1);
                    let x_0_2 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 10u];
                    dots[0][0] = add_dot(dots[0][0], w_0_2, x_0_2);
                    let x_0_3 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 11u];
                    dots[0][0] = add_dot(dots[0][0], w_0_3, x_0_3);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 2u], span_0_1.bias[2], sums[0][0]);
                    let x_0_4 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 12u];
                    dots[0][0] = add_dot(dots[0][0], w_0_4, x_0_4);
                    let x_0_5 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 13u];
                    dots[0][0] = add_dot(dots[0][0], w_0_5, x_0_5);
                    let x_0_6 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 14u];
                    dots[0][0] = add_dot(dots[0][0], w_0_6, x_0_6);
                    let x_0_7 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 15u];
                    dots[0][0] = add_dot(dots[0][0], w_0_7, x_0_7);
                    sums[0][0] = fma(dots[0][0], span_0_1.scale[3], sums[0][0]);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 3u], span_0_1.bias[3], sums[0][0]);
                }
            }
            let unit_0_2 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
            let index_0_2 = 2u;
            let head_0_2 = loaded_0_2.head;
            let stored_0_2 = loaded_0_2.stored;
            let span_0_2 = q4_k_span(head_0_2, stored_0_2, index_0_2);
            {
                let span = slice * SPANS + 2u;
                let w_0_0 = vec4<f32>(unpack4xU8(span_0_2.bytes[0][0]));
                let w_0_1 = vec4<f32>(unpack4xU8(span_0_2.bytes[0][1]));
                let w_0_2 = vec4<f32>(unpack4xU8(span_0_2.bytes[0][2]));
                let w_0_3 = vec4<f32>(unpack4xU8(span_0_2.bytes[0][3]));
                let w_0_4 = vec4<f32>(unpack4xU8(span_0_2.bytes[1][0]));
                let w_0_5 = vec4<f32>(unpack4xU8(span_0_2.bytes[1][1]));
                let w_0_6 = vec4<f32>(unpack4xU8(span_0_2.bytes[1][2]));
                let w_0_7 = vec4<f32>(unpack4xU8(span_0_2.bytes[1][3]));
                if true {
                    var dots: array<array<f32, STREAMS>, TOKENS>;
                    let x_0_0 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 0u];
                    dots[0][0] = first_dot(w_0_0, x_0_0);
                    let x_0_1 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 1u];
                    dots[0][0] = add_dot(dots[0][0], w_0_1, x_0_1);
                    let x_0_2 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 2u];
                    dots[0][0] = add_dot(dots[0][0], w_0_2, x_0_2);
                    let x_0_3 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 3u];
                    dots[0][0] = add_dot(dots[0][0], w_0_3, x_0_3);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 0u], span_0_2.bias[0], sums[0][0]);
                    let x_0_4 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 4u];
                    dots[0][0] = add_dot(dots[0][0], w_0_4, x_0_4);
                    let x_0_5 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 5u];
                    dots[0][0] = add_dot(dots[0][0], w_0_5, x_0_5);
                    let x_0_6 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 6u];
                    dots[0][0] = add_dot(dots[0][0], w_0_6, x_0_6);
                    let x_0_7 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 7u];
                    dots[0][0] = add_dot(dots[0][0], w_0_7, x_0_7);
                    sums[0][0] = fma(dots[0][0], span_0_2.scale[1], sums[0][0]);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 1u], span_0_2.bias[1], sums[0][0]);
                }
            }
            {
                let span = slice * SPANS + 2u;
                let w_0_0 = vec4<f32>(unpack4xU8(span_0_2.bytes[2][0]));
                let w_0_1 = vec4<f32>(unpack4xU8(span_0_2.bytes[2][1]));
                let w_0_2 = vec4<f32>(unpack4xU8(span_0_2.bytes[2][2]));
                let w_0_3 = vec4<f32>(unpack4xU8(span_0_2.bytes[2][3]));
                let w_0_4 = vec4<f32>(unpack4xU8(span_0_2.bytes[3][0]));
                let w_0_5 = vec4<f32>(unpack4xU8(span_0_2.bytes[3][1]));
                let w_0_6 = vec4<f32>(unpack4xU8(span_0_2.bytes[3][2]));
                let w_0_7 = vec4<f32>(unpack4xU8(span_0_2.bytes[3][3]));
                if true {
                    var dots: array<array<f32, STREAMS>, TOKENS>;
                    let x_0_0 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 8u];
                    dots[0][0] = first_dot(w_0_0, x_0_0);
                    let x_0_1 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 9u];
                    dots[0][0] = add_dot(dots[0][0], w_0_1, x_0_1);
                    let x_0_2 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 10u];
                    dots[0][0] = add_dot(dots[0][0], w_0_2, x_0_2);
                    let x_0_3 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 11u];
                    dots[0][0] = add_dot(dots[0][0], w_0_3, x_0_3);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 2u], span_0_2.bias[2], sums[0][0]);
                    let x_0_4 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 12u];
                    dots[0][0] = add_dot(dots[0][0], w_0_4, x_0_4);
                    let x_0_5 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 13u];
                    dots[0][0] = add_dot(dots[0][0], w_0_5, x_0_5);
                    let x_0_6 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 14u];
                    dots[0][0] = add_dot(dots[0][0], w_0_6, x_0_6);
                    let x_0_7 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 15u];
                    dots[0][0] = add_dot(dots[0][0], w_0_7, x_0_7);
                    sums[0][0] = fma(dots[0][0], span_0_2.scale[3], sums[0][0]);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 3u], span_0_2.bias[3], sums[0][0]);
                }
            }
            let unit_0_3 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
            let index_0_3 = 3u;
            let head_0_3 = loaded_0_3.head;
            let stored_0_3 = loaded_0_3.stored;
            let span_0_3 = q4_k_span(head_0_3, stored_0_3, index_0_3);
            {
                let span = slice * SPANS + 3u;
                let w_0_0 = vec4<f32>(unpack4xU8(span_0_3.bytes[0][0]));
                let w_0_1 = vec4<f32>(unpack4xU8(span_0_3.bytes[0][1]));
                let w_0_2 = vec4<f32>(unpack4xU8(span_0_3.bytes[0][2]));
                let w_0_3 = vec4<f32>(unpack4xU8(span_0_3.bytes[0][3]));
                let w_0_4 = vec4<f32>(unpack4xU8(span_0_3.bytes[1][0]));
                let w_0_5 = vec4<f32>(unpack4xU8(span_0_3.bytes[1][1]));
                let w_0_6 = vec4<f32>(unpack4xU8(span_0_3.bytes[1][2]));
                let w_0_7 = vec4<f32>(unpack4xU8(span_0_3.bytes[1][3]));
                if true {
                    var dots: array<array<f32, STREAMS>, TOKENS>;
                    let x_0_0 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 0u];
                    dots[0][0] = first_dot(w_0_0, x_0_0);
                    let x_0_1 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 1u];
                    dots[0][0] = add_dot(dots[0][0], w_0_1, x_0_1);
                    let x_0_2 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 2u];
                    dots[0][0] = add_dot(dots[0][0], w_0_2, x_0_2);
                    let x_0_3 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 3u];
                    dots[0][0] = add_dot(dots[0][0], w_0_3, x_0_3);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 0u], span_0_3.bias[0], sums[0][0]);
                    let x_0_4 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 4u];
                    dots[0][0] = add_dot(dots[0][0], w_0_4, x_0_4);
                    let x_0_5 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 5u];
                    dots[0][0] = add_dot(dots[0][0], w_0_5, x_0_5);
                    let x_0_6 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 6u];
                    dots[0][0] = add_dot(dots[0][0], w_0_6, x_0_6);
                    let x_0_7 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 7u];
                    dots[0][0] = add_dot(dots[0][0], w_0_7, x_0_7);
                    sums[0][0] = fma(dots[0][0], span_0_3.scale[1], sums[0][0]);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 1u], span_0_3.bias[1], sums[0][0]);
                }
            }
            {
                let span = slice * SPANS + 3u;
                let w_0_0 = vec4<f32>(unpack4xU8(span_0_3.bytes[2][0]));
                let w_0_1 = vec4<f32>(unpack4xU8(span_0_3.bytes[2][1]));
                let w_0_2 = vec4<f32>(unpack4xU8(span_0_3.bytes[2][2]));
                let w_0_3 = vec4<f32>(unpack4xU8(span_0_3.bytes[2][3]));
                let w_0_4 = vec4<f32>(unpack4xU8(span_0_3.bytes[3][0]));
                let w_0_5 = vec4<f32>(unpack4xU8(span_0_3.bytes[3][1]));
                let w_0_6 = vec4<f32>(unpack4xU8(span_0_3.bytes[3][2]));
                let w_0_7 = vec4<f32>(unpack4xU8(span_0_3.bytes[3][3]));
                if true {
                    var dots: array<array<f32, STREAMS>, TOKENS>;
                    let x_0_0 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 8u];
                    dots[0][0] = first_dot(w_0_0, x_0_0);
                    let x_0_1 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 9u];
                    dots[0][0] = add_dot(dots[0][0], w_0_1, x_0_1);
                    let x_0_2 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 10u];
                    dots[0][0] = add_dot(dots[0][0], w_0_2, x_0_2);
                    let x_0_3 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 11u];
                    dots[0][0] = add_dot(dots[0][0], w_0_3, x_0_3);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 2u], span_0_3.bias[2], sums[0][0]);
                    let x_0_4 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 12u];
                    dots[0][0] = add_dot(dots[0][0], w_0_4, x_0_4);
                    let x_0_5 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 13u];
                    dots[0][0] = add_dot(dots[0][0], w_0_5, x_0_5);
                    let x_0_6 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 14u];
                    dots[0][0] = add_dot(dots[0][0], w_0_6, x_0_6);
                    let x_0_7 = staged[(0u * ROUND_SPANS + span) * SPAN_STRIDE + 15u];
                    dots[0][0] = add_dot(dots[0][0], w_0_7, x_0_7);
                    sums[0][0] = fma(dots[0][0], span_0_3.scale[3], sums[0][0]);
                    sums[0][0] = fma(quarter_sums[0u * ROUND_ITEMS + span * 4u + 3u], span_0_3.bias[3], sums[0][0]);
                }
            }
        }
        run += SLICES;
        if round + 1u < rounds {
            {
                let unit_0_0 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
                let index_0_0 = 0u;
                let head_0_0 = q4_k_head(unit_0_0);
                let stored_0_0 = q4_k_load(unit_0_0, index_0_0);
                loaded_0_0 = Loaded(head_0_0, stored_0_0);
            }
            {
                let unit_0_1 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
                let index_0_1 = 1u;
                let head_0_1 = q4_k_head(unit_0_1);
                let stored_0_1 = q4_k_load(unit_0_1, index_0_1);
                loaded_0_1 = Loaded(head_0_1, stored_0_1);
            }
            {
                let unit_0_2 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
                let index_0_2 = 2u;
                let head_0_2 = q4_k_head(unit_0_2);
                let stored_0_2 = q4_k_load(unit_0_2, index_0_2);
                loaded_0_2 = Loaded(head_0_2, stored_0_2);
            }
            {
                let unit_0_3 = locate(0u, 16u, 144u, expert_row + row, min(run * 1u + 0u, 15u));
                let index_0_3 = 3u;
                let head_0_3 = q4_k_head(unit_0_3);
                let stored_0_3 = q4_k_load(unit_0_3, index_0_3);
                loaded_0_3 = Loaded(head_0_3, stored_0_3);
            }
            workgroupBarrier();
        }
    }
    products[(0u * STREAMS + 0u) * THREADS + local] = sums[0][0];
    workgroupBarrier();
    for (var token = slice; token < token_count(); token += SLICES) {
        let scale = norm_scale(token);
        if group * LANES + lane == row {
            let to = first_token + token;
            finish_0(to, row, addend_0(to, row), array(
                product(token, 0u, lane) * scale,
            ));
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let row_group = group.x;
    if row_group < 64u {
        part_0(row_group - 0u, local);
    }
}
