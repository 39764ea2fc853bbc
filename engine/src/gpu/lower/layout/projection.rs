//! Splits a projection's rows among packs that each fit a binding.

use std::ops::Range;

use onecopy_shaders::{DecoderKind, ExpertStack, Operand, PackedMatrix, Part, Projection, SAMPLING_CHUNK};

use super::{LayoutBuilder, LoweredOp, MAX_GRID, TOKEN_TILE};
use crate::gpu::lower::fused::{Project, ScratchSlot};
use crate::gpu::lower::pack::{ALIGNMENT, Item, Pack, ProjectionPiece, decoder, tile_bytes};
use crate::gpu::lower::styles::MatmulStyle;
use crate::gpu::lower::tiles::{LONGEST_TILE, Length};
use crate::program::{Linear, MAX_LOGIT_ROWS};
use crate::{Error, Format, Result};

/// The smallest workgroup takes 16 rows, and each part may leave one partly empty.
const MAX_PIECE_ROWS: usize = 16 * (MAX_GRID - 535);

/// Some rows of one part of a projection, and the part's first column in the output.
struct Strip<'a> {
    linears: &'a [Linear],
    rows: Range<usize>,
    column: usize,
}

impl LayoutBuilder<'_> {
    pub(super) fn project(&mut self, op: Project) -> Result<LoweredOp> {
        let width = op.output_width();
        // The narrowest tiles have a workgroup for every few tokens of each head.
        let tiles = self.capacity.batch.div_ceil(MatmulStyle::Narrow.expert_tile() as usize);
        if op.routed.is_some_and(|routed| routed.routing.is_by_head && tiles * routed.routing.used > MAX_GRID) {
            return Err(self.batch_too_large(format_args!("{} heads", op.rows_per_token())));
        }
        if op.output == ScratchSlot::Logits {
            self.reserve(ScratchSlot::Logits, MAX_LOGIT_ROWS * width * 4);
            self.reserve(ScratchSlot::Chunks, MAX_LOGIT_ROWS * width.div_ceil(SAMPLING_CHUNK as usize) * 12);
            self.reserve(ScratchSlot::Candidates, MAX_LOGIT_ROWS * width * 8);
        } else {
            self.reserve_rows(op.output, op.rows_per_token() * width);
            self.reserve_operand(&op);
        }
        Ok(LoweredOp::Project { pieces: self.cut(&op)?, op, lender: None })
    }

    /// Reserves room for the matmul's input in any style, so that tuning cannot change the plan.
    fn reserve_operand(&mut self, op: &Project) {
        let has_f32 = op.parts.iter().flatten().any(|linear| linear.matrix.format == Format::F32);
        let cooperative = if has_f32 { Operand::F32 } else { Operand::F16 { side: 16, top: 0 } };
        for (style, operand) in [
            (MatmulStyle::Cooperative, cooperative),
            (MatmulStyle::Cooperative, Operand::F16 { side: 16, top: 0 }),
            (MatmulStyle::Int8, Operand::Int8),
            (MatmulStyle::Portable, Operand::F32),
        ] {
            let batch = self.capacity.batch;
            let rows = match op.routed {
                Some(routed) => routed.routing.grouping(style.expert_tile()).rows(batch as u32) as usize,
                None if op.reads_in_place(operand) => 0,
                None if matches!(operand, Operand::F16 { .. }) && Length::of(batch) == Length::Long => {
                    batch.next_multiple_of(LONGEST_TILE as usize)
                }
                None => batch.next_multiple_of(TOKEN_TILE),
            };
            self.reserve(ScratchSlot::Operand, rows * operand.row_bytes(op.columns() as u32) as usize);
        }
    }

    /// Cuts the op's rows into as few pieces as will hold them. A tile of rows or an expert is never divided.
    pub(super) fn cut(&mut self, op: &Project) -> Result<Vec<ProjectionPiece>> {
        let tile = self.profile.tile_rows;
        let gain_bytes = op.norm.as_ref().map_or(0, |norm| 4 * norm.gain.len as u64);
        let codebooks = Pack::with_codebooks(op.parts.iter().flatten().map(|linear| linear.matrix.format));
        let padding = (1 + 2 * op.parts.iter().flatten().count() as u64) * ALIGNMENT;
        let bias_bytes = |linear: &Linear| if linear.bias.is_some() { 4 * tile as u64 } else { 0 };
        let per_tile = |part: &[Linear]| {
            part.iter().map(|linear| tile_bytes(&linear.matrix, tile) + bias_bytes(linear)).sum::<u64>()
        };
        // A token reads little of a stack of experts, however large.
        let least = op.parts.iter().map(|part| if op.routed.is_some() { u64::MAX } else { per_tile(part) });
        let room = self.profile.max_binding.saturating_sub(codebooks.bytes + gain_bytes + padding);
        let room = room.min(least.fold(self.profile.piece_bytes, u64::max));

        let mut pieces = Vec::new();
        let (mut strips, mut bytes_left, mut rows_left) = (Vec::<Strip<'_>>::new(), room, MAX_PIECE_ROWS);
        for (part, column) in op.parts.iter().zip(op.output_columns()) {
            let block = if op.routed.is_some() { op.part_width(part) } else { tile };
            let per_block = per_tile(part) * (block / tile) as u64;
            if per_block > room || block > MAX_PIECE_ROWS {
                let (name, what) = (&part[0].matrix.tensor.name, if block > tile { "experts" } else { "rows" });
                return Err(Error::Unsupported(format!(
                    "tensor {name:?}: its {what} are too large for this GPU's bindings"
                )));
            }
            let (mut row, rows) = (0, part[0].matrix.rows);
            while row < rows {
                let blocks =
                    ((bytes_left / per_block) as usize).min(rows_left / block).min((rows - row).div_ceil(block));
                // A few rows of floats would hold quantized ones to the floats' slower kernels.
                if blocks == 0 || strips.last().is_some_and(|last| has_floats(last.linears) != has_floats(part)) {
                    pieces.push(self.pack(op, &std::mem::take(&mut strips)));
                    (bytes_left, rows_left) = (room, MAX_PIECE_ROWS);
                    continue;
                }
                let end = rows.min(row + blocks * block);
                strips.push(Strip { linears: part, rows: row..end, column });
                (row, bytes_left, rows_left) =
                    (end, bytes_left - blocks as u64 * per_block, rows_left - blocks * block);
            }
        }
        pieces.push(self.pack(op, &strips));
        Ok(pieces)
    }

    fn pack(&mut self, op: &Project, strips: &[Strip<'_>]) -> ProjectionPiece {
        let formats = strips.iter().flat_map(|strip| strip.linears).map(|linear| linear.matrix.format);
        let (mut pack, tile) = (Pack::with_codebooks(formats), self.profile.tile_rows);
        let norm = op.norm.as_ref().map(|norm| pack.push_norm(norm));
        // Biases together, then matrices together, so that neighbours of one format read as one matrix.
        let linears =
            || strips.iter().flat_map(|strip| strip.linears.iter().map(|linear| (linear, strip.rows.clone())));
        let biases: Vec<_> = linears()
            .map(|(linear, rows)| linear.bias.clone().map(|bias| pack.push(Item::Values(bias, rows))))
            .collect();
        let mut matrices = linears().zip(biases).map(|((Linear { matrix, .. }, rows), bias_at)| PackedMatrix {
            format: decoder(matrix.format),
            at: pack.push(Item::Tiles { matrix: matrix.clone(), rows, tile }),
            row_units: matrix.row_units() as u32,
            bias_at,
        });
        let (mut parts, mut experts) = (Vec::<Part>::new(), None);
        for Strip { linears, rows, column } in strips {
            let matrices = matrices.by_ref().take(linears.len()).collect();
            let mut part = Part { matrices, rows: rows.len() as u32, output_column: (column + rows.start) as u32 };
            if let Some(routed) = op.routed {
                let each = op.part_width(linears);
                let [first, count, choices_per_input] =
                    [rows.start / each, rows.len() / each, routed.choices_per_input].map(|n| n as u32);
                (part.rows, part.output_column) = (each as u32, 0);
                let heads = routed.routing.is_by_head.then_some(routed.routing.used as u32);
                experts = Some(ExpertStack { first, count, choices_per_input, heads });
            }
            match parts.last_mut() {
                Some(last) if last.rows.is_multiple_of(tile as u32) && continues(last, &part) => last.rows += part.rows,
                _ => parts.push(part),
            }
        }
        let [columns, output_width, tile_rows] = [op.columns(), op.output_width(), tile].map(|n| n as u32);
        let projection = Projection {
            columns,
            tile_rows,
            parts,
            epilogue: op.epilogue,
            output_width,
            experts,
            stages_codebooks: false,
        };
        ProjectionPiece { pack: self.add_pack(pack), projection, norm }
    }
}

fn has_floats(part: &[Linear]) -> bool {
    part.iter().any(|linear| decoder(linear.matrix.format).kind == DecoderKind::Float)
}

/// Whether `next` is where more rows of `part`, which is whole tiles, would be.
fn continues(part: &Part, next: &Part) -> bool {
    let further = |matrix: &PackedMatrix| PackedMatrix {
        at: matrix.at + part.rows * matrix.row_units * matrix.format.unit_bytes / 16,
        bias_at: matrix.bias_at.map(|at| at + part.rows / 4),
        ..*matrix
    };
    part.matrices.iter().map(further).eq(next.matrices.iter().copied())
}
