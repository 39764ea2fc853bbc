const COLUMNS = 76u;
const LINES = 16u;
const BARS = 128u;

struct Scene {
    seconds: f32,
    bars: array<f32, BARS>,
    // Two words a character, a byte a row of pixels.
    glyphs: array<u32, 2u * COLUMNS * LINES>,
}

@group(0) @binding(0) var<storage> scene: Scene;

// One triangle that covers the window.
@vertex
fn corner(@builtin(vertex_index) index: u32) -> @builtin(position) vec4f {
    return vec4f(f32(index & 1u) * 4.0 - 1.0, f32(index >> 1u) * 4.0 - 1.0, 0.0, 1.0);
}

// In cells of 8 by 16 pixels. What lies before a corner wraps round, and so is outside too.
fn is_ink(at: vec2u) -> bool {
    let cell = at / vec2u(8u, 16u);
    let row = at.y % 16u / 2u;
    if cell.x >= COLUMNS || cell.y >= LINES {
        return false;
    }
    return (scene.glyphs[2u * (cell.y * COLUMNS + cell.x) + row / 4u] >> (row % 4u * 8u + at.x % 8u) & 1u) == 1u;
}

@fragment
fn pixel(@builtin(position) position: vec4f) -> @location(0) vec4f {
    var color = vec3f(0.01, 0.012, 0.02);
    if is_ink(vec2u(position.xy) - vec2u(16u)) {
        color = vec3f(0.85);
    }

    // The chart, with a line at each allowance.
    let bar = (u32(position.x) - 16u) / 4u;
    let height = (384.0 - position.y) / 30.0;
    if bar < BARS && height > 0.0 && height < 3.2 {
        if fract(height) < 1.0 / 30.0 {
            color = vec3f(0.15);
        } else if height < scene.bars[bar] && u32(position.x) % 4u != 0u {
            color = vec3f(0.05, 0.45, 0.25);
        }
    }

    let offset = position.xy - vec2f(584.0, 340.0);
    if abs(length(offset) - 32.0) < 6.0 {
        let turn = fract(atan2(offset.y, offset.x) / radians(360.0) - scene.seconds / 2.0);
        color = mix(color, vec3f(1.0, 0.45, 0.05), turn * turn);
    }
    return vec4f(color, 1.0);
}
