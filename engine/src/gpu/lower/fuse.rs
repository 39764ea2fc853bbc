//! Joins a stage's ops into fused ops.
//!
//! A projection takes in the norm before it, every other matmul of the same input, and the activation, cap or addition after
//! it. Attention, DeltaNet and routing are ops of their own, and a run of any others becomes one formula.

use onecopy_shaders::{Epilogue, Rowwise};

use super::fused::{
    Attend, Formula, FusedOp, KeySource, LatentPlaces, Place, Project, Recur, Route, Routed, Routing, ScratchSlot, Term,
};
use crate::program::{Activation, Experts, Keys, LayerNorm, Linear, Op, Program, Role, Stage, Value};
use crate::{Error, Result};

/// The fused ops that compute a stage, in order. They leave its result in the residual stream, or in the logits.
pub fn fuse(program: &Program, stage: usize) -> Result<Vec<FusedOp>> {
    let stage = program.stage(stage);
    let mut fuser = Fuser { program, stage, fused: Vec::new(), places: vec![None; stage.widths.len()], slots: 0 };
    fuser.finish()?;
    Ok(fuser.fused)
}

struct Fuser<'a> {
    program: &'a Program,
    stage: &'a Stage,
    fused: Vec<FusedOp>,
    /// Where each value is, once a fused op has written it.
    places: Vec<Option<Place>>,
    slots: usize,
}

impl<'a> Fuser<'a> {
    fn finish(&mut self) -> Result<()> {
        let (result, residual) = (self.stage.result(), Place::whole(ScratchSlot::Residual, self.stage.stream_width()));
        match (self.stage.role, self.stage.source(result)) {
            (Role::Input, Some(Op::Embed { table })) => self.fused.push(FusedOp::Embed(table.clone())),
            // The host gives a tower its input.
            (Role::Input, None) => {}
            // The host does all that follows the layers of a model with no logits.
            (Role::Output, _) if self.program.readout.is_some() => {}
            (Role::Output, Some(&Op::Softcap { input, cap })) => {
                self.alone(input, Epilogue::Softcap(cap.into()), ScratchSlot::Logits)?;
            }
            (Role::Output, _) => self.alone(result, Epilogue::Store, ScratchSlot::Logits)?,
            (_, Some(&Op::Add { left: Value::RESIDUAL, right })) if self.matmul(right).is_some() => {
                self.alone(right, Epilogue::Accumulate, ScratchSlot::Residual)?;
            }
            // A matmul cannot write over its own input, so its result is copied there.
            (_, Some(Op::Matmul { .. })) => self.write(result, residual)?,
            _ => drop(self.formula(result, Some(residual))?),
        }
        Ok(())
    }

