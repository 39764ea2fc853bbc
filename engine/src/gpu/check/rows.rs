//! The kernels that have a workgroup for each token: routing and formulas.

use super::KernelCheck;
use super::trial::{
    ExactNorm, Trial, batch_of, gated, noise, read, relative_error, row_error, sentinels, sigmoid, trespass, widen,
};
use crate::Result;
use crate::gpu::execute::inputs::{Inputs, Start};
use crate::gpu::lower::fused::{Formula, Route, ScratchSlot, Term};
use crate::program::Router;

const TOKENS: usize = 5;

pub(super) fn check_route(trial: &mut Trial<'_>, op: &Route) -> Result<KernelCheck> {
    let (tokens, experts, used) = (TOKENS.min(trial.executor.capacity.batch), op.routing.experts, op.routing.used);
    let mut input = noise(6, tokens * op.scores.width);
    // The second token's scores have many ties.
    input.iter_mut().skip(op.scores.width).take(op.scores.width).for_each(|score| *score = score.round() + 0.5);
    let batch = &batch_of(tokens);
    let (choices, mut error) =
        trial.transform(batch, &[(op.scores.slot, &input)], (ScratchSlot::Choices, 2 * tokens * used))?;
    let scales = op.scales.as_ref().map_or_else(|| Ok(vec![1.0; experts]), |scales| read(trial.file, scales))?;
    let bias = op.choice_bias.as_ref().map_or_else(|| Ok(vec![0.0; experts]), |bias| read(trial.file, bias))?;
    let Router { is_sigmoid, normalizes, factor, .. } = op.router;
    for (row, choices) in input.chunks(op.scores.width).zip(choices.chunks(2 * used)) {
        let scores = widen(&row[op.scores.column..][..experts]);
        let all: f64 = scores.iter().map(|score| score.exp()).sum();
        let weights =
            Vec::from_iter(scores.iter().map(|&score| if is_sigmoid { sigmoid(score) } else { score.exp() / all }));
        let merits = Vec::from_iter(weights.iter().zip(&bias).map(|(weight, bias)| weight + bias));
        let Some(best) = chosen(op.router, &merits, used) else { continue };
        let total = if normalizes { best.iter().map(|&expert| weights[expert]).sum() } else { 1.0 };
        let pairs = choices.chunks(2).zip(best).map(|(choice, expert)| {
            let got = if choice[0].to_bits() as usize == expert { choice[1].into() } else { f64::NAN };
            (got, weights[expert] / total * f64::from(factor) * scales[expert])
        });
        error = error.max(relative_error(pairs, 1e-9));
    }
    Ok(trial.verdict(error, 1e-4))
}

/// The experts that `router` takes, the best first, or `None` if the rounding of a sigmoid could change them.
fn chosen(Router { is_sigmoid, groups, used_groups, .. }: Router, merits: &[f64], used: usize) -> Option<Vec<usize>> {
    let best = |mut among: Vec<usize>, merits: &[f64], count: usize| {
        among.sort_by(|&a, &b| merits[b].total_cmp(&merits[a]).then(a.cmp(&b)));
        let is_close = |pair: &[usize]| {
            (f64::MIN_POSITIVE..1e-5 * (1.0 + merits[pair[0]].abs())).contains(&(merits[pair[0]] - merits[pair[1]]))
        };
        let is_in_doubt = is_sigmoid && among.windows(2).take(count).any(is_close);
        (!is_in_doubt).then(|| among[..count.min(among.len())].to_vec())
    };
    let size = merits.len() / groups;
    let of_groups = Vec::from_iter(merits.chunks(size).map(|merits| {
        let mut merits = merits.to_vec();
        merits.sort_by(|a, b| b.total_cmp(a));
        merits.iter().take(1 + usize::from(is_sigmoid)).sum()
    }));
    let open = best((0..groups).collect(), &of_groups, used_groups)?;
    best(open.into_iter().flat_map(|group| group * size..(group + 1) * size).collect(), merits, used)
}

