// Sorts a step's choices by expert, so that a matmul's tile of TILE rows has one expert. Grid: (1).
// The order within an expert is left to chance, and no result depends on it.

#include "common/step.wgsl"

@group(0) @binding(0) var<storage, read> choices: array<vec2<u32>>;
// Each row of the matmul's input gets an expert and the index of a choice of it, or PADDING.
@group(0) @binding(2) var<storage, read_write> groups: array<vec2<u32>>;

const EXPERTS = {{ experts }}u;
const TILE = {{ tile }}u;
const THREADS = 256u;
const PADDING = vec2(0xffffffffu);

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> next_rows: array<atomic<u32>, EXPERTS>;
var<workgroup> used_rows: u32;

fn padded_count(expert: u32) -> u32 {
    return (atomicLoad(&counts[expert]) + TILE - 1u) / TILE * TILE;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) local: u32) {
    let total = this_step.tokens * {{ used }}u;
    for (var expert = local; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var choice = local; choice < total; choice += THREADS) {
        atomicAdd(&counts[choices[choice].x], 1u);
    }
    workgroupBarrier();
    for (var expert = local; expert < EXPERTS; expert += THREADS) {
        var first = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            first += padded_count(earlier);
        }
        atomicStore(&next_rows[expert], first);
        let end = first + padded_count(expert);
        for (var row = first + atomicLoad(&counts[expert]); row < end; row++) {
            groups[row] = PADDING;
        }
        if expert == EXPERTS - 1u {
            used_rows = end;
        }
    }
    workgroupBarrier();
    for (var choice = local; choice < total; choice += THREADS) {
        let expert = choices[choice].x;
        groups[atomicAdd(&next_rows[expert], 1u)] = vec2(expert, choice);
    }
    for (var row = used_rows + local; row < arrayLength(&groups); row += THREADS) {
        groups[row] = PADDING;
    }
}
