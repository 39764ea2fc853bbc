use onecopy_loader::quant::Format;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::cpu::tests::{bits, floats, guarded, random_blocks, seeded};

/// `[rows, columns]`: part of a tile, of a strip, of a unit and of a chunk, and several of each.
const SHAPES: [[usize; 2]; 8] = [[1, 32], [17, 96], [70, 576], [16, 64], [3, 256], [33, 512], [131, 288], [65, 768]];

struct Case {
    format: Format,
    rows: usize,
    columns: usize,
    blocks: Vec<u8>,
    bias: Option<Vec<f32>>,
}

impl Case {
    fn new(random: &mut ChaCha8Rng, format: Format, [rows, columns]: [usize; 2]) -> Self {
        let bias = (rows % 2 == 1).then(|| floats(random, rows));
        Self { format, rows, columns, blocks: random_blocks(random, format, rows * columns), bias }
    }

    fn run(&self, backend: Backend, input: &[f32]) -> Vec<f32> {
        let (tokens, row_bytes) = (input.len() / self.columns, self.format.bytes_for(self.columns));
        let matrix = Tiles::load(self.format, [self.rows, self.columns], |rows, into| {
            self.blocks[rows.start * row_bytes..rows.end * row_bytes].clone_into(into);
            Ok(())
        });
        // What an earlier op left in the buffer is NaN.
        let stale = vec![u32::MAX; tokens * quantized_bytes(self.columns) / 4];
        let mut quantized: Vec<InputChunk> = bytemuck::pod_collect_to_vec(&stale);
        quantize(backend, input, self.columns, &mut quantized);
        guarded(tokens * self.rows, |output| {
            matmul(backend, &matrix.unwrap(), self.bias.as_deref(), input, &quantized, output);
        })
    }

    /// Each result must be right to `f32`'s precision, after each input has moved by as much as `input_error` allows.
    fn check(&self, input: &[f32], input_error: impl Fn(usize) -> f64) {
        let mut weights = vec![0.0; self.rows * self.columns];
        self.format.decode(&self.blocks, &mut weights);
        let mut expected = Vec::new();
        for (token, input) in input.chunks(self.columns).enumerate() {
            for (row, weights) in weights.chunks(self.columns).enumerate() {
                let mut sum = self.bias.as_ref().map_or(0.0, |bias| f64::from(bias[row]));
                let mut tolerance = 1e-6 * sum.abs();
                for (column, (&weight, &input)) in weights.iter().zip(input).enumerate() {
                    let (weight, input) = (f64::from(weight), f64::from(input));
                    sum += weight * input;
                    tolerance += weight.abs() * (4e-6 * input.abs() + input_error(token * self.columns + column));
                }
                expected.push((sum, tolerance));
            }
        }
        for backend in Backend::available() {
            for (at, (have, (want, tolerance))) in self.run(backend, input).into_iter().zip(&expected).enumerate() {
                let Self { format, rows, columns, .. } = self;
                let close = (f64::from(have) - want).abs() <= *tolerance;
                assert!(
                    close,
                    "{backend:?} {format} [{rows}, {columns}] of {}, {at}: {have}, not {want}",
                    expected.len()
                );
            }
        }
    }
}

fn cases(random: &mut ChaCha8Rng) -> Vec<Case> {
    let all = Format::ALL.iter().flat_map(|&format| SHAPES.map(|shape| (format, shape)));
    let whole = all.filter(|(format, [_, columns])| columns.is_multiple_of(format.block_weights()));
    whole.map(|(format, shape)| Case::new(random, format, shape)).collect()
}

/// Inputs that 8 bits hold exactly, with a different scale in each block.
fn exact_inputs(random: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    let block = |_| {
        let scale = random.random_range(0.001..0.02);
        let mut block: [i8; 32] = std::array::from_fn(|_| random.random_range(-127..=127));
        block[random.random_range(0..32)] = if random.random() { 127 } else { -127 };
        block.map(|q| f32::from(q) * scale)
    };
    (0..count / 32).flat_map(block).collect()
}

#[test]
fn matches_f64_arithmetic() {
    let random = &mut seeded();
    for case in cases(random) {
        for tokens in [1, 2, 13, 69] {
            case.check(&exact_inputs(random, tokens * case.columns), |_| 0.0);
        }
    }
}

