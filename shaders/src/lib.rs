//! The WGSL kernels of onecopy, and the composer that specialises them.
//!
//! A [`Kernel`] is plain data: a file under `wgsl/kernels/` and every shape and offset that it is compiled for. This
//! crate knows no GPU API, so naga can validate every variant without a device.

mod attention;
mod codebooks;
mod compose;
mod cooperative;
mod decoder;
mod delta_net;
mod experts;
mod kernel;
mod matvec;
mod probe;
mod projection;
mod rowwise;
mod spirv;
mod tiled_attention;
mod unroll;

pub use attention::{Attention, HeadInputs, Heads, Latent, Merge, PAGE};
pub use compose::{recipe, sources};
pub use cooperative::{Matrices, Tiling};
pub use decoder::{Decoder, DecoderKind};
pub use delta_net::DeltaNet;
pub use experts::{ExpertStack, Grouping, Route};
pub use kernel::{Binding, Embed, Float, Kernel, LOGPROBS, Prepare, RowOrder, SAMPLING_CHUNK};
pub use matvec::MatVec;
pub use probe::{Probe, ProbeTask};
pub use projection::{Epilogue, Matmul, Norm, Operand, PackedMatrix, Part, Projection, Tier};
pub use rowwise::{Activation, Columns, Rowwise, Term};
pub use tiled_attention::{Rotate, TiledAttention};
