// A token's queries, as they meet the keys. The kernel includes `head_input.wgsl` and `rope.wgsl` too.

#if latent
// This has the dimensions that rotate, which follow those in `projected`.
@group(0) @binding(5) var<storage, read> rotating: array<vec4<f32>>;
#endif

// Gives one of a query's KEY_QUADS quads. It has its norm's gain, but not yet its divisor.
fn whole_query(row: u32, head: u32, quad: u32) -> vec4<f32> {
    #if latent
    var x = projected[head_at(row, {{ query }}u, head) + min(quad, HEAD_QUADS - 1u)];
    if quad >= HEAD_QUADS {
        let first = (row * {{ latent.rotating.width }}u + {{ latent.rotating.column }}u) / 4u + head * ROTATED_QUADS;
        x = turn_neighbours(rotating[first + quad - HEAD_QUADS], quad - HEAD_QUADS);
    }
    #else
    let x = rotated_query(head_at(row, {{ query }}u, head), quad);
    #endif
    #if query_growth
    return x * (1.0 + {{ query_growth[1] }} * log(f32(1u + rotation.time / {{ query_growth[0] }}u)));
    #else
    return x;
    #endif
}
