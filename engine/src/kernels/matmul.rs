use onecopy_shaders::Epilogue;
use wgpu::{BufferSlice, CommandEncoder};

use super::operation::{INPUT, OUTPUT, Operation, Outline};
use super::weights::Shards;
use super::{Kernels, Weights};
use crate::gpu::lower::fused::{FusedOp, Project};
use crate::program::Linear;
use crate::{Error, Result};

/// The most matrices in one matmul, since each has code of its own in the shader.
const MAX_MATRICES: usize = 8;

/// Multiplies each token by a matrix on the device: `output[t][r] = Σ weights[r][c] · input[t][c]`.
///
/// ```no_run
/// use onecopy::kernels::{Kernels, Weights};
/// use onecopy::{Format, wgpu};
///
/// # fn f(kernels: &mut Kernels, bytes: &[u8], encoder: &mut wgpu::CommandEncoder, [x, y]: [wgpu::Buffer; 2]) -> onecopy::Result<()> {
/// let matmul = kernels.matmul(&[Weights::from_bytes(Format::Q4_K, 8192, 2048, bytes)?])?;
/// assert_eq!((matmul.input_width(), matmul.output_width()), (2048, 8192));
/// matmul.record(encoder, x.slice(..), y.slice(..), 1)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Matmul(Operation);

impl Kernels {
    /// Uploads a matrix, or up to 8 whose results go side by side in each row of the output, as [`Attention`] wants its
    /// queries, keys and values. Their formats may differ.
    ///
    /// ```no_run
    /// # use onecopy::kernels::{Kernels, Weights};
    /// # fn f(kernels: &mut Kernels, file: &onecopy::Gguf) -> onecopy::Result<()> {
    /// let [q, k, v] = ["q", "k", "v"].map(|part| Weights::from_gguf(file, &format!("blk.0.attn_{part}.weight")));
    /// let qkv = kernels.matmul(&[q?, k?, v?])?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidShape`] unless they have the same columns and, if there are several, multiples of 4 rows.
    ///
    /// [`Attention`]: super::Attention
    pub fn matmul(&mut self, matrices: &[Weights<'_>]) -> Result<Matmul> {
        let count = matrices.len();
        if !(1..=MAX_MATRICES).contains(&count) {
            return Err(Error::InvalidShape(format!("a matmul takes 1 to {MAX_MATRICES} matrices, not {count}")));
        }
        let shapes: Vec<_> = matrices.iter().map(|weights| [weights.matrix.rows, weights.matrix.columns]).collect();
        if count > 1 && shapes.iter().any(|&[rows, columns]| columns != shapes[0][1] || !rows.is_multiple_of(4)) {
            return Err(Error::InvalidShape(format!(
                "matrices of {shapes:?} rows and columns cannot go side by side: they need the same columns, and \
                 multiples of 4 rows"
            )));
        }
        let shards = Shards(matrices);
        let parts = (0..count).map(|shard| vec![Linear { matrix: shards.matrix(shard), bias: None }]).collect();
        let op = Project { input: INPUT, norm: None, parts, epilogue: Epilogue::Store, output: OUTPUT, routed: None };
        let outline = Outline::new(op.columns(), op.output_width());
        Operation::new(self, FusedOp::Project(op), outline, &shards).map(Matmul)
    }
}

impl Matmul {
    /// The numbers in one token's input: the columns.
    pub fn input_width(&self) -> usize {
        self.0.outline.input_width
    }

    /// The numbers in one token's output: the rows of all its matrices.
    pub fn output_width(&self) -> usize {
        self.0.outline.output_width
    }

    /// Records it for `tokens` tokens. Up to 8 take one pass over the weights in `f32`; more take the tiled kernel of
    /// [`Kernels::set_matmul_style`]. [The module](super#recording) has the rules and the errors.
    pub fn record(
        &self,
        encoder: &mut CommandEncoder,
        input: BufferSlice<'_>,
        output: BufferSlice<'_>,
        tokens: usize,
    ) -> Result<()> {
        self.0.record(encoder, input, output, tokens, 0)
    }
}
