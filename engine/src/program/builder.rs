use std::collections::HashSet;

use onecopy_loader::gguf::{FromValue, Tensor};
use onecopy_loader::quant::Format;

use super::{
    Contents, Encoder, Head, LayerNorm, MAX_ENCODED, MAX_TABLES, Matrix, Norm, Pooling, Program, Readout, Role,
    Selection, Spread, Stage, Table, Vector, WIDTH_MULTIPLE,
};
use crate::{Error, Result};

/// The most rows or columns in a matrix, and the largest size that a key may give. The largest published vocabulary has
/// 262,208 rows, and one layer's experts together have under 3 million.
pub const MAX_DIMENSION: usize = 1 << 22;
/// The most layers. Published models reach 126.
const MAX_LAYERS: usize = 4096;

/// Builds a [`Program`] from a header, checking every weight's name and shape. Kernels rely on these checks.
pub struct Builder<'a> {
    file: &'a Contents<'a>,
    width: usize,
    /// The width of the residual stream after the last stage. Only a head or a tower changes it.
    pub stream: usize,
    pub(super) stages: Vec<Stage>,
    pub(super) tables: Vec<Table>,
    pub encoder: Option<Encoder>,
    pub readout: Option<Readout>,
    used: HashSet<&'a str>,
}

impl<'a> Builder<'a> {
    pub fn new(file: &'a Contents<'a>) -> Result<Self> {
        let (stages, tables, encoder, readout, used) = Default::default();
        let mut builder = Self { file, width: 0, stream: 0, stages, tables, encoder, readout, used };
        builder.width = builder.count("embedding_length")?;
        Ok(Self { stream: builder.width, ..builder })
    }

    /// A builder for the stages of a [`Head`] of `program`.
    pub fn after(program: &Program, file: &'a Contents<'a>) -> Result<Self> {
        Ok(Self { stream: 2 * program.width, stages: program.stages.clone(), ..Self::new(file)? })
    }

    /// The width of the residual stream.
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn layers(&self) -> Result<usize> {
        match self.count("block_count")? {
            layers @ ..=MAX_LAYERS => Ok(layers),
            layers => Err(Error::Unsupported(format!("model of {layers} layers: the most is {MAX_LAYERS}"))),
        }
    }