    /// Adds the fused ops that `value` needs, and returns where it then is.
    fn place(&mut self, value: Value) -> Result<Place> {
        if let Some(place) = self.places[value.0] {
            return Ok(place);
        }
        let width = self.stage.widths[value.0];
        let place = match self.stage.source(value) {
            None => Place::whole(ScratchSlot::Residual, width),
            Some(&Op::Lookup { table, start }) => Place {
                slot: ScratchSlot::Table(table),
                width: self.program.tables[table].matrix.columns,
                column: start,
            },
            Some(Op::Matmul { input, linear }) if self.feeds_projection(value) => Place::whole(
                self.project(*input, vec![vec![linear.clone()]], Epilogue::Store, None, None)?.output,
                width,
            ),
            Some(&Op::Matmul { input, .. }) => {
                self.side_by_side(input)?;
                return self.places[value.0].ok_or_else(|| self.no_kernel("a gated matmul that is also read alone"));
            }
            Some(&Op::MatmulByHead { input, ref linear, heads }) => {
                let (input, output) = (self.whole(input)?, self.new_slot());
                let routing = Routing { experts: heads, used: heads, is_by_head: true };
                let (parts, routed) = (vec![vec![linear.clone()]], Some(Routed { routing, choices_per_input: 1 }));
                self.fused.push(FusedOp::Project(Project {
                    input,
                    norm: None,
                    parts,
                    epilogue: Epilogue::Store,
                    output,
                    routed,
                }));
                Place::whole(output, width)
            }
            Some(&Op::Attention { query, rotating, keys, gate, ref attention }) => {
                if let (Keys::Own { key, value }, None) = (keys, rotating) {
                    self.gather(&Vec::from_iter([query, key, value].into_iter().chain(gate)))?;
                }
                let query = self.place(query)?;
                let latent = match (keys, rotating) {
                    (Keys::Own { value, .. }, Some(rotating)) => {
                        Some(LatentPlaces { keys: self.place(value)?, rotating: self.place(rotating)? })
                    }
                    _ => None,
                };
                let buffer = latent.map_or(query, |latent| latent.keys);
                let keys = match keys {
                    Keys::Own { key, value } => {
                        KeySource::Columns { key: self.beside(buffer, key)?, value: self.beside(buffer, value)? }
                    }
                    Keys::Shared { stage } => KeySource::CacheOf { stage },
                };
                let (gate, output) = (gate.map(|gate| self.beside(query, gate)).transpose()?, self.new_slot());
                self.fused.push(FusedOp::Attend(Attend {
                    query,
                    keys,
                    gate,
                    latent,
                    attention: (**attention).clone(),
                    output,
                }));
                Place::whole(output, width)
            }
            Some(&Op::DeltaNet { mixed, gate, alpha, beta, ref net }) => {
                let mixed = self.place(mixed)?;
                let [gate, alpha, beta] = [gate, alpha, beta].map(|part| self.beside(mixed, part));
                let (net, output) = ((**net).clone(), self.new_slot());
                self.fused.push(FusedOp::Recur(Recur { mixed, gate: gate?, alpha: alpha?, beta: beta?, net, output }));
                Place::whole(output, width)
            }
            Some(&Op::Gelu { input, is_tanh_form }) => {
                let epilogue = if is_tanh_form { Epilogue::TanhGelu } else { Epilogue::Gelu };
                let (input, linear) =
                    self.matmul(input).ok_or_else(|| self.no_kernel("GELU of anything but a matmul"))?;
                Place::whole(self.project(input, vec![vec![linear.clone()]], epilogue, None, None)?.output, width)
            }
            Some(op) => match self.gated_pair(op) {
                Some((input, part, activation)) => {
                    Place::whole(self.project(input, vec![part], gated(activation), None, None)?.output, width)
                }
                None => self.formula(value, None)?,
            },
        };
        Ok(*self.places[value.0].insert(place))
    }

    /// Writes `values` side by side in one buffer, unless one projection will do that.
    fn gather(&mut self, values: &[Value]) -> Result<()> {
        let input = |&value: &Value| Some(self.matmul(value)?.0);
        if values.iter().all(|value| input(value).is_some() && input(value) == input(&values[0])) {
            return Ok(());
        }
        let (slot, width) = (self.new_slot(), values.iter().map(|value| self.stage.widths[value.0]).sum());
        let mut place = Place { slot, width, column: 0 };
        for &value in values {
            self.write(value, place)?;
            self.places[value.0] = Some(place);
            place.column += self.stage.widths[value.0];
        }
        Ok(())
    }

    /// Adds a formula that computes `value`, or else copies it, to `output`.
    fn write(&mut self, value: Value, output: Place) -> Result<()> {
        let mut terms = Vec::new();
        self.operand(value, &mut terms)?;
        self.push_formula(Formula { terms, width: self.stage.widths[value.0], output })
    }

    /// The column of `value`, which must be in the same buffer as `first`.
    fn beside(&mut self, first: Place, value: Value) -> Result<usize> {
        let place = self.place(value)?;
        if place.slot == first.slot { Ok(place.column) } else { Err(self.no_kernel("heads from several inputs")) }
    }

    fn matmul(&self, value: Value) -> Option<(Value, &'a Linear)> {
        match self.stage.source(value)? {
            Op::Matmul { input, linear } => Some((*input, linear)),
            _ => None,
        }
    }

