// One sequence's tokens within the step.
struct Sequence {
    first_row: u32,
    tokens: u32,
    // The position of its first token.
    position: u32,
    // The half of a recurrent state to read. The other is written.
    bank: u32,
    // This is 1 if RoPE takes its factors for a long context.
    is_long: u32,
}

@group(1) @binding(0) var<uniform> sequence: Sequence;
