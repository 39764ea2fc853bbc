//! The tower of Qwen3-VL and Qwen3.5. It takes an image at its own size, and has RoPE by rows and columns beside its
//! learned positions. Qwen3-VL also projects the output of a few inner layers, for its model's first layers.

use super::{Setting, blocks};
use crate::program::{
    Attention, Axes, Builder, Design, ImageLayout, Level, Merging, Positions, Rope, RopeLayout, Sizing, StageBuilder,
    Value,
};
use crate::{Error, Result};

/// The tokens of an image. The checkpoints have the same least, and a most of 16,384 that Ollama lowers to this too.
const LEAST_TOKENS: usize = 64;
const USUAL_TOKENS: usize = 2048;

pub fn build(tower: &mut Builder<'_>, setting: &Setting<'_>) -> Result<Design> {
    let layout =
        blocks::layout(tower, tower.count_or("spatial_merge_size", 2)?, ["<|vision_start|>", "<|vision_end|>"])?;
    let most = setting.most_tokens(USUAL_TOKENS, layout.merge);
    // The convolution spans two frames of a video. llama.cpp has a tensor for each.
    let has_two = tower.has("patch_embd.weight.1");
    let (sizing, frames) = (Sizing::Nearest { least: LEAST_TOKENS.min(most), most }, if has_two { 1 } else { 2 });
    let layout = ImageLayout { sizing, frames, is_spatial: true, ..layout };
    blocks::patches(tower, &layout, |stage| {
        let first = blocks::convolution(stage, Value::RESIDUAL, &layout, "")?;
        let second = has_two.then(|| blocks::convolution(stage, Value::RESIDUAL, &layout, ".1")).transpose()?;
        Ok(second.map_or(first, |second| stage.add(first, second)))
    })?;
    let table = tower.matrix("position_embd.weight", tower.width(), None, 1)?;
    let side = table.rows.isqrt();
    if side * side != table.rows {
        return Err(Error::InvalidModel(format!("its tower's {} positions are no square", table.rows)));
    }

    let (attention, head) = blocks::attention(tower)?;
    let rope = Rope::plain(RopeLayout::HalfSplit, head.run, tower.positive("rope.freq_base", Some(10_000.0))?);
    let attention = Attention { rope: Rope { axes: Axes::Halves { is_row_first: true }, ..rope }, ..attention };
    let layers = blocks::transformer(tower, &attention, head)?;
    let (source, patches, epsilon) = (blocks::final_norm(tower)?, layout.merge.pow(2), blocks::epsilon(tower)?);
    let projector = blocks::projector(tower, patches, |stage| network(stage, Value::RESIDUAL, ["mm.0", "mm.2"], None))?;
    let (mut levels, width) = (vec![Level { source, projector }], tower.stream);
    for (layer, source) in layers.into_iter().enumerate() {
        let [norm, up, down] = ["norm", "fc1", "fc2"].map(|own| format!("deepstack.{layer}.{own}"));
        if tower.has(&format!("{norm}.weight")) {
            let projector = blocks::projector(tower, patches, |stage| {
                let x = stage.layer_norm(Value::RESIDUAL, &norm, epsilon)?;
                network(stage, x, [&up, &down], Some(width))
            })?;
            levels.push(Level { source, projector });
        }
    }
    let (positions, model_axes) = (Positions::Square { table, side }, model_axes(setting)?);
    Ok(Design { layout, positions, merging: Merging::SideBySide, levels, model_axes })
}

fn network(stage: &mut StageBuilder<'_, '_>, x: Value, [up, down]: [&str; 2], width: Option<usize>) -> Result<Value> {
    let x = stage.linear(x, up, None)?;
    let x = stage.gelu(x);
    stage.linear(x, down, width)
}

/// How the language model's pairs are shared among time, rows and columns. Some of Ollama's files do not say.
fn model_axes(Setting { file, program, .. }: &Setting<'_>) -> Result<Axes> {
    let mut sections = Vec::new();
    for key in ["rope.dimension_sections", "rope.mrope_section", "mrope_sections"] {
        sections = if sections.is_empty() { file.key::<Vec<u32>>(key)?.unwrap_or_default() } else { sections };
    }
    let dimensions = program.stages.iter().find_map(|stage| Some(stage.attention()?.0.rope.dimensions));
    let [rows, columns] = match (&sections[..], dimensions) {
        (&[_, rows, columns] | &[_, rows, columns, 0], _) => [rows as usize, columns as usize],
        ([], Some(128)) => [20, 20],
        ([], Some(64)) => [11, 10],
        _ => return Err(file.variant("no three sections of RoPE, which images need")),
    };
    Ok(Axes::Interleaved { rows, columns })
}
