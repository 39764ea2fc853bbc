// Measures a device's ceilings, with as little else going on as possible. Grid: (any).

// Each workgroup has THREADS * LOADS chunks of this buffer.
@group(0) @binding(0) var<storage, read_write> data: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> sink: vec4<u32>;

const THREADS = {{ threads }}u;
const LOADS = {{ loads }}u;
const TILE = {{ tile_rows }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    // As with weights, a tile of lanes reads one stretch of memory from end to end.
    let first = id.x / TILE * TILE * LOADS + id.x % TILE;
    var result = vec4(0u);
    #if task == "fill"
    // Memory that was never written, or is all alike, can be read without touching it.
    for (var i = 0u; i < LOADS; i++) {
        data[first + i * TILE] = (first + i * TILE) * vec4(0x9e3779b9u, 0x85ebca6bu, 0xc2b2ae35u, 0x27d4eb2fu);
    }
    #elif task == "read"
    for (var i = 0u; i < LOADS; i += 8u) {
        #for j in range(8)
        result ^= data[first + (i + {{ j }}u) * TILE];
        #endfor
    }
    #else
    // Sixteen independent chains of multiply-adds hide the latency of each.
    let factor = vec4(0.5 + f32(id.x) * 1e-9);
    var x_0 = factor + vec4(0.0, 0.25, 0.5, 0.75) + 0.0;
    var x_1 = factor + vec4(0.0, 0.25, 0.5, 0.75) + 1.0;
    var x_2 = factor + vec4(0.0, 0.25, 0.5, 0.75) + 2.0;
    var x_3 = factor + vec4(0.0, 0.25, 0.5, 0.75) + 3.0;
    for (var i = 0u; i < {{ multiply_adds }}u / 256u; i++) {
        #for step in elements(64)
        x_{{ step.component }} = fma(x_{{ step.component }}, factor, factor);
        #endfor
    }
    result = bitcast<vec4<u32>>(x_0 + x_1 + x_2 + x_3);
    #endif
    // The compiler cannot know that this never holds, so it must do the work.
    if all(result == vec4(1u, 2u, 3u, 4u)) {
        sink = result;
    }
}
