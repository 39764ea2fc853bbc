// The output stage runs in rounds of up to 8 rows, and each round has a `Step` of its own.
struct Step {
    // The rows of the residual stream whose logits this round computes.
    output_rows: array<vec4<u32>, 2>,
    outputs: u32,
    // How many outputs the earlier rounds had.
    first_output: u32,
    tokens: u32,
}

@group(0) @binding({{ step_binding }}) var<uniform> this_step: Step;
