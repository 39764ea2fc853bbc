use super::{
    Activation, Attention, Builder, DeltaNet, Experts, Keys, LayerNorm, Linear, MAX_DELTA_SIZE, MAX_DIMENSION,
    MAX_EXPERTS, MAX_HEAD_SIZE, MAX_KEY_SIZE, MAX_USED_EXPERTS, Matrix, Norm, Op, Role, RopeLayout, Router, Stage,
    Table, Value, Vector, WIDTH_MULTIPLE,
};
use crate::{Error, Result};

/// Appends ops to one stage. Tensor names are relative to the stage's layer, and without `.weight` unless said.
pub struct StageBuilder<'b, 'a> {
    pub model: &'b mut Builder<'a>,
    stage: Stage,
}

/// How one tensor holds two matrices of one shape.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fusion {
    /// All of the first, then all of the second.
    Stacked,
    /// A row of each in turn.
    Alternating,
}

impl<'a> Builder<'a> {
    /// Adds a stage, and returns its index. `build` returns its result, which must be the last value that it made.
    pub fn stage(
        &mut self,
        role: Role,
        build: impl FnOnce(&mut StageBuilder<'_, 'a>) -> Result<Value>,
    ) -> Result<usize> {
        let stage = Stage { role, ops: Vec::new(), widths: vec![self.stream] };
        let mut building = StageBuilder { model: self, stage };
        let result = build(&mut building)?;
        let stage = building.stage;
        assert_eq!(result, stage.result(), "a stage ends with its result");
        self.stream = stage.stream_width();
        self.stages.push(stage);
        Ok(self.stages.len() - 1)
    }
}

/// The methods that find weights.
impl StageBuilder<'_, '_> {
    pub fn has(&self, name: &str) -> bool {
        self.model.has(&self.full_name(&format!("{name}.weight")))
    }

    /// The vector `name`, to which no `.weight` is added, as in `ssm_dt.bias`.
    pub fn vector(&mut self, name: &str, dims: &[usize]) -> Result<Vector> {
        self.model.vector(&self.full_name(name), dims)
    }

    /// As [`Self::vector`], or `None` if the file does not have it.
    pub fn optional_vector(&mut self, name: &str, dims: &[usize]) -> Result<Option<Vector>> {
        self.model.optional_vector(&self.full_name(name), dims)
    }

    pub fn norm_weights(&mut self, name: &str, len: usize, epsilon: f32) -> Result<Norm> {
        Ok(Norm { gain: self.vector(&format!("{name}.weight"), &[len])?, epsilon })
    }

    /// A stack of `count` matrices, and their biases if the file has any. With no `rows` given, the tensor decides.
    pub fn weights(&mut self, name: &str, columns: usize, rows: Option<usize>, count: usize) -> Result<Linear> {
        let matrix = self.model.matrix(&self.full_name(&format!("{name}.weight")), columns, rows, count)?;
        let bias = self.optional_vector(&format!("{name}.bias"), &[matrix.rows / count, count])?;
        Ok(Linear { matrix, bias })
    }

    /// Matrices of one input, each with its name and its rows. The file may have them apart, or one after another in
    /// the tensor `fused`. Their biases may be apart even then.
    pub fn parts<const N: usize>(
        &mut self,
        fused: &str,
        columns: usize,
        parts: [(&str, usize); N],
    ) -> Result<[Linear; N]> {
        let rows = parts.map(|(_, rows)| rows);
        let whole = self.has(fused).then(|| self.weights(fused, columns, Some(rows.iter().sum()), 1)).transpose()?;
        let mut cut = whole.iter().flat_map(|whole| whole.split(rows));
        let part = |(name, rows)| match cut.next() {
            None => self.weights(name, columns, Some(rows), 1),
            Some(Linear { matrix, bias: None }) => {
                Ok(Linear { matrix, bias: self.optional_vector(&format!("{name}.bias"), &[rows])? })
            }
            Some(linear) => Ok(linear),
        };
        let linears = parts.into_iter().map(part).collect::<Result<Vec<_>>>()?;
        Ok(linears.try_into().expect("there is one for each part"))
    }

    /// A gate and an up matrix that the file holds as one, or a stack of `count` such pairs.
    pub fn halves(&mut self, name: &str, columns: usize, count: usize, fusion: Fusion) -> Result<[Linear; 2]> {
        let both = self.weights(name, columns, None, count)?;
        let rows = both.matrix.rows / count;
        if !rows.is_multiple_of(2) {
            return Err(Error::InvalidModel(format!("tensor {:?} has an odd number of rows", both.matrix.tensor.name)));
        }
        Ok(both.split([if fusion == Fusion::Stacked { rows / 2 } else { 1 }; 2]))
    }

    pub fn full_name(&self, name: &str) -> String {
        match self.stage.role {
            Role::Attention { layer } | Role::FeedForward { layer } => format!("blk.{layer}.{name}"),
            Role::Input | Role::Output | Role::Bridge | Role::Projector => name.to_owned(),
        }
    }
}

