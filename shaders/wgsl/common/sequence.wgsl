// One session's tokens within the step.
struct Sequence {
    first_row: u32,
    tokens: u32,
    // Of the first token.
    position: u32,
    // The half of a recurrent state to read. The other is written.
    bank: u32,
    // 1 if RoPE takes its factors for a long text.
    is_long: u32,
}

@group(1) @binding(0) var<uniform> sequence: Sequence;
