// A work list with an item for each token.

#include "common/rotation.wgsl"

struct TokenItem { row: u32, position: u32, page: u32, rotation: Rotation }

@group(0) @binding(2) var<storage, read> work: array<TokenItem>;
