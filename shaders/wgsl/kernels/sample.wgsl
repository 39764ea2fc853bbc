// The second half of sampling, in one workgroup for each row and with no sort. Grid: (rows).
//
// Top-k, top-p and min-p each keep the logits above some threshold. The chunks' summaries give a floor under all
// three, only the few logits above it are gathered, and a radix search over those finds each threshold exactly.

#include "common/sampling.wgsl"

struct Candidate { logit_bits: atomic<u32>, token: atomic<u32> }

// Candidates are atomic, so that one lane's writes reach the others whichever memory cache each is behind.
@group(0) @binding(4) var<storage, read_write> candidates: array<Candidate>;
@group(0) @binding(5) var<storage, read_write> sampled: array<u32>;

const THREADS = 128u;
// Masses are added as integers, so that the order of the lanes cannot change a result.
// The whole vocabulary weighs this much.
const WHOLE_MASS = 2147483648.0;

// The radix search's histograms are [digit of the key][value of that digit].
var<workgroup> bins: array<atomic<u32>, 8u * 16u>;
var<workgroup> gathered: atomic<u32>;
var<workgroup> kept_mass: atomic<u32>;

// This workgroup's row of the logits, of the chunks and of the candidates.
var<private> row: u32;

fn chunk_at(chunk: u32) -> Chunk {
    return chunks[row * CHUNKS + chunk];
}

fn candidate_logit(index: u32) -> f32 {
    return bitcast<f32>(atomicLoad(&candidates[row * VOCABULARY + index].logit_bits));
}

fn set_candidate(index: u32, logit: f32, token: u32) {
    atomicStore(&candidates[row * VOCABULARY + index].logit_bits, bitcast<u32>(logit));
    atomicStore(&candidates[row * VOCABULARY + index].token, token);
}

// Orders floats as unsigned integers. Both zeros get the same key.
fn key_of(logit: f32) -> u32 {
    let bits = select(bitcast<u32>(logit), 0u, logit == 0.0);
    return bits ^ select(0x80000000u, 0xffffffffu, bits >= 0x80000000u);
}

fn mass_of(logit: f32, all: Chunk) -> u32 {
    return u32(exp(logit - all.best) * (WHOLE_MASS / all.mass) + 0.5);
}

// Finds the highest key such that the candidates at or above it weigh `goal`, by count or by mass.
// It gives 0 if all of them together weigh less.
fn threshold(count: u32, goal: u32, by_mass: bool, all: Chunk, local: u32) -> u32 {
    workgroupBarrier();
    atomicStore(&bins[local], 0u);
    storageBarrier();
    workgroupBarrier();
    var prefix = 0u;
    var missing = goal;
    for (var digit = 0u; digit < 8u; digit++) {
        let shift = 28u - 4u * digit;
        for (var i = local; i < count; i += THREADS) {
            let logit = candidate_logit(i);
            let key = key_of(logit) >> shift;
            if key >> 4u == prefix {
                atomicAdd(&bins[digit * 16u + key % 16u], select(1u, mass_of(logit, all), by_mass));
            }
        }
        workgroupBarrier();
        var value = 15u;
        for (; value > 0u; value--) {
            let weight = atomicLoad(&bins[digit * 16u + value]);
            if weight >= missing {
                break;
            }
            missing -= weight;
        }
        prefix = prefix * 16u + value;
    }
    storageBarrier();
    return prefix;
}

fn gather(floor: u32, local: u32) -> u32 {
    if local == 0u {
        atomicStore(&gathered, 0u);
        atomicStore(&kept_mass, 0u);
    }
    workgroupBarrier();
    for (var chunk = local; chunk < CHUNKS; chunk += THREADS) {
        if key_of(chunk_at(chunk).best) >= floor {
            for (var token = chunk * CHUNK; token < min((chunk + 1u) * CHUNK, VOCABULARY); token++) {
                let logit = logits[row * VOCABULARY + token];
                if key_of(logit) >= floor {
                    set_candidate(atomicAdd(&gathered, 1u), logit, token);
                }
            }
        }
    }
    storageBarrier();
    workgroupBarrier();
    return atomicLoad(&gathered);
}

fn draw(rules: Draw, all: Chunk, local: u32) -> u32 {
    let min_p_key = key_of(all.best + rules.log_min_p);
    let has_top_k = rules.top_k < VOCABULARY;
    let has_top_p = rules.top_p < 1.0;

    // After top-k, top-p is a share of the k tokens' mass, so min-p cannot remove any of them yet.
    var floor = select(min_p_key, 0u, has_top_k && has_top_p);
    if rules.top_k <= CHUNKS && has_top_k {
        // The k-th best chunk's best logit is at most the k-th best logit.
        for (var chunk = local; chunk < CHUNKS; chunk += THREADS) {
            set_candidate(chunk, chunk_at(chunk).best, 0u);
        }
        floor = max(floor, threshold(CHUNKS, rules.top_k, false, all, local));
    } else if has_top_p && !has_top_k {
        // All the tokens less likely than this weigh under 1 - p together.
        floor = max(floor, key_of(all.best + min(log(all.mass * (1.0 - rules.top_p) / f32(VOCABULARY)), 0.0)));
    }
    let count = gather(floor, local);

    var cut = 0u;
    if has_top_k {
        cut = threshold(count, rules.top_k, false, all, local);
    }
    if has_top_p {
        var whole = WHOLE_MASS;
        if has_top_k {
            for (var i = local; i < count; i += THREADS) {
                atomicAdd(&kept_mass, select(0u, mass_of(candidate_logit(i), all), key_of(candidate_logit(i)) >= cut));
            }
            workgroupBarrier();
            whole = f32(atomicLoad(&kept_mass));
        }
        cut = max(cut, threshold(count, max(u32(whole * rules.top_p), 1u), true, all, local));
    }
    cut = max(cut, min_p_key);

    var mine = Chunk(LOWEST, all.token, 0.0);
    for (var i = local; i < count; i += THREADS) {
        let logit = candidate_logit(i);
        if key_of(logit) >= cut {
            let token = atomicLoad(&candidates[row * VOCABULARY + i].token);
            mine = join(mine, Chunk(perturbed(rules, logit, token), token, 0.0));
        }
    }
    return join_all(mine, local).token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    row = group.x;
    let rules = draws[this_step.first_output + group.x];
    var mine = Chunk(LOWEST, 0u, 0.0);
    for (var chunk = local; chunk < CHUNKS; chunk += THREADS) {
        mine = join(mine, chunk_at(chunk));
    }
    let all = join_all(mine, local);
    var token = all.token;
    if rules.filters != 0u {
        token = select(draw(rules, all, local), NOT_FINITE, token == NOT_FINITE);
    }
    if local == 0u {
        sampled[this_step.first_output + row] = token;
    }
}
