// The weights of one dispatch, and the contract that every format's decoder keeps.
//
// Rows are interleaved in tiles, so that each lane owns a row while the lanes' loads are contiguous. For each
// unit of a tile come its 16-byte chunks ([chunk][row]), its spare words ([word][row]) and its spare half ([row]).
//
// An integer format F defines its loads apart from its arithmetic, so that a kernel can start them early:
//     fn F_head(unit: Unit) -> vec4<u32>                          loads what a unit's spans share
//     fn F_load(unit: Unit, index: u32) -> Stored                 loads one span
//     fn F_span(head: vec4<u32>, stored: Stored, index: u32) -> Span
// The bytes are read as signed if the kernel sets `signed_bytes`. A float format defines only
//     fn F_quad(unit: Unit, index: u32) -> vec4<f32>              weights 4 * index to 4 * index + 3

#include "common/exact_halves.wgsl"
#include "common/vectors.wgsl"

const TILE_ROWS = {{ tile_rows }}u;

// This locates one row's share of a unit: where the tile's unit starts, and the row within the tile.
struct Unit { at: u32, lane: u32 }

// This holds a span as it is stored. The compiler removes the chunks that a format does not use.
// naga makes a SPIR-V type of each alias, so passing this as a plain array gives an invalid module.
alias Stored = array<vec4<u32>, 4>;

// What a lane has loaded of a span of integers, and has yet to dequantize.
struct Loaded { head: vec4<u32>, stored: Stored }

// A span is 64 weights, a byte each. Those of quarter q are `scale[q] * byte + bias[q]`.
struct Span { bytes: array<vec4<u32>, 4>, scale: vec4<f32>, bias: vec4<f32> }

fn locate(matrix_at: u32, row_units: u32, unit_bytes: u32, row: u32, unit: u32) -> Unit {
    return Unit(matrix_at + (row / TILE_ROWS * row_units + unit) * (unit_bytes * TILE_ROWS / 16u), row % TILE_ROWS);
}

fn chunk(unit: Unit, index: u32) -> vec4<u32> {
    return weights[unit.at + unit.lane + index * TILE_ROWS];
}

fn spare_word(unit: Unit, chunks: u32, index: u32) -> u32 {
    return weights[unit.at + chunks * TILE_ROWS + index * (TILE_ROWS / 4u) + unit.lane / 4u][unit.lane % 4u];
}

fn spare_half(unit: Unit, chunks: u32, words: u32) -> u32 {
    let at = unit.at + chunks * TILE_ROWS + words * (TILE_ROWS / 4u);
    return weights[at + unit.lane / 8u][unit.lane / 2u % 4u] >> (unit.lane % 2u * 16u);
}

#include "common/fields.wgsl"
#include "common/planes.wgsl"
#if codebooks
#include "common/codebooks.wgsl"
#endif
#for decoder in decoders
#include "quant/" ~ decoder ~ ".wgsl"
#endfor
