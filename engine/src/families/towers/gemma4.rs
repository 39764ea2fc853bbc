//! Gemma 4's towers, which make an image as large as a budget of tokens allows. The usual one has Gemma's own layers,
//! with RoPE by columns and rows. The 12B's has no layers: a token is a projection of its pixels.

use super::{Setting, blocks};
use crate::program::{
    Activation, Attention, Axes, Builder, Design, ImageLayout, Keys, Level, Linear, Merging, Mutual, Norm, Positions,
    Rearranged, Role, Rope, RopeLayout, Sizing, Spread, StageBuilder, Value, Vector,
};
use crate::{Error, Result};

const USUAL_TOKENS: usize = 280;
const ROPE_BASE: f32 = 100.0;

pub fn build(tower: &mut Builder<'_>, setting: &Setting<'_>) -> Result<Design> {
    let (width, epsilon, mut layout) = (tower.width(), blocks::epsilon(tower)?, layout(tower, setting)?);
    // The tower doubles a pixel's value, and takes 1 from that.
    layout.deviation = layout.deviation.map(|deviation| deviation / 2.0);
    layout.mean = std::array::from_fn(|colour| layout.mean[colour] + layout.deviation[colour]);
    blocks::patches(tower, &layout, |stage| blocks::convolution(stage, Value::RESIDUAL, &layout, ""))?;
    let ((attention, head), mut source) = (blocks::attention(tower)?, 0);
    if !head.run.is_multiple_of(8) {
        return Err(tower.variant(format_args!("heads of {}", head.run)));
    }
    for layer in 0..tower.layers()? {
        tower.stage(Role::Attention { layer }, |stage| {
            let x = stage.rms_norm(Value::RESIDUAL, "ln1", epsilon)?;
            let x = self_attention(stage, x, &attention, head, epsilon)?;
            let x = stage.rms_norm(x, "attn_post_norm", epsilon)?;
            Ok(stage.add(Value::RESIDUAL, x))
        })?;
        source = tower.stage(Role::FeedForward { layer }, |stage| {
            let x = stage.rms_norm(Value::RESIDUAL, "ln2", epsilon)?;
            let x = feed_forward(stage, x)?;
            let x = stage.rms_norm(x, "ffn_post_norm", epsilon)?;
            let x = stage.add(Value::RESIDUAL, x);
            Ok(stage.optional_vector("out_scale.weight", &[1])?.map_or(x, |factor| stage.scale(x, factor)))
        })?;
    }
    let standard = match tower.optional_vector("std_bias", &[width])? {
        Some(bias) => Some([bias, tower.vector("std_scale", &[width])?].into()),
        None => None,
    };
    finish(tower, setting, layout, source, Merging::NormedMean { scale: (width as f32).sqrt(), standard, epsilon })
}

pub fn unified(tower: &mut Builder<'_>, setting: &Setting<'_>) -> Result<Design> {
    /// Its LayerNorms have PyTorch's default.
    const EPSILON: f32 = 1e-5;
    let layout = layout(tower, setting)?;
    let layout = ImageLayout { patch: layout.patch * layout.merge, merge: 1, ..layout };
    if blocks::padding(layout.patch_len()).padded != layout.patch_len() {
        return Err(tower.variant(format_args!("a norm of patches of {} pixels", layout.patch)));
    }
    blocks::patches(tower, &layout, |stage| {
        let x = stage.layer_norm(Value::RESIDUAL, "patch_norm.1", EPSILON)?;
        let x = blocks::convolution(stage, x, &layout, "")?;
        stage.layer_norm(x, "patch_norm.2", EPSILON)
    })?;
    let source = tower.stage(Role::Bridge, |stage| stage.layer_norm(Value::RESIDUAL, "patch_norm.3", EPSILON))?;
    finish(
        tower,
        setting,
        layout,
        source,
        Merging::NormedMean { scale: 1.0, standard: None, epsilon: blocks::epsilon(tower)? },
    )
}

fn layout(tower: &Builder<'_>, setting: &Setting<'_>) -> Result<ImageLayout> {
    let layout = blocks::layout(tower, tower.count_or("projector.scale_factor", 3)?, ["<|image>", "<image|>"])?;
    let [mean, deviation] = blocks::colours(tower, [0.0, 1.0])?;
    // No key says that E2B and E4B are causal throughout. They are those with an input for each layer.
    let mutual = if setting.program.tables.is_empty() { Mutual::InWindows } else { Mutual::Nowhere };
    Ok(ImageLayout { mean, deviation, mutual, ..layout })
}

