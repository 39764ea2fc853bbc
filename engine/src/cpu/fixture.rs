//! Weights for tests, in a file that grows as they are made.

use std::sync::{Arc, Mutex};

use onecopy_loader::gguf::{Gguf, Header, Metadata, Tensor, Writer};
use onecopy_loader::quant::Format;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::tests::{floats, seeded};
use crate::program::{DeltaNet, Linear, Matrix, Norm, Selection, Spread, TAPS, Vector, WeightReader};

pub struct Fixture {
    pub file: Arc<Gguf>,
    pub random: ChaCha8Rng,
    /// A tensor's name is its index here.
    tensors: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Fixture {
    pub fn new() -> Self {
        let tensors = Arc::new(Mutex::new(Vec::<Vec<u8>>::new()));
        let held = tensors.clone();
        let file = Gguf::generated(header("none", &[1], Format::F32), move |tensor, start, into| {
            let bytes = &held.lock().unwrap()[tensor.name.parse::<usize>().unwrap()];
            into.copy_from_slice(&bytes[start as usize..][..into.len()]);
        });
        Self { file: file.into(), random: seeded(), tensors }
    }

    pub fn reader(&self) -> WeightReader<'_> {
        WeightReader { file: &self.file, release: false, progress: &|_| true }
    }

    /// Random numbers between -1 and 1.
    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        floats(&mut self.random, count)
    }

    /// A vector of random numbers between `low` and `high`.
    pub fn vector(&mut self, len: usize, [low, high]: [f32; 2]) -> Vector {
        let bytes = (0..len).flat_map(|_| self.random.random_range(low..high).to_le_bytes()).collect();
        let tensor = self.add(&[len as u64], Format::F32, bytes);
        Vector {
            tensor,
            format: Format::F32,
            selection: Selection::all(len),
            spread: Spread::NONE,
            len,
            scale: 1.0,
            offset: 0.0,
        }
    }

    pub fn norm(&mut self, len: usize) -> Norm {
        Norm { gain: self.vector(len, [0.2, 1.0]), epsilon: 1e-2 }
    }

    /// A random matrix, scaled so that its output is about as large as its input.
    pub fn matrix(&mut self, format: Format, [rows, columns]: [usize; 2]) -> Matrix {
        let mut bytes = vec![0; format.bytes_for(rows * columns)];
        format.fill_random(self.random.random(), 0, (columns as f32).sqrt().recip(), &mut bytes);
        let tensor = self.add(&[columns as u64, rows as u64], format, bytes);
        Matrix { tensor, further: [].into(), format, selection: Selection::all(rows), rows, columns, rearranged: None }
    }

    pub fn linear(&mut self, format: Format, shape: [usize; 2], biased: bool) -> Linear {
        Linear { matrix: self.matrix(format, shape), bias: biased.then(|| self.vector(shape[0], [-1.0, 1.0])) }
    }

    pub fn delta_net(&mut self, [key_heads, value_heads, size]: [usize; 3], tiled: bool) -> DeltaNet {
        let taps = self.vector((2 * key_heads + value_heads) * size * TAPS, [-1.0, 1.0]);
        let (decay, alpha_bias) = (self.vector(value_heads, [-0.5, 0.0]), self.vector(value_heads, [-1.0, 1.0]));
        DeltaNet { key_heads, value_heads, size, tiled, taps, decay, alpha_bias, norm: self.norm(size) }
    }

    pub fn values(&self, vector: &Vector) -> Vec<f64> {
        widened(&vector.read(&self.file).unwrap())
    }

    /// `[rows, columns]`
    pub fn weights(&self, matrix: &Matrix) -> Vec<f64> {
        let (mut bytes, mut weights) = (Vec::new(), vec![0.0; matrix.rows * matrix.columns]);
        matrix.read_rows(&self.file, 0..matrix.rows, &mut bytes).unwrap();
        matrix.format.decode(&bytes, &mut weights);
        widened(&weights)
    }

    fn add(&self, dims: &[u64], format: Format, bytes: Vec<u8>) -> Tensor {
        let mut tensors = self.tensors.lock().unwrap();
        tensors.push(bytes);
        header(&(tensors.len() - 1).to_string(), dims, format).tensors()[0].clone()
    }
}

fn header(name: &str, dims: &[u64], format: Format) -> Header {
    let mut bytes = Vec::new();
    Writer::new(&mut bytes, &Metadata::default(), [(name, dims, format)]).unwrap();
    Header::parse(&bytes).unwrap()
}

pub fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}
