// The matrices that a subgroup multiplies together: sums += left × right, with f16 factors and f32 sums.
//
// A left factor and the sums have TILE_HEIGHT rows, and every other side is SIDE. WGSL has only squares, so where
// those differ `spirv.rs` gives the types their real height. Both factors are stored with the summed side contiguous,
// which is the one order that every vendor loads quickly.

enable f16;
enable wgpu_cooperative_matrix;
// Cooperative operations need control flow that is uniform in a subgroup, which naga cannot tell from any other.
diagnostic(off, derivative_uniformity);

const TILE_HEIGHT = {{ matrices.height }}u;

alias LeftTile = coop_mat{{ matrices.side }}x{{ matrices.side }}<f16, A>;
alias RightTile = coop_mat{{ matrices.side }}x{{ matrices.side }}<f16, B>;
alias SumTile = coop_mat{{ matrices.side }}x{{ matrices.side }}<f32, C>;
