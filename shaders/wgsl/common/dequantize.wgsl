// The macros through which kernels call a decoder, whichever kind it is. Each `read` is a `SpanRead` from Rust.

// Declares unit_ID, which is all that a span of floats needs.
#macro locate_span(read)
let unit_{{ read.id }} = locate({{ read.at }}, {{ read.matrix.row_units }}u, {{ read.matrix.format.unit_bytes }}u, {{ read.row }}, {{ read.unit }});
#endmacro

// Starts the loads of a span.
#macro load_span(read)
{{ locate_span(read) }}
#if read.matrix.format.kind != "float"
let index_{{ read.id }} = {{ read.index }};
let head_{{ read.id }} = {{ read.matrix.format.name }}_head(unit_{{ read.id }});
let stored_{{ read.id }} = {{ read.matrix.format.name }}_load(unit_{{ read.id }}, index_{{ read.id }});
#endif
#endmacro

// Declares span_ID from those loads.
#macro dequantize_span(read)
#if read.matrix.format.kind == "float"
let span_{{ read.id }} = Span(array<vec4<u32>, 4>(), vec4(1.0), vec4(0.0));
#else
let span_{{ read.id }} = {{ read.matrix.format.name }}_span(head_{{ read.id }}, stored_{{ read.id }}, index_{{ read.id }});
#endif
#endmacro

// Gives one quad of the span as floats, before their scale and bias.
#macro unscaled_quad(read, quad)
#if read.matrix.format.kind == "float"
{{ read.matrix.format.name }}_quad(unit_{{ read.id }}, {{ quad }}u)
#else
vec4<f32>({{ "unpack4xI8" if read.matrix.format.kind == "signed" else "unpack4xU8" }}(span_{{ read.id }}.bytes[{{ quad.vector }}][{{ quad.component }}]))
#endif
#endmacro

// Gives one quad of the span's weights.
#macro weight_quad(read, quad)
#if read.matrix.format.biased
fma({{ unscaled_quad(read, quad) }}, vec4(span_{{ read.id }}.scale[{{ quad.vector }}]), vec4(span_{{ read.id }}.bias[{{ quad.vector }}]))
#else
{{ unscaled_quad(read, quad) }} * span_{{ read.id }}.scale[{{ quad.vector }}]
#endif
#endmacro
