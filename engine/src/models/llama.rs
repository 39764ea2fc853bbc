//! Llama 2 and 3, and the many models stored as them. Conversion has put each RoPE pair side by side.

use super::blocks;
use crate::program::{Builder, RopeLayout};
use crate::{Error, Result};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    if let Some(experts @ 1..) = model.key::<u32>("expert_count")? {
        return Err(Error::Unsupported(format!("variant of llama: a mixture of {experts} experts")));
    }
    let attention = blocks::attention_from_keys(model, RopeLayout::Adjacent)?;
    blocks::pre_norm_decoder(model, &attention)
}
