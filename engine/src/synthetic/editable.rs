//! A file's tensors in `f32`, which tests can change and write again.

use std::collections::BTreeMap;
use std::io::Write;

use onecopy_loader::gguf::{self, Gguf, Metadata, Writer};
use onecopy_loader::quant::Format;

pub type Tensors = BTreeMap<String, Tensor>;

#[derive(Debug, PartialEq)]
pub struct Tensor {
    pub dims: Vec<u64>,
    pub values: Vec<f32>,
}

impl Tensor {
    pub fn zeros(dims: &[u64]) -> Self {
        Self { dims: dims.to_vec(), values: vec![0.0; dims.iter().product::<u64>() as usize] }
    }

    pub fn random(seed: u64, dims: &[u64], spread: f32) -> Self {
        let mut tensor = Self::zeros(dims);
        Format::F32.fill_random(seed, 0, spread, bytemuck::cast_slice_mut(&mut tensor.values));
        tensor
    }
}

/// A tensor of `i32` keeps its bits.
pub fn read(file: &Gguf) -> Tensors {
    let decoded = |stored: &gguf::Tensor| {
        let (mut bytes, mut tensor) = (vec![0; stored.bytes as usize], Tensor::zeros(&stored.dims));
        file.read(stored, 0, &mut bytes).unwrap();
        stored.kind.format().unwrap_or(Format::F32).decode(&bytes, &mut tensor.values);
        (stored.name.clone(), tensor)
    };
    file.header().tensors().iter().map(decoded).collect()
}

pub fn write(keys: &Metadata, tensors: &Tensors) -> Vec<u8> {
    let listed = tensors.iter().map(|(name, tensor)| (name, tensor.dims.clone(), Format::F32));
    let mut writer = Writer::new(Vec::new(), keys, listed).unwrap();
    tensors.values().for_each(|tensor| writer.write_all(bytemuck::cast_slice(&tensor.values)).unwrap());
    writer.finish().unwrap()
}
