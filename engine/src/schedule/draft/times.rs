//! The measured cost of a decode step of each size, and of a token from a drafter that has weights.
//!
//! All steps get slower together as a context grows or a chip warms. So a cost is kept as a multiple of the present pace,
//! and a size that was timed long ago can be compared with one that is timed now.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::depth::Costs;

/// A cost counts for this many steps. Then that size is tried again, if it might pay.
const LIFE: u64 = 256;
/// How many samples settle a cost.
const SAMPLES: usize = 5;
/// What a further row is hoped to add to a step, as a share of a plain one.
const HOPED: f64 = 0.05;

/// One model's measurements.
pub struct StepTimes {
    /// Without the clock, costs are fixed, and so a run repeats.
    uses_clock: bool,
    steps: u64,
    /// The seconds that a cost of 1 has taken in the last steps whose cost is settled.
    pace: Samples,
    by_rows: BTreeMap<usize, Samples>,
    drafted_token: Samples,
}

/// The last few measurements, each with the number of its step.
#[derive(Default)]
struct Samples(VecDeque<(u64, f64)>);

impl Samples {
    fn push(&mut self, step: u64, value: f64) {
        self.0.push_front((step, value));
        self.0.truncate(SAMPLES);
    }

    /// The lower median, if there are at least this many. Neither a pause nor a kernel's first compilation moves it.
    fn median(&self, least: usize) -> Option<f64> {
        let mut values = Vec::from_iter(self.0.iter().map(|&(_, value)| value));
        values.sort_by(f64::total_cmp);
        (values.len() >= least).then(|| values[(values.len() - 1) / 2])
    }
}

impl StepTimes {
    pub fn new(uses_clock: bool) -> Self {
        Self {
            uses_clock,
            steps: 0,
            pace: Samples::default(),
            by_rows: BTreeMap::new(),
            drafted_token: Samples::default(),
        }
    }

    pub fn decoded(&mut self, rows: usize, time: Duration) {
        self.steps += 1;
        for samples in self.by_rows.values_mut().chain([&mut self.drafted_token]) {
            samples.0.retain(|(step, _)| self.steps - step < LIFE);
        }
        // A clock that is too coarse may give zero.
        let (seconds, own) = (time.as_secs_f64().max(1e-6), self.by_rows.entry(rows).or_default());
        match (self.pace.median(1), own.median(SAMPLES)) {
            (Some(pace), None) => own.push(self.steps, seconds / pace),
            (_, settled) => self.pace.push(self.steps, seconds / settled.unwrap_or(1.0)),
        }
    }

    pub fn drafted(&mut self, time_per_token: Duration) {
        if let Some(pace) = self.pace.median(1) {
            self.drafted_token.push(self.steps, time_per_token.as_secs_f64() / pace);
        }
    }

    /// The costs of steps of these `rows`, of which the first has no draft. There are none until that has been timed.
    ///
    /// A size that has not been timed is given a hopeful cost, so that it is tried if it might pay.
    pub fn costs(&self, rows: RangeInclusive<usize>) -> Option<Costs> {
        let least = rows.clone().next()?;
        if !self.uses_clock {
            // These lie between a GPU's costs and a CPU's.
            let step = |rows: usize| if rows == least { 1.0 } else { 1.3 + 0.06 * (rows - least) as f64 };
            return Some(Costs { steps: rows.map(step).collect(), drafted_token: Some(0.1) });
        }
        let timed = |rows: usize| self.by_rows.get(&rows)?.median(2);
        let plain = timed(least)?;
        let known = Vec::from_iter(rows.map(|rows| Some((timed(rows)? / plain).max(1.0))));
        let largest = known.iter().enumerate().skip(1).rev().find_map(|(more, cost)| Some((more, (*cost)?)));
        let slope = largest.map_or(HOPED, |(more, cost)| (cost - 1.0) / more as f64 / 2.0);
        let steps = known.into_iter().scan(1.0, |last, cost| {
            *last = cost.unwrap_or(*last + slope);
            Some(*last)
        });
        Some(Costs { steps: steps.collect(), drafted_token: self.drafted_token.median(2).map(|own| own / plain) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_outlasts_a_pause_and_a_change_of_pace() {
        let mut times = StepTimes::new(true);
        // The first step of four rows compiles a kernel. Later all steps take three times as long.
        for (rows, milliseconds, count) in [(1, 10, 9), (4, 900, 1), (4, 15, 9), (4, 45, 9), (2, 36, 2)] {
            (0..count).for_each(|_| times.decoded(rows, Duration::from_millis(milliseconds)));
        }
        let steps = times.costs(1..=4).unwrap().steps;
        assert_eq!([0, 1, 3].map(|more| (steps[more] * 100.0).round()), [100.0, 120.0, 150.0]);
    }
}