pub(super) fn check_formula(trial: &mut Trial<'_>, op: &Formula) -> Result<KernelCheck> {
    let (tokens, width, slots) = (TOKENS.min(trial.executor.capacity.batch), op.width, op.slots());
    let output = trial.scratch(op.output.slot);
    let mut contents = vec![sentinels(&output, tokens * op.output.width)];
    for (index, &slot) in slots.iter().enumerate().skip(1) {
        let row = |term: &Term| match *term {
            Term::Row(place) | Term::Number(place) if place.slot == slot => place.width,
            Term::Mixture { used, .. } if slot == ScratchSlot::Choices => 2 * used,
            Term::Mixture { slot: own, used } if own == slot => used * width,
            _ => 0,
        };
        contents.push(noise(10 + index as u64, tokens * op.terms.iter().map(row).max().unwrap_or(0)));
    }
    let batch = &batch_of(tokens);
    let writes: Vec<_> = slots.iter().copied().zip(contents.iter().map(Vec::as_slice)).collect();
    let after =
        trial.run(Inputs { batch, start: Start::Scratch(&writes), outputs: &[] }, &output, contents[0].len())?;

    let content = |slot| &contents[slots.iter().position(|&known| known == slot).expect("it lists its slots")];
    let mut error = trespass(&contents[0], &after, tokens * op.output.width);
    for (token, whole) in after.chunks(op.output.width).take(tokens).enumerate() {
        let got = &whole[op.output.column..][..width];
        let mut rows: Vec<Vec<f64>> = Vec::new();
        for term in &op.terms {
            let both = |a: usize, b: usize| rows[a].iter().copied().zip(rows[b].iter().copied());
            let row = match *term {
                Term::Row(place) => widen(&content(place.slot)[token * place.width + place.column..][..width]),
                Term::Number(place) => vec![content(place.slot)[token * place.width + place.column].into(); width],
                Term::Mixture { slot, used } => {
                    let weighted = |column, choice| {
                        content(ScratchSlot::Choices)[2 * choice + 1] * content(slot)[choice * width + column]
                    };
                    let sum =
                        |column| (token * used..).take(used).map(|choice| f64::from(weighted(column, choice))).sum();
                    (0..width).map(sum).collect()
                }
                Term::Norm(of, ref norm) => {
                    let mut row = rows[of].clone();
                    ExactNorm::read(trial.file, norm)?.apply(&mut row);
                    row
                }
                Term::Centred(of) => {
                    let mean = rows[of].iter().sum::<f64>() / width as f64;
                    rows[of].iter().map(|value| value - mean).collect()
                }
                Term::Vector(ref vector) => read(trial.file, vector)?,
                Term::Sum(left, right) => both(left, right).map(|(left, right)| left + right).collect(),
                Term::Gated { gate, up, activation } => {
                    both(gate, up).map(|(gate, up)| gated(activation, gate, up)).collect()
                }
                // A limit may be infinite.
                Term::Clamped(of, ref limits) => {
                    let (least, most) = (limits[0].read(trial.file)?[0], limits[1].read(trial.file)?[0]);
                    rows[of].iter().map(|value| value.max(least.into()).min(most.into())).collect()
                }
                Term::Scaled(of, ref factor) => {
                    let factor = read(trial.file, factor)?[0];
                    rows[of].iter().map(|value| value * factor).collect()
                }
            };
            rows.push(row);
        }
        error = error.max(row_error(got, rows.pop().unwrap_or_default()));
    }
    Ok(trial.verdict(error, 1e-4))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::tests::{CAPACITY, as_software, bench};
    use super::*;
    use crate::gpu::lower::launch::{Mode, launches};
    use crate::gpu::lower::layout::LoweredOp;
    use crate::gpu::queue::transfer::TransferBuffers;
    use crate::synthetic::Shape;

    /// Other kernels index with the choices.
    #[test]
    fn scores_that_are_not_finite_still_choose_experts_that_exist() {
        let mut bench = bench(as_software(), &Shape::small("qwen3moe"), CAPACITY);
        let executor = &mut bench.executor;
        let lowered = executor.resident.stages[&2].layout.ops[1].clone();
        let LoweredOp::Route { op, .. } = &lowered else { panic!("the router's projection comes first") };
        let launches = launches(&lowered, 2, Mode::Few, executor.styles, &executor.context.profile);
        executor.pipelines.compile(&executor.context, launches.iter().map(|launch| &launch.kernel)).unwrap();
        let (dispatches, transfers) =
            (&executor.bind(launches, 0).unwrap(), &mut TransferBuffers::new(&executor.context).unwrap());
        let mut trial = Trial { executor, transfers, dispatches, prelude: &[], file: &bench.file };

        // Each token has one of these for all experts, and then the last two tokens have a mixture.
        let odd = [f32::NAN, -f32::NAN, f32::from_bits(u32::MAX), f32::INFINITY, f32::NEG_INFINITY, -0.0];
        let (width, used) = (op.scores.width, op.routing.used);
        let alike = odd.into_iter().flat_map(|score| vec![score; width]);
        let scores: Vec<_> = alike.chain(odd.into_iter().cycle().take(2 * width)).collect();
        let batch = &batch_of(8);
        let (choices, trespass) =
            trial.transform(batch, &[(op.scores.slot, &scores)], (ScratchSlot::Choices, 8 * 2 * used)).unwrap();
        assert_eq!(trespass, 0.0);
        for token in choices.chunks(2 * used) {
            let experts: BTreeSet<_> = token.iter().step_by(2).map(|expert| expert.to_bits() as usize).collect();
            assert!(experts.len() == used && experts.iter().all(|&expert| expert < op.routing.experts), "{experts:?}");
        }
    }
}
