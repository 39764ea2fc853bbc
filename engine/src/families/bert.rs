//! BERT and XLM-RoBERTa, and Nomic's BERT, which has RoPE and SwiGLU in place of learned positions and GELU. A LayerNorm
//! follows the embedding and each residual sum.

use super::{blocks, keys};
use crate::Result;
use crate::program::{Activation, Attention, Builder, Encoder, Pooling, Role, Rope, RopeLayout, StageBuilder, Value};

pub fn build(model: &mut Builder<'_>) -> Result<()> {
    let positions = model.matrix("position_embd.weight", model.width(), None, 1)?;
    let rope = Rope::plain(RopeLayout::Adjacent, 0, 1.0);
    let attention = Attention { rope, ..keys::attention(model, RopeLayout::Adjacent)? };
    post_norm_encoder(model, Encoder { positions: Some(positions), token_types: None }, attention, |stage, x| {
        let up = stage.linear(x, "ffn_up", None)?;
        let hidden = stage.gelu(up);
        stage.linear(hidden, "ffn_down", Some(stage.width(x)))
    })
}

pub fn nomic(model: &mut Builder<'_>) -> Result<()> {
    let attention = keys::attention(model, RopeLayout::HalfSplit)?;
    post_norm_encoder(model, Encoder::default(), attention, |stage, x| {
        blocks::feed_forward(stage, x, "", Activation::Silu)
    })
}

fn post_norm_encoder(
    model: &mut Builder<'_>,
    encoder: Encoder,
    attention: Attention,
    feed_forward: impl Fn(&mut StageBuilder<'_, '_>, Value) -> Result<Value>,
) -> Result<()> {
    let (width, epsilon) = (model.width(), model.positive("attention.layer_norm_epsilon", None)?);
    let types = model.rows_of("token_types.weight");
    let token_types = types.map(|types| model.vector("token_types.weight", &[width, types])).transpose()?;
    model.encoder = Some(Encoder { token_types, ..encoder });
    let attention = Attention { is_bidirectional: true, ..attention };

    blocks::input(model, 1.0)?;
    let mut embedding_norm = Some(model.layer_norm("token_embd_norm", width, epsilon)?);
    for layer in 0..model.layers()? {
        model.stage(Role::Attention { layer }, |stage| {
            // The input stage is only a lookup, so the first layer has its norm.
            let x = embedding_norm.take().map_or(Value::RESIDUAL, |norm| stage.centred_norm(Value::RESIDUAL, norm));
            let branch = blocks::self_attention(stage, x, attention.clone())?;
            let sum = stage.add(x, branch);
            stage.layer_norm(sum, "attn_output_norm", epsilon)
        })?;
        model.stage(Role::FeedForward { layer }, |stage| {
            let branch = feed_forward(stage, Value::RESIDUAL)?;
            let sum = stage.add(Value::RESIDUAL, branch);
            stage.layer_norm(sum, "layer_output_norm", epsilon)
        })?;
    }
    let ranks = model.pooling()? == Some(Pooling::Rank);
    if ranks && !model.has("cls.weight") {
        return Err(model.variant(
            "a classifier without its pooler, which llama.cpp's converter leaves out; run the checkpoint by its name",
        ));
    }
    blocks::pooled_output(model, None, if ranks { &["cls", "cls.output"] } else { &[] })
}
