// A work list with an item for each token.

struct TokenItem { row: u32, position: u32, page: u32, is_long: u32 }

@group(0) @binding(2) var<storage, read> work: array<TokenItem>;
