//! Puts a view's features into the residual stream of a batch, which has that view's rows and no others.

use super::devices::Devices;
use crate::program::Batch;

/// The batch's rows of one level of its view's features, as `[rows, width]`. It is `None` past the last level, and for text.
pub fn level(batch: &Batch, level: usize, width: usize) -> Option<&[f32]> {
    let sequence = &batch.sequences[0];
    let view = sequence.sight.view.as_ref()?;
    let first = level * view.grid.len() + sequence.position - view.start;
    view.features.as_deref()?.get(first * width..(first + sequence.tokens()) * width)
}

/// The stage after which each further level is added, with that level. Each layer has two stages.
pub fn stops(batch: &Batch, width: usize) -> impl Iterator<Item = (usize, &[f32])> {
    (1..).map_while(move |index| Some((2 * index, level(batch, index, width)?)))
}

/// Gemma 4's layers read the embedding again, so there too the features take its place.
pub fn replace_in_tables(devices: &Devices, features: &[f32], table_rows: &mut [f32]) {
    for (table, factor) in devices.embedding_factors.iter().enumerate().filter_map(|(at, own)| Some((at, (*own)?))) {
        let rows = &mut table_rows[devices.tables.place(table, features.len() / devices.width)];
        rows.iter_mut().zip(features).for_each(|(value, feature)| *value = feature * factor);
    }
}