    /// The family's key `name`.
    pub fn key<T: FromValue<'a>>(&self, name: &str) -> Result<Option<T>> {
        self.file.key(name)
    }

    /// A key that has one value, or one for each layer.
    pub fn by_layer<T: FromValue<'a> + Clone>(&self, name: &str) -> Result<Option<Vec<T>>> {
        let layers = self.layers()?;
        let Ok(Some(values)) = self.key::<Vec<T>>(name) else {
            return Ok(self.key(name)?.map(|value| vec![value; layers]));
        };
        if values.len() < layers {
            let (key, count) = (self.file.key_name(name), values.len());
            return Err(Error::InvalidModel(format!("{key} has {count} values for {layers} layers")));
        }
        Ok(Some(values))
    }

    /// A size, which must be there and not zero.
    pub fn count(&self, name: &str) -> Result<usize> {
        self.size(name, self.positive(name, None)?)
    }

    /// A size, or `default` if the file has none.
    pub fn count_or(&self, name: &str, default: usize) -> Result<usize> {
        self.size(name, self.positive(name, u32::try_from(default).ok())?)
    }

    /// A size, where 0 means none.
    pub fn optional_count(&self, name: &str) -> Result<Option<usize>> {
        self.key(name)?.filter(|&count| count > 0).map(|count| self.size(name, count)).transpose()
    }

    /// Checks one of the values of the key `name`.
    pub fn size(&self, name: &str, count: u32) -> Result<usize> {
        match count as usize {
            count @ 1..=MAX_DIMENSION => Ok(count),
            _ => Err(Error::InvalidModel(format!("{} is {count}", self.file.key_name(name)))),
        }
    }

    /// A finite number above zero, or `default` if the file has none.
    pub fn positive<T: FromValue<'a> + Into<f64> + Copy>(&self, name: &str, default: Option<T>) -> Result<T> {
        let key = self.file.key_name(name);
        let value = self.key(name)?.or(default).ok_or_else(|| crate::LoaderError::MissingKey(key.clone()))?;
        match value.into() {
            number if number > 0.0 && number.is_finite() => Ok(value),
            number => Err(Error::InvalidModel(format!("{key} is {number}"))),
        }
    }

    /// A finite number above zero, where 0 means none.
    pub fn optional_positive(&self, name: &str) -> Result<Option<f32>> {
        self.key::<f32>(name)?.filter(|&value| value != 0.0).map(|_| self.positive(name, None)).transpose()
    }

    /// The refusal of a model that has `what`.
    pub fn variant(&self, what: impl std::fmt::Display) -> Error {
        self.file.variant(what)
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.file.tensors.contains_key(tensor)
    }

    /// How many rows a tensor has, if it is there.
    pub fn rows_of(&self, tensor: &str) -> Option<usize> {
        Some(self.file.tensors.get(tensor)?.dims.get(1).map_or(1, |&rows| rows as usize))
    }

    /// How long a tensor's rows are, if it is there.
    pub fn columns_of(&self, tensor: &str) -> Option<usize> {
        Some(self.file.tensors.get(tensor)?.dims[0] as usize)
    }

    /// How its hidden states are pooled, if it is a model for embeddings or a reranker.
    pub fn pooling(&self) -> Result<Option<Pooling>> {
        Ok(Some(match self.key::<u32>("pooling_type")? {
            None | Some(0) => return Ok(None),
            Some(1) => Pooling::Mean,
            Some(2) => Pooling::First,
            Some(3) => Pooling::Last,
            Some(4) => Pooling::Rank,
            Some(other) => return Err(self.variant(format_args!("pooling of type {other}"))),
        }))
    }

    /// The matrices in tensor `name`, a stack of `count`, as one. With no `rows` given, the tensor's shape decides.
    pub fn matrix(&mut self, name: &str, columns: usize, rows: Option<usize>, count: usize) -> Result<Matrix> {
        let (tensor, format) = self.take(name)?;
        let each = tensor.dims.get(1).map_or(1, |&rows| rows as usize);
        let further = self.file.further_experts.get(name).map_or(&[][..], Vec::as_slice);
        if let Some(odd) = further.iter().find(|other| (&other.dims, other.kind) != (&tensor.dims, tensor.kind)) {
            return Err(Error::InvalidModel(format!("tensor {:?} is unlike {:?}", odd.name, tensor.name)));
        }
        let stacked = if further.len() + 1 == count { 1 } else { count };
        if each == 0 || !has_shape(tensor, &[columns, rows.unwrap_or(each), stacked]) {
            let rows = rows.map_or("rows".into(), |rows| rows.to_string());
            let count = if count > 1 { format!(", {count}") } else { String::new() };
            return Err(wrong_shape(tensor, &format!("[{columns}, {rows}{count}]")));
        }
        let rows = each.saturating_mul(count);
        if rows.max(columns) > MAX_DIMENSION || !columns.is_multiple_of(WIDTH_MULTIPLE) {
            return Err(Error::Unsupported(format!(
                "shape {:?} of tensor {name:?}: a row must be a multiple of {WIDTH_MULTIPLE} long, and no side may \
                 pass {MAX_DIMENSION}",
                tensor.dims
            )));
        }
        let (tensor, further) =
            (self.file.located(tensor), further.iter().map(|each| self.file.located(each)).collect());
        Ok(Matrix { tensor, further, format, selection: Selection::all(rows), rows, columns, rearranged: None })
    }

    /// A matrix that is to be [rearranged](super::Rearranged), so its rows may have any length. In a convolution's tensor
    /// they span several dimensions.
    pub fn flattened(&mut self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        let (tensor, format) = self.take(name)?;
        let count = tensor.dims.iter().fold(1, |count: u64, &side| count.saturating_mul(side));
        let is_convolution = tensor.dims.len() == 4
            && count == (columns as u64).saturating_mul(rows as u64)
            && (columns as u64).is_multiple_of(tensor.dims[0]);
        let is_within_limits = [columns, rows].iter().all(|side| (1..=MAX_DIMENSION).contains(side));
        if !(is_within_limits && (is_convolution || has_shape(tensor, &[columns, rows]))) {
            return Err(wrong_shape(tensor, &format!("[{columns}, {rows}]")));
        }
        let (tensor, selection) = (self.file.located(tensor), Selection::all(rows));
        Ok(Matrix { tensor, further: [].into(), format, selection, rows, columns, rearranged: None })
    }

    /// All the numbers of tensor `name`, whose shape is `dims`, innermost first.
    pub fn vector(&mut self, name: &str, dims: &[usize]) -> Result<Vector> {
        let (tensor, format) = self.take(name)?;
        let len = dims.iter().fold(1, |len: usize, &side| len.saturating_mul(side));
        if !has_shape(tensor, dims) || !(1..=MAX_DIMENSION).contains(&len) {
            let dims = &dims[..dims.iter().rposition(|&side| side != 1).unwrap_or(0) + 1];
            return Err(wrong_shape(tensor, &format!("{dims:?}")));
        }
        let (tensor, offset) =
            (self.file.located(tensor), if name.ends_with("norm.weight") { self.file.gain_offset } else { 0.0 });
        Ok(Vector { tensor, format, selection: Selection::all(len), spread: Spread::NONE, len, scale: 1.0, offset })
    }

    pub fn optional_vector(&mut self, name: &str, dims: &[usize]) -> Result<Option<Vector>> {
        self.has(name).then(|| self.vector(name, dims)).transpose()
    }

    pub fn layer_norm(&mut self, name: &str, len: usize, epsilon: f32) -> Result<LayerNorm> {
        let [gain, bias] = ["weight", "bias"].map(|part| self.vector(&format!("{name}.{part}"), &[len]));
        Ok(LayerNorm { norm: Norm { gain: gain?, epsilon }, bias: bias? })
    }

    /// Adds a table that stays in the file, and returns its index.
    pub fn table(&mut self, name: &str, columns: usize, scale: f32) -> Result<usize> {
        assert!(self.tables.len() < MAX_TABLES);
        let matrix = self.matrix(name, columns, None, 1)?;
        self.tables.push(Table { matrix, scale });
        Ok(self.tables.len() - 1)
    }

    fn take(&mut self, name: &str) -> Result<(&'a Tensor, Format)> {
        let tensor = *self.file.tensors.get(name).ok_or_else(|| Error::InvalidModel(format!("it has no {name:?}")))?;
        self.used.insert(&tensor.name);
        Ok((tensor, tensor.kind.format().ok_or_else(|| Error::Unsupported(format!("tensor type {}", tensor.kind)))?))
    }

    /// A tensor that nothing reads means a variant of the family that would run, and run wrongly.
    pub(super) fn refuse_unused(&self) -> Result<()> {
        let spare = self.file.tensors.values().find(|tensor| !self.used.contains(tensor.name.as_str()));
        spare.map_or(Ok(()), |spare| Err(self.variant(format_args!("tensor {:?}", spare.name))))
    }

    /// The head of `program` that has the stages which have been added [after](Self::after) it.
    pub fn finish_head(&mut self, program: &Program, embedding: Table, norms: Option<[Norm; 2]>) -> Result<Head> {
        self.refuse_unused()?;
        let stages = self.stages.split_off(program.stages.len());
        let output = stages.iter().find(|stage| stage.role == Role::Output).and_then(Stage::last_matrix);
        if output.into_iter().chain([&embedding.matrix]).any(|matrix| matrix.rows != program.vocabulary) {
            return Err(Error::InvalidModel(format!("its vocabulary is not of {} tokens", program.vocabulary)));
        }
        Ok(Head { stages, embedding, norms })
    }

    pub fn finish(self) -> Result<Program> {
        self.refuse_unused()?;
        let ends = [self.stages.first(), self.stages.last()].into_iter().flatten().filter_map(Stage::last_matrix);
        let rows: Vec<_> =
            ends.chain(self.tables.iter().map(|table| &table.matrix)).map(|matrix| matrix.rows).collect();
        let vocabulary = rows.first().copied().filter(|first| rows.iter().all(|rows| rows == first));
        let vocabulary = vocabulary
            .ok_or_else(|| Error::InvalidModel("its embedding and its output have different vocabularies".into()))?;
        // A file that has had YaRN added may still give the context from before that.
        let stretched = self.stages.iter().filter_map(|stage| stage.attention()?.0.rope.yarn_context());
        let context = stretched.fold(self.positive::<u32>("context_length", None)? as usize, usize::max);
        let longest =
            |encoder: &Encoder| encoder.positions.as_ref().map_or(MAX_ENCODED, |table| table.rows.min(MAX_ENCODED));
        let (context, pooling) = (context.min(self.encoder.as_ref().map_or(context, longest)), self.pooling()?);
        let Self { stages, tables, width, encoder, readout, .. } = self;
        Ok(Program {
            context,
            least_batch: 1,
            pooling,
            stages,
            tables,
            width,
            vocabulary,
            encoder,
            readout,
            head: None,
        })
    }
}

/// Whether `tensor` has these dimensions, apart from any sides of 1 at the end.
pub fn has_shape(tensor: &Tensor, dims: &[usize]) -> bool {
    (0..tensor.dims.len().max(dims.len()))
        .all(|axis| *tensor.dims.get(axis).unwrap_or(&1) == *dims.get(axis).unwrap_or(&1) as u64)
}

fn wrong_shape(tensor: &Tensor, expected: &str) -> Error {
    Error::InvalidModel(format!("tensor {:?} has shape {:?}, not {expected}", tensor.name, tensor.dims))
}
