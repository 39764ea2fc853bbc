use std::collections::HashSet;

use onecopy_loader::gguf::{FromValue, Header, Tensor};
use onecopy_loader::quant::Format;

use super::{Activation, Attention, MAX_HEAD_SIZE, Matrix, Op, Program, Role, Stage, Value, Vector, WIDTH_MULTIPLE};
use crate::{Error, Result};

/// The most rows or columns in a matrix. The largest published vocabulary has 262,208 rows.
const MAX_DIMENSION: usize = 1 << 22;

/// Builds a [`Program`] from a header, checking every weight's name and shape. Kernels rely on these checks.
pub struct Builder<'a> {
    header: &'a Header,
    family: &'a str,
    width: usize,
    stages: Vec<Stage>,
    used: HashSet<&'a str>,
}

impl<'a> Builder<'a> {
    pub fn new(header: &'a Header, family: &'a str) -> Result<Self> {
        let mut builder = Self { header, family, width: 0, stages: Vec::new(), used: HashSet::new() };
        builder.width = builder.count("embedding_length")?;
        Ok(builder)
    }

    /// Of the residual stream.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The family's key `name`.
    pub fn key<T: FromValue<'a>>(&self, name: &str) -> Result<Option<T>> {
        Ok(self.header.metadata().get(&format!("{}.{name}", self.family))?)
    }

    /// A size, which must be there and not zero.
    pub fn count(&self, name: &str) -> Result<usize> {
        self.positive::<u32>(name, None).map(|count| count as usize)
    }

    /// A size, or `default` if the file has none.
    pub fn count_or(&self, name: &str, default: usize) -> Result<usize> {
        self.positive(name, u32::try_from(default).ok()).map(|count| count as usize)
    }

    /// A finite number above zero, or `default` if the file has none.
    pub fn positive<T: FromValue<'a> + Into<f64> + Copy>(&self, name: &str, default: Option<T>) -> Result<T> {
        let key = format!("{}.{name}", self.family);
        let value = self.key(name)?.or(default).ok_or_else(|| onecopy_loader::Error::MissingKey(key.clone()))?;
        match value.into() {
            number if number > 0.0 && number.is_finite() => Ok(value),
            number => Err(Error::InvalidModel(format!("{key} is {number}"))),
        }
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.header.tensor(tensor).is_some()
    }

    /// The matrix `name`, of however many rows it has.
    pub fn matrix(&mut self, name: &str, columns: usize) -> Result<Matrix> {
        let (tensor, format) = self.take(name)?;
        let rows = match tensor.dims[..] {
            [have, rows] if have == columns as u64 && rows > 0 => rows,
            _ => return Err(wrong_shape(tensor, &format!("[{columns}, rows]"))),
        };
        if rows.max(columns as u64) > MAX_DIMENSION as u64 || !columns.is_multiple_of(WIDTH_MULTIPLE) {
            return Err(Error::Unsupported(format!(
                "shape {:?} of tensor {name:?}: a row must be a multiple of {WIDTH_MULTIPLE} long, and no side may \
                 pass {MAX_DIMENSION}",
                tensor.dims
            )));
        }
        Ok(Matrix { tensor: tensor.clone(), format, rows: rows as usize, columns })
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vector> {
        let (tensor, format) = self.take(name)?;
        if tensor.dims != [len as u64] {
            return Err(wrong_shape(tensor, &format!("[{len}]")));
        }
        Ok(Vector { tensor: tensor.clone(), format, len })
    }

    pub fn optional_vector(&mut self, name: &str, len: usize) -> Result<Option<Vector>> {
        self.has(name).then(|| self.vector(name, len)).transpose()
    }

    fn take(&mut self, name: &str) -> Result<(&'a Tensor, Format)> {
        let tensor = self.header.tensor(name).ok_or_else(|| Error::InvalidModel(format!("it has no {name:?}")))?;
        self.used.insert(&tensor.name);
        Ok((tensor, tensor.kind.format().ok_or_else(|| Error::Unsupported(format!("tensor type {}", tensor.kind)))?))
    }

    /// Adds a stage. `build` returns its result, which must be the last value that it made.
    pub fn stage(&mut self, role: Role, build: impl FnOnce(&mut StageBuilder<'_, 'a>) -> Result<Value>) -> Result<()> {
        let stage = Stage { role, ops: Vec::new(), widths: vec![self.width] };
        let mut building = StageBuilder { model: self, stage };
        let result = build(&mut building)?;
        let stage = building.stage;
        assert_eq!(result, stage.result(), "a stage ends with its result");
        self.stages.push(stage);
        Ok(())
    }

    pub fn finish(self) -> Result<Program> {
        // A tensor that nothing reads means a variant of the family that would run, and run wrongly.
        if let Some(spare) = self.header.tensors().iter().find(|tensor| !self.used.contains(tensor.name.as_str())) {
            return Err(Error::Unsupported(format!("variant of {}: it has tensor {:?}", self.family, spare.name)));
        }
        let rows = |stage: Option<&Stage>| stage?.ops.iter().rev().find_map(Op::matrix).map(|matrix| matrix.rows);
        let (embedded, predicted) = (rows(self.stages.first()), rows(self.stages.last()));
        let vocabulary = embedded.filter(|_| embedded == predicted);
        let vocabulary = vocabulary
            .ok_or_else(|| Error::InvalidModel("its embedding and its output have different vocabularies".into()))?;
        Ok(Program { context: self.count("context_length")?, stages: self.stages, width: self.width, vocabulary })
    }
}

