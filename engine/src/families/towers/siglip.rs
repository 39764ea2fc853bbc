//! SigLIP, which looks at a square of one size. Gemma 3 stretches an image to that and averages neighbouring patches.
//! SmolVLM and Idefics3 cut it into such squares, and put neighbouring patches side by side.

use super::{Setting, blocks};
use crate::program::{
    Axes, Builder, Design, ImageLayout, Level, Linear, Merging, Mutual, Positions, Rearranged, Sizing, Value,
};
use crate::{Error, Result};

/// The vocabulary names rows and columns up to this one.
const MOST_TILES_ACROSS: usize = 6;

pub fn gemma3(tower: &mut Builder<'_>, setting: &Setting<'_>) -> Result<Design> {
    let merge = tower.count_or("projector.scale_factor", 4)?;
    let layout = blocks::layout(tower, merge, ["<start_of_image>", "<end_of_image>"])?;
    let (side, positions, source) = encoder(tower, &layout)?;
    let (width, epsilon) = (tower.width(), blocks::epsilon(tower)?);
    let projector = blocks::projector(tower, 1, |stage| {
        let x = stage.rms_norm(Value::RESIDUAL, "mm.soft_emb_norm", epsilon)?;
        let columns = stage.model.columns_of("mm.input_projection.weight").unwrap_or(setting.program.width);
        let stored = stage.model.flattened("mm.input_projection.weight", columns, width)?;
        let matrix = Rearranged { is_transposed: true, ..Rearranged::of(stored) }.into_matrix();
        Ok(stage.matmul(x, Linear { matrix, bias: None }))
    })?;
    let layout = ImageLayout { sizing: Sizing::Square { side }, gap: "\n\n", mutual: Mutual::Everywhere, ..layout };
    let levels = vec![Level { source, projector }];
    Ok(Design { layout, positions, merging: Merging::Mean, levels, model_axes: Axes::Time })
}

pub fn idefics3(tower: &mut Builder<'_>, setting: &Setting<'_>) -> Result<Design> {
    let layout = blocks::layout(tower, tower.count("projector.scale_factor")?, ["<fake_token_around_image>"; 2])?;
    let (side, positions, source) = encoder(tower, &layout)?;
    let projector =
        blocks::projector(tower, layout.merge.pow(2), |stage| stage.linear(Value::RESIDUAL, "mm.model.fc", None))?;
    // Files from before llama.cpp cut images up give no size for that.
    let tile = tower.count("image_size")?;
    let longest = tower.count_or("preproc_image_size", tile)?;
    if !longest.is_multiple_of(tile) || longest / tile > MOST_TILES_ACROSS {
        return Err(tower.variant(format_args!("images of {longest} pixels in tiles of {tile}")));
    }
    let fits = |across: &usize| (across * across + 1) * side * side <= setting.image_tokens.unwrap_or(usize::MAX);
    let sizing = Sizing::Tiled { side, across: (2..=longest / tile).rfind(fits).unwrap_or(1) };
    let (layout, levels) = (ImageLayout { sizing, ..layout }, vec![Level { source, projector }]);
    Ok(Design { layout, positions, merging: Merging::SideBySide, levels, model_axes: Axes::Time })
}

/// Adds all but the projector. Returns the tokens along the square's side, its positions, and the last stage.
fn encoder(tower: &mut Builder<'_>, layout: &ImageLayout) -> Result<(usize, Positions, usize)> {
    let (pixels, token) = (tower.count("image_size")?, layout.patch * layout.merge);
    if !pixels.is_multiple_of(token) {
        return Err(Error::InvalidModel(format!(
            "its tower's {pixels} pixels are no whole number of tokens of {token}"
        )));
    }
    let side = pixels / layout.patch;
    let table = tower.matrix("position_embd.weight", tower.width(), Some(side * side), 1)?;
    blocks::patches(tower, layout, |stage| blocks::convolution(stage, Value::RESIDUAL, layout, ""))?;
    let (attention, head) = blocks::attention(tower)?;
    blocks::transformer(tower, &attention, head)?;
    Ok((pixels / token, Positions::Square { table, side }, blocks::final_norm(tower)?))
}