fn finish(
    tower: &mut Builder<'_>,
    setting: &Setting<'_>,
    mut layout: ImageLayout,
    source: usize,
    merging: Merging,
) -> Result<Design> {
    let table = tower.matrix("position_embd.weight", tower.width(), None, 2)?;
    // All the tokens of a sliver are along one side, and each of their patches needs a position.
    layout.sizing = match setting.most_tokens(USUAL_TOKENS, layout.merge).min(table.rows / 2 / layout.merge) {
        0 => return Err(Error::InvalidModel(format!("its tower has only {} positions", table.rows))),
        area => Sizing::Filling { area },
    };
    let projector = blocks::projector(tower, 1, |stage| stage.linear(Value::RESIDUAL, "mm.input_projection", None))?;
    let (positions, levels) = (Positions::Crossed { table }, vec![Level { source, projector }]);
    Ok(Design { layout, positions, merging, levels, model_axes: Axes::Time })
}

fn self_attention(
    stage: &mut StageBuilder<'_, '_>,
    x: Value,
    attention: &Attention,
    head: Spread,
    epsilon: f32,
) -> Result<Value> {
    // Each half of a head is paired within itself. With its middle quarters swapped, the pairs are the usual ones.
    let (width, rotated) = (stage.width(x), Spread { swaps_quarters: true, ..head });
    let mut project = |name, rows| {
        let linear = stage.weights(name, width, Some(width), 1)?.spread(rows, Spread::NONE);
        limited(stage, x, name, linear, 1.0)
    };
    let (query, key, value) = (project("attn_q", rotated)?, project("attn_k", rotated)?, project("attn_v", head)?);
    // A head's norm counts its padding, so its result is too large by the inverse of `scale`.
    let share = head.run as f32 / head.padded as f32;
    let (epsilon, scale) = (epsilon * share, share.sqrt());
    let mut norm = |name| -> Result<_> {
        Ok(Some(Norm { gain: Vector { scale, ..stage.vector(name, &[head.run])? }.spread(rotated), epsilon }))
    };
    let rope = Rope::plain(RopeLayout::HalfSplit, head.run, ROPE_BASE);
    let attention = Attention {
        scale: 1.0,
        query_norm: norm("attn_q_norm.weight")?,
        key_norm: norm("attn_k_norm.weight")?,
        value_norm: Some(epsilon),
        rope: Rope { axes: Axes::Halves { is_row_first: false }, ..rope },
        ..attention.clone()
    };
    let mixed = stage.attention(query, Keys::Own { key, value }, None, attention)?;
    let Linear { matrix, bias } = stage.weights("attn_out", width, Some(width), 1)?;
    let matrix = Rearranged { columns: head, scale, ..Rearranged::of(matrix) }.into_matrix();
    limited(stage, mixed, "attn_out", Linear { matrix, bias }, scale.recip())
}

fn feed_forward(stage: &mut StageBuilder<'_, '_>, x: Value) -> Result<Value> {
    let width = stage.width(x);
    let gate = stage.weights("ffn_gate", width, None, 1)?;
    let hidden = blocks::padding(gate.matrix.rows);
    let up = stage.weights("ffn_up", width, Some(hidden.run), 1)?;
    let down = blocks::unpadded(stage, "ffn_down", hidden.run, width)?;
    let gate = limited(stage, x, "ffn_gate", gate.spread(hidden, Spread::NONE), 1.0)?;
    let up = limited(stage, x, "ffn_up", up.spread(hidden, Spread::NONE), 1.0)?;
    let x = stage.gated_activation(gate, up, Activation::Gelu);
    limited(stage, x, "ffn_down", down.spread(Spread::NONE, hidden), 1.0)
}

/// A matmul whose input and output are kept within the limits that E2B and E4B have. `x` is too large by `scale`.
fn limited(stage: &mut StageBuilder<'_, '_>, x: Value, name: &str, linear: Linear, scale: f32) -> Result<Value> {
    let clamp = |stage: &mut StageBuilder<'_, '_>, x, side: &str, scale| -> Result<Value> {
        let Some(least) = stage.optional_vector(&format!("{name}.{side}_min"), &[1])? else { return Ok(x) };
        let limits = [least, stage.vector(&format!("{name}.{side}_max"), &[1])?];
        Ok(stage.clamp(x, limits.map(|limit| Vector { scale, ..limit })))
    };
    let x = clamp(stage, x, "input", scale)?;
    let x = stage.matmul(x, linear);
    clamp(stage, x, "output", 1.0)
}
