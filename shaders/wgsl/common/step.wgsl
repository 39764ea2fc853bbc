struct Step {
    // The rows of the residual stream whose logits are wanted.
    output_rows: array<vec4<u32>, 2>,
    outputs: u32,
    tokens: u32,
}

@group(0) @binding(1) var<uniform> this_step: Step;