#[test]
fn inputs_round_to_the_nearest_step() {
    let random = &mut seeded();
    let input = floats(random, 3 * 96);
    // The identity shows each input's error on its own.
    let one_hot = |row: usize, block: usize| {
        let q = (0..32).map(move |i| u8::from(32 * block + i == row));
        half::f16::ONE.to_le_bytes().into_iter().chain(q)
    };
    let blocks = (0..96).flat_map(|row| (0..3).flat_map(move |block| one_hot(row, block))).collect();
    let largest = |at: usize| input[at / 32 * 32..][..32].iter().fold(0.0, |a: f32, b| a.max(b.abs()));
    Case { format: Format::Q8_0, rows: 96, columns: 96, blocks, bias: None }
        .check(&input, |at| f64::from(largest(at)) / 127.0 * 0.52);
}

/// 16-bit partial sums are sized for exactly this.
#[test]
fn the_largest_products_do_not_overflow() {
    for &format in Format::ALL.iter().filter(|&&format| takes_quantized_input(format)) {
        for byte in [0xff, 0x80, 0x7f, 0x00] {
            let mut blocks = vec![byte; format.bytes_for(256)];
            let halves = formats::half_fields(format);
            // Find the scales by where packing puts them, and make them finite.
            for at in 0..format.block_bytes() {
                let (mut probe, mut unit) = (vec![0; format.block_bytes()], vec![0; format.unit_bytes()]);
                probe[at] = 0xff;
                format.pack(&probe, &mut unit);
                if unit[halves.clone()].iter().any(|&byte| byte != 0) {
                    blocks.iter_mut().skip(at).step_by(format.block_bytes()).for_each(|byte| *byte = 0x3c);
                }
            }
            let input = [[1.0; 256], [-1.0; 256]].repeat(5).concat();
            let case = Case { format, rows: 1, columns: 256, blocks, bias: None };
            case.check(&input, |_| 1e-4);
            case.check(&input[..256], |_| 1e-4);
        }
    }
}

#[test]
fn a_token_does_not_depend_on_its_batch() {
    let random = &mut seeded();
    for case in cases(random) {
        let input = floats(random, 13 * case.columns);
        for backend in Backend::available() {
            let alone: Vec<_> = input.chunks(case.columns).flat_map(|token| case.run(backend, token)).collect();
            assert_eq!(bits(&case.run(backend, &input)), bits(&alone), "{backend:?} {}", case.format);
        }
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_token_only() {
    let random = &mut seeded();
    for case in cases(random) {
        for (backend, bad) in Backend::available().flat_map(|b| [f32::NAN, f32::NEG_INFINITY].map(|bad| (b, bad))) {
            let mut input = floats(random, 2 * case.columns);
            input[random.random_range(0..case.columns)] = bad;
            let output = case.run(backend, &input);
            let (spoilt, sound) = output.split_at(case.rows);
            assert!(!spoilt.iter().any(|value| value.is_finite()), "{backend:?} {} {bad}", case.format);
            assert!(sound.iter().all(|value| value.is_finite()), "{backend:?} {} {bad}", case.format);
        }
    }
}

#[test]
fn a_weight_that_is_not_finite_spoils_its_row_only() {
    let random = &mut seeded();
    for mut case in cases(random) {
        case.blocks[..case.format.block_bytes()].fill(0xff);
        for backend in Backend::available() {
            for input in [floats(random, case.columns), vec![0.0; case.columns]] {
                let finite: Vec<_> = case.run(backend, &input).iter().map(|value| value.is_finite()).collect();
                assert!(!finite[0] && !finite[1..].contains(&false), "{backend:?} {}", case.format);
            }
        }
    }
}

#[test]
fn a_matrix_that_takes_several_reads_has_each_row_read_once() {
    let random = &mut seeded();
    let case = Case::new(random, Format::F32, [203, 2048]);
    case.check(&floats(random, 2048), |_| 0.0);
    let read = std::sync::Mutex::new(Vec::new());
    let loaded = Tiles::load(Format::F32, [203, 2048], |rows, into| {
        into.resize(rows.len() * 2048 * 4, 0);
        read.lock().unwrap().push(rows);
        Ok(())
    });
    let mut read = read.into_inner().unwrap();
    read.sort_by_key(|rows| rows.start);
    assert!(loaded.is_ok() && read.len() > 1 && read.into_iter().flatten().eq(0..203));
}
