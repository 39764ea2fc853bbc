// A formula of norms, sums and gates over each token's row. Each term is a function of earlier ones, and the last is
// the output, which may be an input too. A norm or a mean takes a pass of its own over the row. Grid: (tokens).

#include "common/vectors.wgsl"
#include "common/activations.wgsl"

@group(0) @binding(1) var<storage, read_write> buffer_0: array<vec4<f32>>;
#for buffer in inputs
@group(0) @binding({{ buffer.binding }}) var<storage, read> buffer_{{ buffer.index }}: array<vec4<f32>>;
#endfor

const QUADS = {{ width }}u / 4u;
const FOLD = 16u;
const THREADS = clamp((QUADS + 63u) / 64u * 64u, 64u, 256u);

var<workgroup> squares: array<f32, THREADS>;
var<workgroup> folded: array<f32, FOLD>;

fn total(mine: f32, local: u32) -> f32 {
    squares[local] = mine;
    workgroupBarrier();
    if local < FOLD {
        var sum = 0.0;
        for (var i = local; i < THREADS; i += FOLD) {
            sum += squares[i];
        }
        folded[local] = sum;
    }
    workgroupBarrier();
    var sum = 0.0;
    for (var i = 0u; i < FOLD; i++) {
        sum += folded[i];
    }
    return sum;
}

#for term in terms
#if term.kind == "norm"
var<private> scale_{{ term.index }}: f32;
#elif term.kind == "centred"
var<private> mean_{{ term.index }}: f32;
#endif
fn term_{{ term.index }}(token: u32, quad: u32) -> vec4<f32> {
    #if term.kind == "row"
    return buffer_{{ term.buffer }}[(token * {{ term.at.width }}u + {{ term.at.column }}u) / 4u + quad];
    #elif term.kind == "number"
    let at = token * {{ term.at.width }}u + {{ term.at.column }}u;
    return vec4(buffer_{{ term.buffer }}[at / 4u][at % 4u]);
    #elif term.kind == "mixture"
    var sum = vec4(0.0);
    #for rank in range(term.used)
    {
        let choice = token * {{ term.used }}u + {{ rank }}u;
        let weight = buffer_{{ term.choices }}[choice / 2u][choice % 2u * 2u + 1u];
        sum = fma(buffer_{{ term.buffer }}[choice * QUADS + quad], vec4(weight), sum);
    }
    #endfor
    return sum;
    #elif term.kind == "norm"
    return term_{{ term.of }}(token, quad) * scale_{{ term.index }} * vector_quad({{ term.norm.gain_at }}u, quad);
    #elif term.kind == "centred"
    return term_{{ term.of }}(token, quad) - mean_{{ term.index }};
    #elif term.kind == "vector"
    return vector_quad({{ term.at }}u, quad);
    #elif term.kind == "sum"
    return term_{{ term.left }}(token, quad) + term_{{ term.right }}(token, quad);
    #elif term.kind == "gated"
    return gated_{{ term.activation }}(term_{{ term.gate }}(token, quad), term_{{ term.up }}(token, quad));
    #elif term.kind == "clamped"
    let raised = max(term_{{ term.of }}(token, quad), vec4(vector_value({{ term.least_at }}u, 0u)));
    return min(raised, vec4(vector_value({{ term.most_at }}u, 0u)));
    #else
    return term_{{ term.of }}(token, quad) * vector_value({{ term.factor_at }}u, 0u);
    #endif
}
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let token = group.x;
    #for term in terms if term.kind in ["norm", "centred"]
    {
        var sum = 0.0;
        for (var quad = local; quad < QUADS; quad += THREADS) {
            let x = term_{{ term.of }}(token, quad);
            sum = add_dot(sum, x, {{ "x" if term.kind == "norm" else "vec4(1.0)" }});
        }
        let mean = total(sum, local) / f32(QUADS * 4u);
        #if term.kind == "norm"
        scale_{{ term.index }} = inverseSqrt(mean + {{ term.norm.epsilon }});
        #else
        mean_{{ term.index }} = mean;
        #endif
    }
    #endfor
    for (var quad = local; quad < QUADS; quad += THREADS) {
        buffer_0[(token * {{ to.width }}u + {{ to.column }}u) / 4u + quad] = term_{{ result }}(token, quad);
    }
}