/// The methods that append ops.
impl StageBuilder<'_, '_> {
    pub fn embed(&mut self, name: &str, scale: f32) -> Result<Value> {
        let width = self.model.width();
        let matrix = self.model.matrix(&format!("{name}.weight"), width, None, 1)?;
        Ok(self.push(Op::Embed { table: Table { matrix, scale } }, width))
    }

    pub fn lookup(&mut self, table: usize, start: usize, width: usize) -> Value {
        assert!(start + width <= self.model.tables[table].matrix.columns);
        self.push(Op::Lookup { table, start }, width)
    }

    pub fn rms_norm(&mut self, input: Value, name: &str, epsilon: f32) -> Result<Value> {
        let norm = self.norm_weights(name, self.width(input), epsilon)?;
        Ok(self.norm(input, norm))
    }

    pub fn norm(&mut self, input: Value, norm: Norm) -> Value {
        assert_eq!(self.width(input), norm.gain.len);
        self.push(Op::RmsNorm { input, norm }, self.width(input))
    }

    pub fn layer_norm(&mut self, input: Value, name: &str, epsilon: f32) -> Result<Value> {
        let norm = self.model.layer_norm(&self.full_name(name), self.width(input), epsilon)?;
        Ok(self.centred_norm(input, norm))
    }

    pub fn centred_norm(&mut self, input: Value, norm: LayerNorm) -> Value {
        assert_eq!([norm.norm.gain.len, norm.bias.len], [self.width(input); 2]);
        self.push(Op::LayerNorm { input, norm }, self.width(input))
    }

    /// A matrix, and its bias if the file has one. With no `rows` given, the tensor's shape decides.
    pub fn linear(&mut self, input: Value, name: &str, rows: Option<usize>) -> Result<Value> {
        let linear = self.weights(name, self.width(input), rows, 1)?;
        Ok(self.matmul(input, linear))
    }

    pub fn matmul(&mut self, input: Value, linear: Linear) -> Value {
        assert_eq!(self.width(input), linear.matrix.columns);
        let rows = linear.matrix.rows;
        self.push(Op::Matmul { input, linear }, rows)
    }

    pub fn matmul_by_head(&mut self, input: Value, linear: Linear, heads: usize) -> Result<Value> {
        let Matrix { rows, columns, ref tensor, .. } = linear.matrix;
        assert_eq!(self.width(input), heads * columns);
        if !rows.is_multiple_of(heads * WIDTH_MULTIPLE)
            || !columns.is_multiple_of(WIDTH_MULTIPLE)
            || rows > MAX_DIMENSION
        {
            let limits =
                format!("each side must be a multiple of {WIDTH_MULTIPLE}, and no stack may pass {MAX_DIMENSION}");
            return Err(Error::Unsupported(format!("size of each head's matrix in {:?}: {limits}", tensor.name)));
        }
        Ok(self.push(Op::MatmulByHead { input, linear, heads }, rows))
    }

    /// Attention that [is latent](Attention::is_latent). The query and the key each come in two parts, of which the
    /// second rotates.
    pub fn latent_attention(&mut self, query: [Value; 2], key: [Value; 2], attention: Attention) -> Result<Value> {
        let Attention { heads, head_size, ref rope, .. } = attention;
        check_heads(&attention)?;
        if !rope.dimensions.is_multiple_of(WIDTH_MULTIPLE) || attention.key_size() > MAX_KEY_SIZE {
            let limits = format!("each must be a multiple of {WIDTH_MULTIPLE}, and their sum up to {MAX_KEY_SIZE}");
            return Err(Error::Unsupported(format!("latent key of {head_size} and {}: {limits}", rope.dimensions)));
        }
        assert!(attention.is_latent && attention.kv_heads == 1 && rope.layout == RopeLayout::Adjacent);
        assert_eq!(key.map(|part| self.width(part)), [head_size, rope.dimensions]);
        assert_eq!(query.map(|part| self.width(part)), [heads * head_size, heads * rope.dimensions]);
        let ([query, rotating], keys) = (query, Keys::Own { key: key[1], value: key[0] });
        let op = Op::Attention { query, rotating: Some(rotating), keys, gate: None, attention: attention.into() };
        Ok(self.push(op, heads * head_size))
    }

    pub fn attention(&mut self, query: Value, keys: Keys, gate: Option<Value>, attention: Attention) -> Result<Value> {
        let Attention { heads, kv_heads, head_size, window, .. } = attention;
        check_heads(&attention)?;
        match keys {
            Keys::Own { key, value } => {
                assert_eq!([key, value].map(|part| self.width(part)), [kv_heads * head_size; 2])
            }
            Keys::Shared { stage } => match self.model.stages[stage].attention() {
                Some((owner, Keys::Own { .. }))
                    if (owner.kv_heads, owner.head_size, owner.window) == (kv_heads, head_size, window) => {}
                _ => return Err(Error::InvalidModel("layers that share a cache have different heads".into())),
            },
        }
        assert!([query].iter().chain(&gate).all(|&part| self.width(part) == heads * head_size));
        Ok(self
            .push(Op::Attention { query, rotating: None, keys, gate, attention: attention.into() }, heads * head_size))
    }

