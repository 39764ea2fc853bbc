// Gated DeltaNet, whole: the convolution, the norms, the recurrence and the gate, for any number of tokens.
//
// A workgroup holds one value head's state in registers from its first token to its last: a lane has four value
// dimensions of ROWS key dimensions. All that does not depend on the state is done for CHUNK tokens at once.
// Grid: (value heads).

#include "common/vectors.wgsl"
#include "common/activations.wgsl"
#include "common/sequence.wgsl"

@group(0) @binding(1) var<storage, read> projected: array<vec4<f32>>;
// The output is [tokens, value heads, SIZE].
@group(0) @binding(2) var<storage, read_write> output: array<vec4<f32>>;
// The state has two banks. Each holds the convolution's last three inputs, and then
// [value head][key dimension][value dimension], so that neighbouring lanes load neighbouring quads.
@group(1) @binding(1) var<storage, read_write> state: array<vec4<f32>>;

const SIZE = {{ size }}u;
const QUADS = SIZE / 4u;
const ROWS = {{ rows }}u;
const SLICES = SIZE / ROWS;
const THREADS = SLICES * QUADS;
const CHUNK = {{ chunk }}u;
const KEY_HEADS = {{ key_heads }}u;
const VALUE_HEADS = {{ value_heads }}u;
const CHANNEL_QUADS = (2u * KEY_HEADS + VALUE_HEADS) * QUADS;
const BANK_QUADS = 3u * CHANNEL_QUADS + VALUE_HEADS * SIZE * QUADS;
const PROJECTED_QUADS = {{ width }}u / 4u;

// The convolution's results are [token][query, key, value][quad]. A token's result takes the place of its value.
var<workgroup> mixed: array<vec4<f32>, CHUNK * 3u * QUADS>;
// Each token has four factors: the query's scale, the key's scale, the decay and beta.
var<workgroup> factors: array<f32, CHUNK * 4u>;
// These hold each lane's share of the state's product with the key, and with the query.
var<workgroup> recalled: array<vec4<f32>, THREADS>;
var<workgroup> answered: array<vec4<f32>, THREADS>;

// The channels of a head's query (part 0), key (1) or value (2).
fn channel(head: u32, part: u32, quad: u32) -> u32 {
    let key_head = {{ "head % KEY_HEADS" if tiled else "head / (VALUE_HEADS / KEY_HEADS)" }};
    return (part * KEY_HEADS + select(key_head, head, part == 2u)) * QUADS + quad;
}

// Gives the convolution's input. Time 3 is the step's first token, and earlier times come from the state.
fn input(time: u32, channels: u32) -> vec4<f32> {
    if time >= 3u {
        return projected[(sequence.first_row + time - 3u) * PROJECTED_QUADS + {{ mixed }}u / 4u + channels];
    }
    return select(state[sequence.bank * BANK_QUADS + time * CHANNEL_QUADS + channels], vec4(0.0), sequence.position == 0u);
}

fn convolved(token: u32, channels: u32) -> vec4<f32> {
    let x_0 = input(token + 0u, channels);
    let x_1 = input(token + 1u, channels);
    let x_2 = input(token + 2u, channels);
    let x_3 = input(token + 3u, channels);
    let sums = vec4(
        #for i in range(4)
        dot(vector_quad({{ taps_at }}u, channels * 4u + {{ i }}u), vec4(x_0[{{ i }}], x_1[{{ i }}], x_2[{{ i }}], x_3[{{ i }}])),
        #endfor
    );
    return sums * sigmoid(sums);
}

fn square(token: u32, part: u32) -> f32 {
    var sums = vec4(0.0);
    for (var quad = 0u; quad < QUADS; quad++) {
        let x = mixed[(token * 3u + part) * QUADS + quad];
        sums = fma(x, x, sums);
    }
    return dot(sums, vec4(1.0));
}

fn head_number(token: u32, column: u32, head: u32) -> f32 {
    let at = (sequence.first_row + token) * (PROJECTED_QUADS * 4u) + column + head;
    return projected[at / 4u][at % 4u];
}

// A GPU's log is inaccurate near 1, so a series takes its place there.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.015625);
}

