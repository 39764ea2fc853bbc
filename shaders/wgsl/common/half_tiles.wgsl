// Activations as halves, in square tiles that a cooperative matrix loads whole: [token tile][column tile][token][quad].
// A quad is in the order x, z, y, w, as `half_weights.wgsl` leaves the weights.
// Each token is divided by a power of two so that it cannot overflow. The exponent is in a tile after the last column.

const SIDE = {{ side }}u;
const SIDE_QUADS = SIDE / 4u;
const EXPONENT_QUAD = ROW_SPANS * 16u;

fn half_tile_at(token_tile: u32, column_tile: u32) -> u32 {
    return (token_tile * (EXPONENT_QUAD / SIDE_QUADS + 1u) + column_tile) * (SIDE * SIDE_QUADS);
}

fn half_quad_at(token: u32, quad: u32) -> u32 {
    return half_tile_at(token / SIDE, quad / SIDE_QUADS) + token % SIDE * SIDE_QUADS + quad % SIDE_QUADS;
}