    pub fn delta_net(&mut self, inputs: [Value; 4], net: DeltaNet) -> Result<Value> {
        let DeltaNet { key_heads, value_heads, size, .. } = net;
        if !size.is_multiple_of(WIDTH_MULTIPLE) || size > MAX_DELTA_SIZE {
            let limits = format!("it must be a multiple of {WIDTH_MULTIPLE}, up to {MAX_DELTA_SIZE}");
            return Err(Error::Unsupported(format!("DeltaNet head size {size}: {limits}")));
        }
        assert!(value_heads.is_multiple_of(key_heads));
        assert_eq!(inputs.map(|part| self.width(part)), [net.channels(), value_heads * size, value_heads, value_heads]);
        let [mixed, gate, alpha, beta] = inputs;
        Ok(self.push(Op::DeltaNet { mixed, gate, alpha, beta, net: net.into() }, value_heads * size))
    }

    pub fn experts(&mut self, input: Value, scores: Value, experts: Experts) -> Result<Value> {
        let Experts { count, used, router: Router { groups, used_groups, .. }, ref gate, ref up, ref down, .. } =
            experts;
        if count > MAX_EXPERTS || used > MAX_USED_EXPERTS.min(count) {
            let limits = format!("the most is {MAX_USED_EXPERTS} of {MAX_EXPERTS}");
            return Err(Error::Unsupported(format!("use of {used} experts of {count}: {limits}")));
        }
        let has_groups = count.is_multiple_of(groups) && (groups == 1 || count >= 2 * groups) && used_groups <= groups;
        if !has_groups || used > count / groups * used_groups {
            let among = format!("{used_groups} of {groups} groups");
            return Err(Error::InvalidModel(format!("{used} of {count} experts cannot be chosen from {among}")));
        }
        let (width, hidden) = (self.width(input), experts.hidden());
        let shapes = [gate, up, down].map(|linear| (linear.matrix.rows / count, linear.matrix.columns));
        assert_eq!((shapes, self.width(scores)), ([(hidden, width), (hidden, width), (width, hidden)], count));
        Ok(self.push(Op::Experts { input, scores, experts: experts.into() }, width))
    }

    pub fn gated_activation(&mut self, gate: Value, up: Value, activation: Activation) -> Value {
        assert!([1, self.width(up)].contains(&self.width(gate)));
        self.push(Op::GatedActivation { gate, up, activation }, self.width(up))
    }

    pub fn gelu(&mut self, input: Value) -> Value {
        self.push(Op::Gelu { input, is_tanh_form: false }, self.width(input))
    }

    pub fn tanh_gelu(&mut self, input: Value) -> Value {
        self.push(Op::Gelu { input, is_tanh_form: true }, self.width(input))
    }

    pub fn clamp(&mut self, input: Value, limits: [Vector; 2]) -> Value {
        assert!(limits.iter().all(|limit| limit.len == 1));
        self.push(Op::Clamp { input, limits: limits.into() }, self.width(input))
    }

    pub fn add(&mut self, left: Value, right: Value) -> Value {
        assert_eq!(self.width(left), self.width(right));
        self.push(Op::Add { left, right }, self.width(left))
    }

    pub fn scale(&mut self, input: Value, factor: Vector) -> Value {
        assert_eq!(factor.len, 1);
        self.push(Op::Scale { input, factor }, self.width(input))
    }

    pub fn softcap(&mut self, input: Value, cap: f32) -> Value {
        self.push(Op::Softcap { input, cap }, self.width(input))
    }

    pub fn width(&self, value: Value) -> usize {
        self.stage.widths[value.0]
    }

    fn push(&mut self, op: Op, width: usize) -> Value {
        self.stage.ops.push(op);
        self.stage.widths.push(width);
        self.stage.result()
    }
}

fn check_heads(attention: &Attention) -> Result<()> {
    let Attention { heads, kv_heads, head_size, ref rope, scale, .. } = *attention;
    if !head_size.is_multiple_of(WIDTH_MULTIPLE) || head_size > MAX_HEAD_SIZE {
        let limits = format!("it must be a multiple of {WIDTH_MULTIPLE}, up to {MAX_HEAD_SIZE}");
        return Err(Error::Unsupported(format!("head size {head_size}: {limits}")));
    }
    if !heads.is_multiple_of(kv_heads) {
        return Err(Error::InvalidModel(format!("{heads} heads cannot share {kv_heads} key-value heads")));
    }
    if rope.dimensions > head_size || !rope.dimensions.is_multiple_of(8) {
        return Err(Error::Unsupported(format!("RoPE over {} of a head's {head_size} dimensions", rope.dimensions)));
    }
    // These are products of keys, and are written into shaders, where scores are in powers of two.
    if ![rope.magnitude, 2.0 * scale, 2.0 * attention.score_cap.unwrap_or(0.0)].iter().all(|x| x.is_finite()) {
        return Err(Error::InvalidModel(
            "its RoPE's magnitude, or the scale or cap of its scores, is not finite".into(),
        ));
    }
    Ok(())
}
