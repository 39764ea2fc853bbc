//! Ministral 3, Devstral 2 and Mistral Small 3: Llama's layers, where YaRN may have a magnitude of its own, and queries
//! may grow each time that the text has filled the original context again.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Builder, RopeLayout};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let mut attention = keys::attention(model, RopeLayout::Adjacent)?;
    let rope = &mut attention.rope;
    if let (Some(_), Some(multiplier)) = (rope.yarn, model.optional_positive("rope.scaling.yarn_log_multiplier")?) {
        rope.magnitude /= keys::yarn_magnitude(rope.stretch, 0.1 * multiplier);
    }
    if let Some(rate) = model.optional_positive("attention.temperature_scale")? {
        rope.query_growth = Some((model.count("rope.scaling.original_context_length")?, rate));
    }
    blocks::pre_norm_decoder(model, keys::norm_epsilon(model)?, |_| Ok(attention.clone()))
}
