// 32 values as signed bytes and a scale, with the sum of each 16 as rounded.
struct RoundedBlock { bytes: array<vec4<u32>, 2>, scale: f32, sums: vec2<f32> }

fn round_block(x: array<vec4<f32>, 8>) -> RoundedBlock {
    var peaks = vec4(0.0);
    // Rounding to integers would hide a NaN. It survives in this sum, and so in the scale.
    var poison = 0.0;
    #for i in range(8)
    peaks = max(peaks, abs(x[{{ i }}]));
    poison += dot(x[{{ i }}], vec4(1.0));
    #endfor
    let peak = max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), 1e-30);
    var block = RoundedBlock();
    block.scale = select(peak / 127.0, poison, (bitcast<u32>(poison) & 0x7fffffffu) >= 0x7f800000u);
    #for quad in elements(8)
    let whole_{{ quad }} = round(x[{{ quad }}] * (127.0 / peak));
    block.bytes[{{ quad.vector }}][{{ quad.component }}] = pack4xI8(vec4<i32>(whole_{{ quad }}));
    block.sums[{{ quad.vector }}] += dot(whole_{{ quad }}, vec4(block.scale));
    #endfor
    return block;
}
