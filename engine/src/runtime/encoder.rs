//! What the host adds to an encoder's embeddings: each token's position, and its type.

use std::sync::Arc;

use onecopy_loader::gguf::Gguf;

use crate::Result;
use crate::program::{Batch, Encoder, Pooling, Program, Table};

pub struct LoadedEncoder {
    file: Arc<Gguf>,
    /// Its rows stay in the file, as the embedding's do.
    positions: Option<Table>,
    /// `[types, width]`
    token_types: Vec<f32>,
    /// Whether each text is a query and a document, and the document has a type of its own.
    reads_pairs: bool,
}

impl LoadedEncoder {
    pub fn load(program: &Program, file: &Arc<Gguf>) -> Result<Option<Self>> {
        let Some(Encoder { positions, token_types }) = &program.encoder else { return Ok(None) };
        let token_types =
            token_types.as_ref().map_or_else(|| Ok(vec![0.0; program.width]), |types| types.read(file))?;
        Ok(Some(Self {
            file: file.clone(),
            positions: positions.clone().map(|matrix| Table { matrix, scale: 1.0 }),
            reads_pairs: program.pooling == Some(Pooling::Rank) && token_types.len() > program.width,
            token_types,
        }))
    }

    /// `residual` is the batch's embeddings, `[tokens, width]`.
    pub fn add_to(&self, batch: &Batch, residual: &mut [f32]) -> Result<()> {
        let (width, tokens) = (residual.len() / batch.rows(), batch.tokens());
        let longest = batch.sequences.iter().map(|sequence| sequence.positions().end).max().unwrap_or(0);
        let mut positions = vec![0.0; longest * width];
        if let Some(table) = &self.positions {
            table.look_up(&self.file, &Vec::from_iter(0..longest as u32), &mut positions)?;
        }
        for (sequence, rows) in batch.with_rows() {
            // One separator ends both the query and the document, and no text is ever encoded as that token.
            let own = &tokens[rows.clone()];
            let separator = own.iter().position(|token| Some(token) == own.last()).filter(|_| self.reads_pairs);
            for (index, row) in residual[rows.start * width..rows.end * width].chunks_exact_mut(width).enumerate() {
                let kind = usize::from(separator.is_some_and(|separator| index > separator));
                let added =
                    positions[(sequence.position + index) * width..].iter().zip(&self.token_types[kind * width..]);
                row.iter_mut().zip(added).for_each(|(value, (position, kind))| *value += position + kind);
            }
        }
        Ok(())
    }
}
