// What RoPE needs to know of a token.
struct Rotation {
    // This is 1 if its sequence takes the angles for a long context.
    is_long: u32,
    // This is its position, unless it is in an image or after one.
    time: u32,
    // Its row in an image is in the high half, and its column in the low one. Text has 0.
    cell: u32,
}
