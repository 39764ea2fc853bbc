// Gated DeltaNet, whole: the convolution, the norms, the recurrence and the gate, for any number of tokens.
//
// A workgroup holds one value head's state, or a strip of its value dimensions, in registers from its first token to its
// last: a lane has four value dimensions of ROWS key dimensions. All that does not depend on the state is done for CHUNK
// tokens at once.
//
// A guess may be accepted only in part, and a state cannot go back. So a guess writes the state from before its own
// tokens, and keeps their inputs beside it. The next step folds the accepted ones in, ahead of its own.
// Grid: (value heads, items, strips).

#include "common/vectors.wgsl"
#include "common/activations.wgsl"

// One sequence's tokens in this step.
struct RecurrenceItem {
    first_row: u32,
    tokens: u32,
    // The page to read, or NO_PAGE for the zeros that a text starts from, and how many of its kept rows to fold in.
    source: u32,
    unfolded: u32,
    destination: u32,
    is_guess: u32,
}

@group(0) @binding(1) var<storage, read> projected: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> work: array<RecurrenceItem>;
// The output is [tokens, value heads, SIZE].
@group(0) @binding(3) var<storage, read_write> output: array<vec4<f32>>;
// A page of the pool has three parts:
//   [3][channel]                                    the convolution's last three inputs
//   [value head][key dimension][value dimension]    the state, in which neighbouring lanes load neighbouring quads
//   [kept row][channel, then value head]            a guess's inputs, with a quad for each head's alpha and beta
@group(1) @binding(1) var<storage, read_write> pool: array<vec4<f32>>;

const NO_PAGE = 0xffffffffu;
const SIZE = {{ size }}u;
const QUADS = SIZE / 4u;
const ROWS = {{ rows }}u;
const SLICES = SIZE / ROWS;
const STRIP_QUADS = QUADS / {{ strips }}u;
const THREADS = SLICES * STRIP_QUADS;
const CHUNK = {{ chunk }}u;
const KEY_HEADS = {{ key_heads }}u;
const VALUE_HEADS = {{ value_heads }}u;
const CHANNEL_QUADS = (2u * KEY_HEADS + VALUE_HEADS) * QUADS;
const STATE_QUADS = 3u * CHANNEL_QUADS + VALUE_HEADS * SIZE * QUADS;
const KEPT_QUADS = CHANNEL_QUADS + VALUE_HEADS;
const PAGE_QUADS = STATE_QUADS + {{ kept_rows }}u * KEPT_QUADS;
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

fn kept_at(page: u32, row: u32) -> u32 {
    return page * PAGE_QUADS + STATE_QUADS + row * KEPT_QUADS;
}

// Tokens are counted from the first that is folded in. This gives the row of one of the step's own.
fn row_of(item: RecurrenceItem, token: u32) -> u32 {
    return item.first_row + token - item.unfolded;
}

// Gives the convolution's input. Time 3 is token 0, and earlier times come with the state.
fn input(item: RecurrenceItem, time: u32, channels: u32) -> vec4<f32> {
    if time >= 3u + item.unfolded {
        return projected[row_of(item, time - 3u) * PROJECTED_QUADS + {{ mixed }}u / 4u + channels];
    }
    if item.source == NO_PAGE {
        return vec4(0.0);
    }
    return pool[select(item.source * PAGE_QUADS + time * CHANNEL_QUADS, kept_at(item.source, time - 3u), time >= 3u) + channels];
}

fn convolved(item: RecurrenceItem, token: u32, channels: u32) -> vec4<f32> {
    #for tap in range(4)
    let x_{{ tap }} = input(item, token + {{ tap }}u, channels);
    #endfor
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

// Gives a head's alpha and beta at a token.
fn rates(item: RecurrenceItem, token: u32, head: u32) -> vec2<f32> {
    if token < item.unfolded {
        return pool[kept_at(item.source, token) + CHANNEL_QUADS + head].xy;
    }
    let at = row_of(item, token) * (PROJECTED_QUADS * 4u) + vec2({{ alpha }}u, {{ beta }}u) + head;
    return vec2(projected[at.x / 4u][at.x % 4u], projected[at.y / 4u][at.y % 4u]);
}

// A GPU's log is inaccurate near 1, so a series takes its place there.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.015625);
}