/// Appends ops to one stage. Tensor names are relative to the stage's layer, and without `.weight`.
pub struct StageBuilder<'b, 'a> {
    model: &'b mut Builder<'a>,
    stage: Stage,
}

impl StageBuilder<'_, '_> {
    pub fn embed(&mut self, name: &str) -> Result<Value> {
        let table = self.model.matrix(&self.tensor_name(name, "weight"), self.model.width)?;
        Ok(self.push(Op::Embed { table }, self.model.width))
    }

    pub fn rms_norm(&mut self, input: Value, name: &str, epsilon: f32) -> Result<Value> {
        let gain = self.model.vector(&self.tensor_name(name, "weight"), self.width(input))?;
        Ok(self.push(Op::RmsNorm { input, gain, epsilon }, self.width(input)))
    }

    /// A matrix, and its bias if the file has one. With no `rows` given, the tensor's shape decides.
    pub fn linear(&mut self, input: Value, name: &str, rows: Option<usize>) -> Result<Value> {
        let matrix = self.model.matrix(&self.tensor_name(name, "weight"), self.width(input))?;
        let rows = rows.unwrap_or(matrix.rows);
        if matrix.rows != rows {
            return Err(wrong_shape(&matrix.tensor, &format!("[{}, {rows}]", matrix.columns)));
        }
        let bias = self.model.optional_vector(&self.tensor_name(name, "bias"), rows)?;
        Ok(self.push(Op::Matmul { input, matrix, bias }, rows))
    }

    pub fn attention(&mut self, [query, key, value]: [Value; 3], attention: &Attention) -> Result<Value> {
        let Attention { heads, kv_heads, head_size, ref rope, .. } = *attention;
        if !head_size.is_multiple_of(WIDTH_MULTIPLE) || head_size > MAX_HEAD_SIZE {
            let limits = format!("it must be a multiple of {WIDTH_MULTIPLE}, up to {MAX_HEAD_SIZE}");
            return Err(Error::Unsupported(format!("head size {head_size}: {limits}")));
        }
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::InvalidModel(format!("{heads} heads cannot share {kv_heads} key-value heads")));
        }
        if rope.dimensions > head_size || !rope.dimensions.is_multiple_of(8) {
            return Err(Error::Unsupported(format!(
                "RoPE over {} of a head's {head_size} dimensions",
                rope.dimensions
            )));
        }
        let widths = [query, key, value].map(|part| self.width(part));
        assert_eq!(widths, [heads, kv_heads, kv_heads].map(|count| count * head_size));
        Ok(self.push(Op::Attention { query, key, value, attention: attention.clone() }, heads * head_size))
    }

    pub fn gated_activation(&mut self, gate: Value, up: Value, activation: Activation) -> Value {
        assert_eq!(self.width(gate), self.width(up));
        self.push(Op::GatedActivation { gate, up, activation }, self.width(gate))
    }

    pub fn add(&mut self, left: Value, right: Value) -> Value {
        assert_eq!(self.width(left), self.width(right));
        self.push(Op::Add { left, right }, self.width(left))
    }

    pub fn width(&self, value: Value) -> usize {
        self.stage.widths[value.0]
    }

    fn tensor_name(&self, name: &str, suffix: &str) -> String {
        match self.stage.role {
            Role::Attention { layer } | Role::FeedForward { layer } => format!("blk.{layer}.{name}.{suffix}"),
            Role::Input | Role::Output => format!("{name}.{suffix}"),
        }
    }

    fn push(&mut self, op: Op, width: usize) -> Value {
        self.stage.ops.push(op);
        self.stage.widths.push(width);
        self.stage.result()
    }
}

fn wrong_shape(tensor: &Tensor, expected: &str) -> Error {
    Error::InvalidModel(format!("tensor {:?} has shape {:?}, not {expected}", tensor.name, tensor.dims))
}