    /// The input and the two matrices, if `op` gates one matmul by another of the same input.
    fn gated_pair(&self, op: &Op) -> Option<(Value, Vec<Linear>, Activation)> {
        let &Op::GatedActivation { gate, up, activation } = op else { return None };
        let ((input, gate), (same, up)) = (self.matmul(gate)?, self.matmul(up)?);
        (input == same && gate.matrix.rows == up.matrix.rows)
            .then(|| (input, vec![gate.clone(), up.clone()], activation))
    }

    /// Whether a projection reads `value`, or its norm. It then needs a buffer to itself.
    fn feeds_projection(&self, value: Value) -> bool {
        self.stage.definitions().any(|(reader, op)| match *op {
            Op::Matmul { input, .. } | Op::MatmulByHead { input, .. } => input == value,
            Op::RmsNorm { input, .. } => input == value && self.feeds_projection(reader),
            _ => false,
        })
    }

    /// Adds one projection for all the matmuls of `input` that are not half of a gated pair, and feed no projection.
    fn side_by_side(&mut self, input: Value) -> Result<()> {
        let is_gated =
            |value| self.stage.ops.iter().any(|op| op.inputs().contains(&value) && self.gated_pair(op).is_some());
        let (values, parts): (Vec<_>, Vec<_>) = (self.stage.definitions())
            .filter_map(|(value, _)| Some((value, self.matmul(value)?)))
            .filter(|&(value, (own_input, _))| own_input == input && !is_gated(value) && !self.feeds_projection(value))
            .map(|(value, (_, linear))| (value, vec![linear.clone()]))
            .unzip();
        let op = self.project(input, parts, Epilogue::Store, None, None)?;
        let (slot, width, columns) = (op.output, op.output_width(), op.output_columns());
        for (value, column) in values.into_iter().zip(columns) {
            self.places[value.0] = Some(Place { slot, width, column });
        }
        Ok(())
    }

    /// Adds a projection for the matmul that ends a stage.
    fn alone(&mut self, value: Value, epilogue: Epilogue, output: ScratchSlot) -> Result<()> {
        let (input, linear) = self.matmul(value).ok_or_else(|| self.no_kernel("logits that no matmul makes"))?;
        self.project(input, vec![vec![linear.clone()]], epilogue, Some(output), None).map(drop)
    }

    fn project(
        &mut self,
        input: Value,
        parts: Vec<Vec<Linear>>,
        epilogue: Epilogue,
        output: Option<ScratchSlot>,
        routed: Option<Routed>,
    ) -> Result<Project> {
        let (input, norm) = match self.stage.source(input) {
            Some(Op::RmsNorm { input, norm }) => (*input, Some(norm.clone())),
            _ => (input, None),
        };
        let (input, output) = (self.whole(input)?, output.unwrap_or_else(|| self.new_slot()));
        if input == output {
            return Err(self.no_kernel("a matmul onto its own input"));
        }
        let op = Project { input, norm, parts, epilogue, output, routed };
        self.fused.push(FusedOp::Project(op.clone()));
        Ok(op)
    }

    /// The buffer of a projection's input, which must be all that it holds.
    fn whole(&mut self, value: Value) -> Result<ScratchSlot> {
        let place = self.place(value)?;
        let is_whole = place == Place::whole(place.slot, self.stage.widths[value.0]);
        if is_whole { Ok(place.slot) } else { Err(self.no_kernel("a matmul of part of a buffer")) }
    }

    /// Runs the experts, and returns the term that sums their outputs.
    fn mixture(&mut self, input: Value, scores: Value, experts: &Experts) -> Result<Term> {
        if self.fused.iter().any(|op| matches!(op, FusedOp::Route(_))) {
            return Err(self.no_kernel("a second mixture of experts"));
        }
        let (routing, scores) =
            (Routing { experts: experts.count, used: experts.used, is_by_head: false }, self.place(scores)?);
        let (router, choice_bias, scales) = (experts.router, experts.choice_bias.clone(), experts.scales.clone());
        self.fused.push(FusedOp::Route(Route { scores, routing, router, choice_bias, scales }));
        let routed = |choices_per_input| Some(Routed { routing, choices_per_input });
        let part = vec![experts.gate.clone(), experts.up.clone()];
        let hidden = self.project(input, vec![part], gated(experts.activation), None, routed(experts.used))?.output;
        let (parts, epilogue, output) = (vec![vec![experts.down.clone()]], Epilogue::Store, self.new_slot());
        self.fused.push(FusedOp::Project(Project {
            input: hidden,
            norm: None,
            parts,
            epilogue,
            output,
            routed: routed(1),
        }));
        Ok(Term::Mixture { slot: output, used: experts.used })
    }

