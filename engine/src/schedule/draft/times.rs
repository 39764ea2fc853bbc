//! The measured time of a decode step of each size, and of each drafter's tokens.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::depth::Costs;

/// A time counts for this many steps, since contexts grow and clocks change. Then that size is tried again.
const LIFE: u64 = 512;
/// What a further row is hoped to add to a step, and a drafter to take for a token, as shares of a plain step.
const HOPED: f64 = 0.05;

/// One model's times.
pub struct StepTimes {
    /// Without the clock, costs are fixed, and so a run repeats.
    uses_clock: bool,
    steps: u64,
    by_rows: BTreeMap<usize, Samples>,
    by_drafter: BTreeMap<usize, Samples>,
}

/// The last few times in seconds, each with the number of its step.
#[derive(Default)]
struct Samples(VecDeque<(u64, f64)>);

impl Samples {
    fn push(&mut self, step: u64, time: Duration) {
        self.0.push_front((step, time.as_secs_f64()));
        self.0.truncate(5);
    }

    /// The lower median of two or more, so that neither a pause nor a kernel's first compilation counts.
    fn seconds(&self, now: u64) -> Option<f64> {
        let mut fresh = Vec::from_iter(self.0.iter().filter(|(step, _)| now - step < LIFE).map(|&(_, time)| time));
        fresh.sort_by(f64::total_cmp);
        (fresh.len() > 1).then(|| fresh[(fresh.len() - 1) / 2])
    }
}

impl StepTimes {
    pub fn new(uses_clock: bool) -> Self {
        Self { uses_clock, steps: 0, by_rows: BTreeMap::new(), by_drafter: BTreeMap::new() }
    }

    pub fn decoded(&mut self, rows: usize, time: Duration) {
        self.steps += 1;
        self.by_rows.entry(rows).or_default().push(self.steps, time);
    }

    pub fn drafted(&mut self, drafter: usize, time_per_token: Duration) {
        self.by_drafter.entry(drafter).or_default().push(self.steps, time_per_token);
    }

    /// The costs of steps of these `rows`, of which the first has no draft. There are none until that has been timed.
    ///
    /// A size that has not been timed is given a hopeful cost, so that it is tried if it might pay.
    pub fn costs(&self, rows: RangeInclusive<usize>) -> Option<Costs> {
        let (least, sizes) = (*rows.start(), rows.clone());
        if rows.is_empty() {
            return None;
        }
        if !self.uses_clock {
            // These lie between a GPU's costs and a CPU's. The first drafter is the lookup.
            let step = |rows: usize| if rows == least { 1.0 } else { 1.3 + 0.06 * (rows - least) as f64 };
            return Some(Costs { steps: sizes.map(step).collect(), drafters: vec![0.0, 0.1] });
        }
        let timed = |samples: &BTreeMap<usize, Samples>, key| samples.get(&key)?.seconds(self.steps);
        let plain = timed(&self.by_rows, least).filter(|&seconds| seconds > 0.0)?;
        let known = Vec::from_iter(sizes.map(|rows| Some((timed(&self.by_rows, rows)? / plain).max(1.0))));
        let largest = known.iter().enumerate().skip(1).rev().find_map(|(more, cost)| Some((more, (*cost)?)));
        let slope = largest.map_or(HOPED, |(more, cost)| (cost - 1.0) / more as f64 / 2.0);
        let steps = known.into_iter().scan(1.0, |last, cost| {
            *last = cost.unwrap_or(*last + slope);
            Some(*last)
        });
        let drafters = [0.0, HOPED].into_iter().enumerate();
        let drafters = drafters.map(|(index, hoped)| timed(&self.by_drafter, index).map_or(hoped, |own| own / plain));
        Some(Costs { steps: steps.collect(), drafters: drafters.collect() })
    }
}
