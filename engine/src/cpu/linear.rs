use super::matmul::Tiles;
use crate::Result;
use crate::program::{Linear, WeightReader};

pub struct LoadedLinear {
    pub matrix: Tiles,
    pub bias: Option<Vec<f32>>,
}

impl LoadedLinear {
    pub fn load(Linear { matrix, bias }: &Linear, reader: &WeightReader<'_>) -> Result<Self> {
        let shape = [matrix.rows, matrix.columns];
        Ok(Self {
            matrix: Tiles::load(matrix.format, shape, |rows, into| reader.read_rows(matrix, rows, into))?,
            bias: bias.as_ref().map(|bias| bias.read(reader.file)).transpose()?,
        })
    }
}
