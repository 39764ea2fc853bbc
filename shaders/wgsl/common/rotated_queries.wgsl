// A step's queries, normed and rotated, as [key-value head][strip of dimensions][query][quad]. Queries are numbered
// row * GROUP + head. So one strip of any run of queries is contiguous, for a matrix's load or a scalar cache.

const STRIP_QUADS = {{ strip_quads }}u;

fn query_quad_at(kv_head: u32, query: u32, quad: u32) -> u32 {
    let strip = kv_head * (KEY_QUADS / STRIP_QUADS) + quad / STRIP_QUADS;
    return (strip * (this_step.tokens * GROUP) + query) * STRIP_QUADS + quad % STRIP_QUADS;
}