    fn formula(&mut self, value: Value, output: Option<Place>) -> Result<Place> {
        let (mut terms, width) = (Vec::new(), self.stage.widths[value.0]);
        let last = self.term(value, &mut terms)?.ok_or_else(|| self.no_kernel("this op here"))?;
        terms.push(last);
        let output = output.unwrap_or_else(|| Place::whole(self.new_slot(), width));
        self.push_formula(Formula { terms, width, output }).map(|()| output)
    }

    fn push_formula(&mut self, formula: Formula) -> Result<()> {
        if formula.slots().len() > Rowwise::MAX_BUFFERS {
            return Err(self.no_kernel("a formula of so many values"));
        }
        self.fused.push(FusedOp::Formula(formula));
        Ok(())
    }

    /// The term for `value`'s op, if a formula can do it, after adding those that it refers to.
    fn term(&mut self, value: Value, terms: &mut Vec<Term>) -> Result<Option<Term>> {
        Ok(Some(match self.stage.source(value) {
            Some(Op::RmsNorm { input, norm }) => Term::Norm(self.operand(*input, terms)?, norm.clone()),
            Some(Op::LayerNorm { input, norm: LayerNorm { norm, bias } }) => {
                let (row, next) = (self.operand(*input, terms)?, terms.len());
                terms.extend([Term::Centred(row), Term::Norm(next, norm.clone()), Term::Vector(bias.clone())]);
                Term::Sum(next + 1, next + 2)
            }
            Some(&Op::Add { left, right }) => Term::Sum(self.operand(left, terms)?, self.operand(right, terms)?),
            Some(Op::Scale { input, factor }) => Term::Scaled(self.operand(*input, terms)?, factor.clone()),
            Some(Op::Clamp { input, limits }) => Term::Clamped(self.operand(*input, terms)?, limits.clone()),
            Some(op @ &Op::GatedActivation { gate, up, activation }) if self.gated_pair(op).is_none() => {
                let (gate, up) = (self.operand(gate, terms)?, self.operand(up, terms)?);
                Term::Gated { gate, up, activation: kernel_activation(activation) }
            }
            Some(Op::Experts { input, scores, experts }) => self.mixture(*input, *scores, experts)?,
            _ => return Ok(None),
        }))
    }

    /// Adds a term for `value`, and returns its index. A value that several ops read is written once, and loaded.
    fn operand(&mut self, value: Value, terms: &mut Vec<Term>) -> Result<usize> {
        let readers = self.stage.ops.iter().filter(|op| op.inputs().contains(&value)).count();
        let inline = if readers == 1 { self.term(value, terms)? } else { None };
        let term = match inline {
            Some(term) => term,
            None if self.stage.widths[value.0] == 1 => Term::Number(self.place(value)?),
            None => Term::Row(self.place(value)?),
        };
        terms.push(term);
        Ok(terms.len() - 1)
    }

    fn new_slot(&mut self) -> ScratchSlot {
        self.slots += 1;
        ScratchSlot::Value(self.slots - 1)
    }

    fn no_kernel(&self, what: &str) -> Error {
        Error::Unsupported(format!("stage {:?} on a GPU: no kernel does {what}", self.stage.role))
    }
}

fn gated(activation: Activation) -> Epilogue {
    Epilogue::Gated(kernel_activation(activation))
}

fn kernel_activation(activation: Activation) -> onecopy_shaders::Activation {
    use onecopy_shaders::Activation as Kernel;
    match activation {
        Activation::Silu => Kernel::Silu,
        Activation::Gelu => Kernel::Gelu,
        Activation::Sigmoid => Kernel::Sigmoid,
        Activation::ClampedSilu => Kernel::ClampedSilu,
    }
}
