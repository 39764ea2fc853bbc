//! A matmul in which each head has a matrix of its own. The heads go to different threads.

use super::linear::LoadedLinear;
use super::matmul::{matmul_rows, quantize, quantized_bytes, takes_quantized_input};
use super::simd::Backend;
use super::strips::for_each_strip_beside;

/// The most tokens that are taken at a time, which bounds the workspace.
const TOKENS: usize = 64;

/// The floats that one token takes at one head: its input, its result, and its input in 8 bits.
fn row_len([rows, columns]: [usize; 2], heads: usize) -> usize {
    columns + rows / heads + quantized_bytes(columns) / size_of::<f32>()
}

/// The bytes that [`run`] needs for a stack of matrices of this `shape`.
pub fn workspace_bytes(shape: [usize; 2], heads: usize, batch: usize) -> u64 {
    heads as u64 * (batch.min(TOKENS) * row_len(shape, heads) * size_of::<f32>()) as u64
}

/// `input` is `[tokens, heads, columns]`, and `output` is `[tokens, rows]`.
pub fn run(
    backend: Backend,
    LoadedLinear { matrix, bias }: &LoadedLinear,
    heads: usize,
    input: &[f32],
    workspace: &mut [f32],
    output: &mut [f32],
) {
    let (rows, columns, each) = (matrix.rows, matrix.columns, matrix.rows / heads);
    for (input, output) in input.chunks(TOKENS * heads * columns).zip(output.chunks_mut(TOKENS * rows)) {
        let tokens = output.len() / rows;
        let workspace = &mut workspace[..heads * tokens * row_len([rows, columns], heads)];
        for_each_strip_beside(output, rows, each, workspace, |mut strip, workspace| {
            let (own, workspace) = workspace.split_at_mut(tokens * columns);
            let (results, quantized) = workspace.split_at_mut(tokens * each);
            let (head, quantized) = (strip.columns().start / each, bytemuck::cast_slice_mut(quantized));
            for (own, all) in own.chunks_exact_mut(columns).zip(input.chunks_exact(heads * columns)) {
                own.copy_from_slice(&all[head * columns..][..columns]);
            }
            if takes_quantized_input(matrix.format) {
                quantize(backend, own, columns, quantized);
            }
            matmul_rows(backend, matrix, strip.columns(), bias.as_deref(), own, quantized, results);
            results
                .chunks_exact(each)
                .enumerate()
                .for_each(|(token, results)| strip.row(token).copy_from_slice(results));
        });
    }
}

#[cfg(test)]
mod tests {
    use onecopy_loader::quant::Format;

    use super::*;
    use crate::cpu::exact::{dot, relative_error};
    use crate::cpu::fixture::{Fixture, widened};
    use crate::cpu::tests::guarded;

    #[test]
    fn matches_f64_arithmetic_for_more_tokens_than_it_takes_at_a_time() {
        let (heads, each, columns, tokens) = (3, 64, 96, TOKENS + 5);
        for (format, tolerance) in [(Format::F16, 2e-6), (Format::Q5_0, 2e-2)] {
            let (mut fixture, shape) = (Fixture::new(), [heads * each, columns]);
            let (linear, input) = (fixture.linear(format, shape, false), fixture.floats(tokens * heads * columns));
            let loaded = LoadedLinear::load(&linear, &fixture.reader()).unwrap();
            let workspace = &mut vec![f32::NAN; workspace_bytes(shape, heads, tokens) as usize / 4];
            let got = guarded(tokens * heads * each, |output| {
                run(Backend::fastest(), &loaded, heads, &input, workspace, output)
            });
            let (weights, input) = (fixture.weights(&linear.matrix), widened(&input));
            let pairs = input.chunks(columns).zip(weights.chunks(each * columns).cycle());
            let exact = Vec::from_iter(pairs.flat_map(|(x, matrix)| matrix.chunks(columns).map(|row| dot(row, x))));
            assert!(relative_error(&got, &exact) < tolerance, "{format}");
        }
    }
}
