//! Weights on the host, before a kernel takes them.

use std::fmt;
use std::ops::Range;

use onecopy_loader::gguf::{Metadata, Tensor, Writer};

use crate::gpu::execute::interleave::Source;
use crate::program::{MAX_DIMENSION, Matrix, Selection, Spread, Vector, WIDTH_MULTIPLE, has_shape};
use crate::{Error, Format, Gguf, Header, Result};

/// A matrix in one of GGUF's formats, borrowed until a kernel has been made from it.
///
/// A row is a multiple of 32 long, and whole blocks of its format. Neither side is above 4,194,304.
///
/// ```
/// use onecopy::{Format, kernels::Weights};
///
/// let bytes = Format::Q8_0.encode(&[0.5; 3 * 64]).expect("Q8_0 has an encoder");
/// assert!(Weights::from_bytes(Format::Q8_0, 3, 64, &bytes).is_ok());
/// assert!(Weights::from_bytes(Format::Q8_0, 4, 64, &bytes).is_err());
/// ```
#[derive(Clone)]
pub struct Weights<'a> {
    pub(super) matrix: Matrix,
    data: Data<'a>,
}

#[derive(Clone, Copy)]
enum Data<'a> {
    Bytes(&'a [u8]),
    File(&'a Gguf),
}

impl<'a> Weights<'a> {
    /// `bytes` are one row after another, as a GGUF file has them.
    ///
    /// # Errors
    /// [`Error::InvalidShape`] if the shape is outside the limits, or takes another number of bytes.
    pub fn from_bytes(format: Format, rows: usize, columns: usize, bytes: &'a [u8]) -> Result<Self> {
        check_shape(format, rows, columns)?;
        let matrix = whole(unfiled_tensor(format, rows, columns)?, format, rows, columns);
        if matrix.bytes() != bytes.len() as u64 {
            let (needed, given) = (matrix.bytes(), bytes.len());
            return Err(Error::InvalidShape(format!("{rows}×{columns} of {format} are {needed} bytes, not {given}")));
        }
        Ok(Self { matrix, data: Data::Bytes(bytes) })
    }

    /// The tensor `name`. A vector is a matrix of one row. Nothing is read yet.
    ///
    /// ```no_run
    /// let file = onecopy::Gguf::open("model.gguf")?;
    /// let queries = onecopy::kernels::Weights::from_gguf(&file, "blk.0.attn_q.weight")?;
    /// # Ok::<(), onecopy::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchTensor`], [`Error::Unsupported`] for its type, or [`Error::InvalidShape`].
    pub fn from_gguf(file: &'a Gguf, name: &str) -> Result<Self> {
        let tensor = file.header().tensor(name).ok_or_else(|| Error::NoSuchTensor(name.into()))?;
        let format = tensor.kind.format().ok_or_else(|| Error::Unsupported(format!("tensor type {}", tensor.kind)))?;
        let [columns, rows] = [0, 1].map(|axis| tensor.dims.get(axis).map_or(1, |&side| side as usize));
        if !has_shape(tensor, &[columns, rows]) {
            return Err(Error::InvalidShape(format!("tensor {name:?} of shape {:?} is no matrix", tensor.dims)));
        }
        check_shape(format, rows, columns)?;
        Ok(Self { matrix: whole(tensor.clone(), format, rows, columns), data: Data::File(file) })
    }
}

impl fmt::Debug for Weights<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Matrix { format, rows, columns, .. } = &self.matrix;
        f.debug_struct("Weights").field("format", format).field("rows", rows).field("columns", columns).finish()
    }
}

fn check_shape(format: Format, rows: usize, columns: usize) -> Result<()> {
    let multiple = format.block_weights().next_multiple_of(WIDTH_MULTIPLE);
    if [rows, columns].iter().all(|side| (1..=MAX_DIMENSION).contains(side)) && columns.is_multiple_of(multiple) {
        return Ok(());
    }
    Err(Error::InvalidShape(format!(
        "{rows}×{columns} of {format}: a side must be from 1 to {MAX_DIMENSION}, and a row a multiple of {multiple} long"
    )))
}

fn whole(tensor: Tensor, format: Format, rows: usize, columns: usize) -> Matrix {
    Matrix { further: [].into(), tensor, format, selection: Selection::all(rows), rows, columns, rearranged: None }
}

/// What a header would say of a matrix that is in no file.
fn unfiled_tensor(format: Format, rows: usize, columns: usize) -> Result<Tensor> {
    let mut header = Vec::new();
    Writer::new(&mut header, &Metadata::default(), [("weights", [columns as u64, rows as u64], format)])
        .map_err(|error| Error::InvalidShape(error.to_string()))?;
    Ok(Header::parse(&header)?.tensors()[0].clone())
}

/// One kernel's weights. They may come from different places, so each counts as a shard of its own.
pub(super) struct Shards<'a>(pub &'a [Weights<'a>]);

impl Shards<'_> {
    pub fn matrix(&self, shard: usize) -> Matrix {
        let mut matrix = self.0[shard].matrix.clone();
        matrix.tensor.shard = shard;
        matrix
    }

    /// The matrix at index `shard`, which has one row, as a vector.
    pub fn vector(&self, shard: usize) -> Vector {
        let Matrix { tensor, format, columns, .. } = self.matrix(shard);
        Vector {
            tensor,
            format,
            selection: Selection::all(columns),
            spread: Spread::NONE,
            len: columns,
            scale: 1.0,
            offset: 0.0,
        }
    }

    fn read(&self, shard: usize, rows: Range<usize>, into: &mut Vec<u8>) -> Result<()> {
        let Weights { matrix, data } = &self.0[shard];
        match data {
            Data::Bytes(bytes) => {
                bytes[rows.start * matrix.row_bytes()..rows.end * matrix.row_bytes()].clone_into(into);
                Ok(())
            }
            Data::File(file) => matrix.read_rows(file, rows, into),
        }
    }
}

impl Source for Shards<'_> {
    fn rows(&self, matrix: &Matrix, rows: Range<usize>, into: &mut Vec<u8>) -> Result<()> {
        self.read(matrix.tensor.shard, rows, into)
    }

    fn values(&self, vector: &Vector) -> Result<Vec<f32>> {
        let (mut bytes, mut values) = (Vec::new(), vec![0.0; vector.len]);
        self.read(vector.tensor.shard, 0..1, &mut bytes)?;
        vector.format.decode(&bytes, &mut values);
        Ok(values)
    }
}