fn factor(item: RecurrenceItem, first: u32, token: u32, head: u32, which: u32) -> f32 {
    if which < 2u {
        return inverseSqrt((square(token, which) + {{ norm.epsilon }}) * select(1.0, f32(SIZE), which == 0u));
    }
    let alpha_beta = rates(item, first + token, head);
    if which == 2u {
        return exp(vector_value({{ decay_at }}u, head) * softplus(alpha_beta.x + vector_value({{ alpha_bias_at }}u, head)));
    }
    return sigmoid(vec4(alpha_beta.y)).x;
}

// Writes the convolution's last three inputs before token `settled`, and the inputs of the tokens from there on.
fn keep_inputs(item: RecurrenceItem, settled: u32, head: u32, slice: u32, quad: u32) {
    let kept = item.unfolded + item.tokens - settled;
    // Of the heads that share a query and a key, the first keeps their channels.
    let is_first = {{ "head < KEY_HEADS" if tiled else "head % (VALUE_HEADS / KEY_HEADS) == 0u" }};
    if slice == 2u || (slice < 2u && is_first) {
        let channels = channel(head, slice, quad);
        for (var time = 0u; time < 3u + kept; time++) {
            let at = select(item.destination * PAGE_QUADS + time * CHANNEL_QUADS, kept_at(item.destination, time - 3u), time >= 3u);
            pool[at + channels] = input(item, settled + time, channels);
        }
    }
    for (var row = slice * QUADS + quad; row < kept; row += THREADS) {
        pool[kept_at(item.destination, row) + CHANNEL_QUADS + head] = vec4(rates(item, settled + row, head), 0.0, 0.0);
    }
}

// Adds up the slices' shares of a product, for this lane's quad.
#macro sum_of_slices(shares)
{% for i in range(slices) %}{{ " + " if i }}{{ shares }}[{{ i }}u * STRIP_QUADS + local % STRIP_QUADS]{% endfor %}
#endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let head = group.x;
    let item = work[group.y];
    let quad = group.z * STRIP_QUADS + local % STRIP_QUADS;
    let slice = local / STRIP_QUADS;
    let own = 3u * CHANNEL_QUADS + (head * SIZE + slice * ROWS) * QUADS + quad;
    #for r in range(rows)
    var s_{{ r }} = vec4(0.0);
    #endfor
    if item.source != NO_PAGE {
        #for r in range(rows)
        s_{{ r }} = pool[item.source * PAGE_QUADS + own + {{ r }}u * QUADS];
        #endfor
    }
    let tokens = item.unfolded + item.tokens;
    // The state is written once it has taken in this many tokens, so a chunk ends there.
    let settled = select(tokens, item.unfolded, item.is_guess != 0u);
    if group.z == 0u {
        keep_inputs(item, settled, head, local / QUADS, local % QUADS);
    }

    var first = 0u;
    loop {
        if first == settled {
            #for r in range(rows)
            pool[item.destination * PAGE_QUADS + own + {{ r }}u * QUADS] = s_{{ r }};
            #endfor
        }
        if first == tokens {
            break;
        }
        let count = min(CHUNK, select(tokens, settled, first < settled) - first);
        // A token has a whole query and key, and the strip's part of a value.
        for (var job = local; job < count * (2u * QUADS + STRIP_QUADS); job += THREADS) {
            let token = job / (2u * QUADS + STRIP_QUADS);
            let part = job % (2u * QUADS + STRIP_QUADS) / QUADS;
            let own = job % (2u * QUADS + STRIP_QUADS) % QUADS + select(0u, group.z * STRIP_QUADS, part == 2u);
            mixed[(token * 3u + part) * QUADS + own] = convolved(item, first + token, channel(head, part, own));
        }
        workgroupBarrier();
        if local < count * 4u {
            factors[local] = factor(item, first, local / 4u, head, local % 4u);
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
            if first + token < item.unfolded {
                continue;
            }
            let row = row_of(item, first + token);
            var result = mixed[(token * 3u + 2u) * QUADS + quad];
            #if strips == 1
            let gain = vector_quad({{ norm.gain_at }}u, quad) * inverseSqrt(square(token, 2u) / f32(SIZE) + {{ norm.epsilon }});
            result = gated_silu(projected[row * PROJECTED_QUADS + {{ gate }}u / 4u + head * QUADS + quad], result * gain);
            #endif
            output[(row * VALUE_HEADS + head) * QUADS + quad] = result;
        }
        workgroupBarrier();
        first += count;
    }
}
