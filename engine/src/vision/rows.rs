//! What the host does to a view's rows between a tower's stages. They are `[patches, width]`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use onecopy_loader::gguf::Gguf;

use crate::Result;
use crate::program::{Grid, Merging, Positions, Table};

impl Positions {
    pub fn add_to(&self, rows: &mut [f32], grid: Grid, file: &Gguf) -> Result<()> {
        let (Self::Square { table, .. } | Self::Crossed { table }) = self;
        let (width, table, mut read) = (table.columns, Table { matrix: table.clone(), scale: 1.0 }, HashMap::new());
        for (index, row) in rows.chunks_exact_mut(width).enumerate() {
            for (source, weight) in self.sources(grid, grid.cell(index)).into_iter().filter(|&(_, weight)| weight > 0.0)
            {
                if let Entry::Vacant(entry) = read.entry(source) {
                    table.look_up(file, &[source as u32], entry.insert(vec![0.0; width]))?;
                }
                row.iter_mut().zip(&read[&source]).for_each(|(value, position)| *value += position * weight);
            }
        }
        Ok(())
    }

    /// The rows of the table that make up one patch's position, each with its weight.
    fn sources(&self, grid: Grid, [row, column]: [usize; 2]) -> Vec<(usize, f32)> {
        let side = match *self {
            Self::Crossed { ref table } => return vec![(column, 1.0), (table.rows / 2 + row, 1.0)],
            Self::Square { side, .. } => side,
        };
        let neighbours = |at: usize, count: usize| {
            let (scaled, span) = (at * (side - 1), (count - 1).max(1));
            let share = (scaled % span) as f32 / span as f32;
            [(scaled / span, 1.0 - share), (scaled / span + 1, share)]
        };
        let corners = |(y, down)| neighbours(column, grid.columns).map(|(x, across)| (y * side + x, down * across));
        neighbours(row, grid.rows).into_iter().flat_map(corners).collect()
    }
}

impl Merging {
    /// Makes one row of each `patches` rows of `width`.
    pub fn merge(&self, rows: &[f32], patches: usize, width: usize, file: &Gguf) -> Result<Vec<f32>> {
        if let Self::SideBySide = self {
            return Ok(rows.to_vec());
        }
        let mut merged = vec![0.0; rows.len() / patches];
        for (index, row) in rows.chunks_exact(width).enumerate() {
            let sums = &mut merged[index / patches * width..];
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value / patches as f32);
        }
        let Self::NormedMean { scale, ref standard, epsilon } = *self else { return Ok(merged) };
        let [biases, factors] = match standard.as_deref() {
            Some([biases, factors]) => [biases.read(file)?, factors.read(file)?],
            None => [vec![0.0; width], vec![1.0; width]],
        };
        for row in merged.chunks_exact_mut(width) {
            for ((value, bias), factor) in row.iter_mut().zip(&biases).zip(&factors) {
                *value = (*value * scale - bias) * factor;
            }
            let square = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / width as f64;
            let size = (square + f64::from(epsilon)).sqrt() as f32;
            row.iter_mut().for_each(|value| *value /= size);
        }
        Ok(merged)
    }
}
