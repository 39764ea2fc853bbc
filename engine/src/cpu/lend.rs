//! Finds a stage's weights where the CPU holds them, for a GPU that is to run the stage in its place.

use std::borrow::Cow;

use super::linear::LoadedLinear;
use super::matmul::Tiles;
use super::stage::{LoadedStage, Weights};
use crate::program::{Linear, Matrix, Op, Vector};

impl LoadedStage {
    /// One of its matrices.
    pub fn tiles(&self, matrix: &Matrix) -> &Tiles {
        &self.linears().find(|(linear, _)| linear.matrix == *matrix).expect("the stage has the matrix").1.matrix
    }

    /// The values of one of its vectors, in the file's order.
    pub fn values(&self, vector: &Vector) -> Cow<'_, [f32]> {
        let biases = self.linears().filter_map(|(linear, held)| linear.bias.as_ref().zip(held.bias.as_deref()));
        let others = self.stage.ops.iter().zip(&self.weights).flat_map(|pair| match pair {
            (Op::Scale { factor, .. }, Weights::Factor(held)) => vec![(factor, std::slice::from_ref(held).into())],
            (Op::RmsNorm { norm, .. }, Weights::Norm(held)) => vec![(&norm.gain, held.gain[..].into())],
            (Op::Attention { attention, .. }, Weights::Attention(held)) => held.vectors(attention),
            (Op::DeltaNet { net, .. }, Weights::DeltaNet(held)) => held.vectors(net),
            (Op::Experts { experts, .. }, Weights::Experts(held)) => {
                let pairs = [(&experts.scales, &held.scales), (&experts.choice_bias, &held.choice_bias)];
                pairs.into_iter().filter_map(|(own, held)| Some((own.as_ref()?, held.as_deref()?.into()))).collect()
            }
            _ => Vec::new(),
        });
        let mut all = biases.map(|(bias, held)| (bias, held.into())).chain(others);
        all.find(|(own, _)| *own == vector).expect("the stage has the vector").1
    }

    /// The frequencies of its attention's RoPE, for a short text and for a long one.
    pub fn frequencies(&self) -> &[Vec<f64>; 2] {
        let found = self.weights.iter().find_map(|weights| match weights {
            Weights::Attention(held) => Some(&held.frequencies),
            _ => None,
        });
        found.expect("the stage has attention")
    }

    fn linears(&self) -> impl Iterator<Item = (&Linear, &LoadedLinear)> {
        self.stage.ops.iter().zip(&self.weights).flat_map(|pair| match pair {
            (Op::Matmul { linear, .. } | Op::MatmulByHead { linear, .. }, Weights::Linear(held)) => {
                vec![(linear, &**held)]
            }
            (Op::Experts { experts, .. }, Weights::Experts(held)) => {
                vec![(&experts.gate, &held.gate), (&experts.up, &held.up), (&experts.down, &held.down)]
            }
            _ => Vec::new(),
        })
    }
}
