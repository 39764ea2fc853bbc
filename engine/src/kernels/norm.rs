use wgpu::{BufferSlice, CommandEncoder};

use super::operation::{INPUT, OUTPUT, Operation, Outline};
use super::weights::Shards;
use super::{Kernels, Weights, require_positive};
use crate::gpu::lower::fused::{Formula, FusedOp, Place, Term};
use crate::program::{Matrix, Norm};
use crate::{Error, Result};

/// Normalises each token: `output = input / sqrt(mean(input²) + epsilon) · gain`.
///
/// ```no_run
/// use onecopy::kernels::{Kernels, Weights};
/// use onecopy::{Gguf, wgpu};
///
/// # fn f(kernels: &mut Kernels, file: &Gguf, encoder: &mut wgpu::CommandEncoder, [x, y]: [wgpu::Buffer; 2]) -> onecopy::Result<()> {
/// let norm = kernels.rms_norm(&Weights::from_gguf(file, "output_norm.weight")?, 1e-5)?;
/// norm.record(encoder, x.slice(..), y.slice(..), 4)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct RmsNorm(Operation);

impl Kernels {
    /// Uploads a norm's gain. [`RmsNorm`] has an example.
    ///
    /// # Errors
    /// [`Error::InvalidShape`] unless `gain` is one row, and [`Error::InvalidOption`] unless `epsilon` is finite and
    /// above zero.
    pub fn rms_norm(&mut self, gain: &Weights<'_>, epsilon: f32) -> Result<RmsNorm> {
        let Matrix { rows, columns: width, .. } = gain.matrix;
        if rows != 1 {
            return Err(Error::InvalidShape(format!("a norm's gain is one row, not {rows}")));
        }
        require_positive("epsilon", epsilon)?;
        let shards = Shards(std::slice::from_ref(gain));
        let norm = Norm { gain: shards.vector(0), epsilon };
        let terms = vec![Term::Row(Place::whole(INPUT, width)), Term::Norm(0, norm)];
        let op = FusedOp::Formula(Formula { terms, width, output: Place::whole(OUTPUT, width) });
        Operation::new(self, op, Outline::new(width, width), &shards).map(RmsNorm)
    }
}

impl RmsNorm {
    /// The numbers in one token's input, and in its output.
    pub fn width(&self) -> usize {
        self.0.outline.input_width
    }

    /// Records it for `tokens` tokens. [The module](super#recording) has the rules and the errors.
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
