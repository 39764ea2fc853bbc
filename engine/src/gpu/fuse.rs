//! Joins a stage's ops into the few jobs that kernels do.

use onecopy_shaders::Epilogue;

use crate::program::{Activation, Attention, Matrix, Op, Role, Stage, Value, Vector};
use crate::{Error, Result};

/// A scratch buffer. wgpu orders any two dispatches that write one buffer, so these cannot be ranges of an arena.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Slot {
    Residual,
    Logits,
    /// A stage's intermediate values take turns in these two.
    Even,
    Odd,
    /// A matmul's input, in the form that its tier reads.
    Operand,
    /// What each split of attention leaves for the merge.
    Partials,
    /// The sampling kernels' summaries and short list.
    Chunks,
    Candidates,
}

impl Slot {
    pub const ALL: [Self; 8] = [
        Self::Residual,
        Self::Logits,
        Self::Even,
        Self::Odd,
        Self::Operand,
        Self::Partials,
        Self::Chunks,
        Self::Candidates,
    ];
}

#[derive(Debug, Clone)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

/// Matmuls of one input, with the norm before them and the activation or addition after.
#[derive(Debug, Clone)]
pub struct Project {
    pub input: Slot,
    pub norm: Option<(Vector, f32)>,
    /// Written side by side. Each is one matrix, or a gate and an up matrix.
    pub parts: Vec<Vec<Linear>>,
    pub epilogue: Epilogue,
    pub output: Slot,
}

impl Project {
    pub fn columns(&self) -> usize {
        self.parts[0][0].matrix.columns
    }

    pub fn output_width(&self) -> usize {
        self.parts.iter().map(|part| part[0].matrix.rows).sum()
    }
}

/// Attention, whose input has each token's queries, keys and values side by side.
#[derive(Debug, Clone)]
pub struct Attend {
    pub input: Slot,
    pub attention: Attention,
    pub output: Slot,
}

#[derive(Debug, Clone)]
pub enum Job {
    Embed(Matrix),
    Project(Project),
    Attend(Attend),
}

/// The jobs that compute `stage`, in order. They leave its result in the residual stream, or in the logits.
pub fn fuse(stage: &Stage) -> Result<Vec<Job>> {
    let mut fuser = Fuser { stage, jobs: Vec::new() };
    let expected = if stage.role == Role::Output { Slot::Logits } else { Slot::Residual };
    if fuser.compute(stage.result())? != expected {
        return Err(fuser.no_kernel("its last op"));
    }
    Ok(fuser.jobs)
}

struct Fuser<'a> {
    stage: &'a Stage,
    jobs: Vec<Job>,
}

impl Fuser<'_> {
    /// Adds the jobs that `value` needs, and returns where it then is.
    fn compute(&mut self, value: Value) -> Result<Slot> {
        let Some(op) = self.stage.source(value) else { return Ok(Slot::Residual) };
        let is_result = value == self.stage.result();
        match *op {
            Op::Embed { ref table } => {
                self.jobs.push(Job::Embed(table.clone()));
                Ok(Slot::Residual)
            }
            Op::Matmul { .. } => self.project(&[&[value]], Epilogue::Store, is_result.then_some(Slot::Logits)),
            Op::GatedActivation { gate, up, activation: Activation::Silu } => {
                self.project(&[&[gate, up]], Epilogue::Silu, None)
            }
            Op::Add { left: Value::RESIDUAL, right } if is_result => {
                self.project(&[&[right]], Epilogue::Accumulate, Some(Slot::Residual))
            }
            Op::Attention { query, key, value, ref attention } => {
                let input = self.project(&[&[query], &[key], &[value]], Epilogue::Store, None)?;
                self.jobs.push(Job::Attend(Attend { input, attention: attention.clone(), output: after(input) }));
                Ok(after(input))
            }
            Op::Add { .. } => Err(self.no_kernel("an addition that does not end the stage")),
            Op::RmsNorm { .. } => Err(self.no_kernel("a norm that no matmul follows")),
        }
    }

    fn project(&mut self, values: &[&[Value]], epilogue: Epilogue, output: Option<Slot>) -> Result<Slot> {
        let mut shared_input = None;
        let mut linear = |&value: &Value| match self.stage.source(value) {
            Some(Op::Matmul { input, matrix, bias }) if shared_input.get_or_insert(*input) == input => {
                Ok(Linear { matrix: matrix.clone(), bias: bias.clone() })
            }
            _ => Err(self.no_kernel("an op whose inputs are not matmuls of one value")),
        };
        let parts = values.iter().map(|part| part.iter().map(&mut linear).collect()).collect::<Result<_>>()?;
        let input = shared_input.expect("there is a part");
        let (input, norm) = match self.stage.source(input) {
            Some(Op::RmsNorm { input, gain, epsilon }) => (*input, Some((gain.clone(), *epsilon))),
            _ => (input, None),
        };
        let input = self.compute(input)?;
        let output = output.unwrap_or(after(input));
        if input == output {
            return Err(self.no_kernel("a matmul that overwrites its input"));
        }
        self.jobs.push(Job::Project(Project { input, norm, parts, epilogue, output }));
        Ok(output)
    }

    fn no_kernel(&self, what: &str) -> Error {
        Error::Unsupported(format!("stage {:?} on a GPU: no kernel does {what}", self.stage.role))
    }
}

fn after(input: Slot) -> Slot {
    if input == Slot::Even { Slot::Odd } else { Slot::Even }
}
