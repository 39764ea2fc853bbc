//! Llama 2 and 3, and the many models stored as them, Mistral and Mixtral among them. Conversion has put each RoPE pair
//! side by side.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Builder, RopeLayout};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let attention = keys::attention(model, RopeLayout::Adjacent)?;
    blocks::pre_norm_decoder(model, keys::norm_epsilon(model)?, |_| Ok(attention.clone()))
}
