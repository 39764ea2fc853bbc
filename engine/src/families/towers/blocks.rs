//! The building blocks that towers share.
//!
//! Kernels take rows and heads in multiples of 32, and towers have heads of 72 and networks of 4,304. So weights are
//! padded with zeros as they are read, which changes no result.

use crate::families::blocks::query_key_value;
use crate::program::{
    Attention, Builder, ImageLayout, Keys, Linear, Mutual, Role, Rope, RopeLayout, Sizing, Spread, StageBuilder, Value,
    WIDTH_MULTIPLE,
};
use crate::{Error, Result};

/// The most pixels along a patch's side, and patches along a token's.
const MAX_PATCH: usize = 64;
const MAX_MERGE: usize = 8;

/// Makes each `run` as long as kernels need it.
pub fn padding(run: usize) -> Spread {
    Spread::padding(run, run.next_multiple_of(WIDTH_MULTIPLE))
}

pub fn epsilon(tower: &Builder<'_>) -> Result<f32> {
    tower.positive("attention.layer_norm_epsilon", Some(1e-6))
}

/// The layout of a tower with these `markers`. Its tokens are `merge` patches wide, and its images are one such token.
pub fn layout(tower: &Builder<'_>, merge: usize, markers: [&'static str; 2]) -> Result<ImageLayout> {
    let patch = tower.count("patch_size")?;
    if patch > MAX_PATCH || merge > MAX_MERGE {
        return Err(tower.variant(format_args!("tokens of {merge} patches of {patch} pixels")));
    }
    let [mean, deviation] = colours(tower, [0.5; 2])?;
    let (sizing, mutual) = (Sizing::Square { side: 1 }, Mutual::Nowhere);
    Ok(ImageLayout { patch, merge, sizing, frames: 1, mean, deviation, markers, gap: "", mutual, is_spatial: false })
}

/// Each colour's mean and deviation. Ollama leaves out the `usual` ones.
pub fn colours(tower: &Builder<'_>, usual: [f32; 2]) -> Result<[[f32; 3]; 2]> {
    let of = |key, usual, least: f32| match tower.key::<Vec<f32>>(key)?.unwrap_or_default()[..] {
        [] => Ok([usual; 3]),
        [red, green, blue] if [red, green, blue].iter().all(|value| (least..f32::MAX).contains(value)) => {
            Ok([red, green, blue])
        }
        ref other => Err(Error::InvalidModel(format!("its tower's {key} is {:?}", &other[..other.len().min(4)]))),
    };
    Ok([of("image_mean", usual[0], f32::MIN)?, of("image_std", usual[1], f32::MIN_POSITIVE)?])
}

/// Adds the empty input stage, and the stage that `embeds` each patch's pixels.
pub fn patches(
    tower: &mut Builder<'_>,
    layout: &ImageLayout,
    embeds: impl FnOnce(&mut StageBuilder<'_, '_>) -> Result<Value>,
) -> Result<()> {
    tower.stream = padding(layout.patch_len()).padded;
    tower.stage(Role::Input, |_| Ok(Value::RESIDUAL))?;
    tower.stage(Role::Bridge, embeds).map(drop)
}

/// A convolution whose stride is its size, which is a matrix. `suffix` ends the name of its weights.
pub fn convolution(stage: &mut StageBuilder<'_, '_>, x: Value, layout: &ImageLayout, suffix: &str) -> Result<Value> {
    let (len, width) = (layout.patch_len(), stage.model.width());
    let matrix = stage.model.flattened(&format!("patch_embd.weight{suffix}"), len, width)?;
    let bias = if suffix.is_empty() { stage.optional_vector("patch_embd.bias", &[width])? } else { None };
    Ok(stage.matmul(x, Linear { matrix, bias }.spread(Spread::NONE, padding(len))))
}

/// Attention of every patch to every other, with no RoPE, and how its heads are padded.
pub fn attention(tower: &mut Builder<'_>) -> Result<(Attention, Spread)> {
    let (width, heads) = (tower.width(), tower.count("attention.head_count")?);
    if !width.is_multiple_of(heads) {
        return Err(Error::InvalidModel(format!("its tower's {heads} heads cannot share a width of {width}")));
    }
    let head = padding(width / heads);
    let attention = Attention {
        scale: (head.run as f32).sqrt().recip(),
        is_bidirectional: true,
        ..Attention::plain(heads, heads, head.padded, Rope::plain(RopeLayout::Adjacent, 0, 1.0))
    };
    Ok((attention, head))
}

/// The matrix `name` as the file has it, with its bias, although its `columns` may be no multiple of 32.
pub fn unpadded(stage: &mut StageBuilder<'_, '_>, name: &str, columns: usize, rows: usize) -> Result<Linear> {
    let matrix = stage.model.flattened(&stage.full_name(&format!("{name}.weight")), columns, rows)?;
    Ok(Linear { matrix, bias: stage.optional_vector(&format!("{name}.bias"), &[rows])? })
}

/// The layers of a vision transformer: LayerNorm before each branch, biases, and GELU in its tanh form. Returns each
/// layer's last stage.
pub fn transformer(tower: &mut Builder<'_>, attention: &Attention, head: Spread) -> Result<Vec<usize>> {
    let (width, layers, epsilon) = (tower.width(), tower.layers()?, epsilon(tower)?);
    let add_layer = |layer| {
        tower.stage(Role::Attention { layer }, |stage| {
            let x = stage.layer_norm(Value::RESIDUAL, "ln1", epsilon)?;
            let linears = query_key_value(stage, x, width, width)?;
            let [query, key, value] = linears.map(|linear| stage.matmul(x, linear.spread(head, Spread::NONE)));
            let mixed = stage.attention(query, Keys::Own { key, value }, None, attention.clone())?;
            let output = stage.weights("attn_out", width, Some(width), 1)?;
            let x = stage.matmul(mixed, output.spread(Spread::NONE, head));
            Ok(stage.add(Value::RESIDUAL, x))
        })?;
        tower.stage(Role::FeedForward { layer }, |stage| {
            let x = stage.layer_norm(Value::RESIDUAL, "ln2", epsilon)?;
            let up = stage.weights("ffn_up", width, None, 1)?;
            let hidden = padding(up.matrix.rows);
            let down = unpadded(stage, "ffn_down", hidden.run, width)?;
            let x = stage.matmul(x, up.spread(hidden, Spread::NONE));
            let x = stage.tanh_gelu(x);
            let x = stage.matmul(x, down.spread(Spread::NONE, hidden));
            Ok(stage.add(Value::RESIDUAL, x))
        })
    };
    (0..layers).map(add_layer).collect()
}

/// Adds the LayerNorm that follows the last layer, and returns its stage.
pub fn final_norm(tower: &mut Builder<'_>) -> Result<usize> {
    let epsilon = epsilon(tower)?;
    tower.stage(Role::Bridge, |stage| stage.layer_norm(Value::RESIDUAL, "post_ln", epsilon))
}

/// Adds a projector of rows that are `patches` wide, and returns its stage.
pub fn projector(
    tower: &mut Builder<'_>,
    patches: usize,
    build: impl FnOnce(&mut StageBuilder<'_, '_>) -> Result<Value>,
) -> Result<usize> {
    tower.stream = patches * tower.width();
    tower.stage(Role::Projector, build)
}