fn factor(first: u32, token: u32, head: u32, which: u32) -> f32 {
    if which < 2u {
        return inverseSqrt((square(token, which) + {{ norm.epsilon }}) * select(1.0, f32(SIZE), which == 0u));
    }
    if which == 2u {
        let alpha = head_number(first + token, {{ alpha }}u, head) + vector_value({{ alpha_bias_at }}u, head);
        return exp(vector_value({{ decay_at }}u, head) * softplus(alpha));
    }
    return sigmoid(vec4(head_number(first + token, {{ beta }}u, head))).x;
}

// Adds up the eight slices' shares of a product, for this lane's quad.
#macro sum_of_slices(shares)
{% for i in range(8) %}{{ " + " if i }}{{ shares }}[{{ i }}u * QUADS + quad]{% endfor %}
#endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let head = group.x;
    let quad = local % QUADS;
    let slice = local / QUADS;
    let own = 3u * CHANNEL_QUADS + (head * SIZE + slice * ROWS) * QUADS + quad;
    #for r in range(rows)
    var s_{{ r }} = select(state[sequence.bank * BANK_QUADS + own + {{ r }}u * QUADS], vec4(0.0), sequence.position == 0u);
    #endfor

    for (var first = 0u; first < sequence.tokens; first += CHUNK) {
        let count = min(CHUNK, sequence.tokens - first);
        for (var line = slice; line < count * 3u; line += SLICES) {
            mixed[line * QUADS + quad] = convolved(first + line / 3u, channel(head, line % 3u, quad));
        }
        workgroupBarrier();
        if local < count * 4u {
            factors[local] = factor(first, local / 4u, head, local % 4u);
        }
        workgroupBarrier();

        for (var token = 0u; token < count; token++) {
            let at = token * 3u * QUADS;
            var recall = vec4(0.0);
            #for four in vectors(rows)
            let k_{{ four }} = mixed[at + QUADS + slice * (ROWS / 4u) + {{ four }}u];
            #for row in four.elements
            recall = fma(s_{{ row }}, vec4(k_{{ four }}[{{ row.component }}]), recall);
            #endfor
            #endfor
            recalled[local] = recall;
            workgroupBarrier();

            let key_scale = factors[token * 4u + 1u];
            let decay = factors[token * 4u + 2u];
            let known = ({{ sum_of_slices("recalled") }}) * (decay * key_scale);
            let change = (mixed[at + 2u * QUADS + quad] - known) * (factors[token * 4u + 3u] * key_scale);
            var answer = vec4(0.0);
            #for four in vectors(rows)
            let q_{{ four }} = mixed[at + slice * (ROWS / 4u) + {{ four }}u];
            #for row in four.elements
            s_{{ row }} = fma(s_{{ row }}, vec4(decay), change * k_{{ four }}[{{ row.component }}]);
            answer = fma(s_{{ row }}, vec4(q_{{ four }}[{{ row.component }}]), answer);
            #endfor
            #endfor
            answered[local] = answer;
            workgroupBarrier();

            if slice == 0u {
                let whole = {{ sum_of_slices("answered") }};
                mixed[at + 2u * QUADS + quad] = whole * factors[token * 4u];
            }
        }
        workgroupBarrier();

        for (var token = slice; token < count; token += SLICES) {
            let row = sequence.first_row + first + token;
            let gain = vector_quad({{ norm.gain_at }}u, quad) * inverseSqrt(square(token, 2u) / f32(SIZE) + {{ norm.epsilon }});
            let gate = projected[row * PROJECTED_QUADS + {{ gate }}u / 4u + head * QUADS + quad];
            output[(row * VALUE_HEADS + head) * QUADS + quad] = gated_silu(gate, mixed[(token * 3u + 2u) * QUADS + quad] * gain);
        }
        workgroupBarrier();
    }

    let bank = (1u - sequence.bank) * BANK_QUADS;
    #for r in range(rows)
    state[bank + own + {{ r }}u * QUADS] = s_{{ r }};
    #endfor
    // Of the heads that share a query and a key, the first keeps their channels.
    let is_first = {{ "head < KEY_HEADS" if tiled else "head % (VALUE_HEADS / KEY_HEADS) == 0u" }};
    if slice == 2u || (slice < 2u && is_first) {
        let channels = channel(head, slice, quad);
        state[bank + 0u * CHANNEL_QUADS + channels] = input(sequence.tokens + 0u, channels);
        state[bank + 1u * CHANNEL_QUADS + channels] = input(sequence.tokens + 1u, channels);
        state[bank + 2u * CHANNEL_QUADS + channels] = input(sequence.tokens + 2u, channels);
    }
}
