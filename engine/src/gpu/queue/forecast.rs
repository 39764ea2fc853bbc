//! How long commands will take, closely enough to fill a frame.
//!
//! Kinds of kernel differ severalfold in how fast they get through their cost, so each has a rate of its own. Only a
//! whole slice is timed. A Kalman filter on the rates' logarithms shares each surprise among the kinds that were in it.

use std::iter::Sum;

use onecopy_shaders::Kernel;

use super::command::Command;
use super::pace::FIRST_RATE;
use crate::gpu::lower::workload::Workload;

#[derive(Clone, Copy)]
enum Kind {
    MatVecOfOne,
    MatVecOfFew,
    Matmul,
    DecodeAttention,
    Attention,
    Recurrence,
    /// Kernels that have no estimated cost, and are counted by their workgroups.
    Light,
    /// What any dispatch takes, with its barrier.
    Overhead,
}

const KINDS: usize = Kind::Overhead as usize + 1;
/// The costs to assume for one workgroup of a light kernel, and for the overhead of one dispatch.
const LIGHT_WORKGROUP: f64 = 30e3;
const DISPATCH: f64 = 200e3;
/// The filter's variances, all of logarithms: a first rate may be out by a factor of 20, and a timing by 20%, and a
/// rate drifts.
const FIRST_DOUBT: f64 = 9.0;
const NOISE: f64 = 0.04;
const DRIFT: f64 = 0.005;
/// A slice that was held up, or whose timestamps are wrong, counts as out by a factor of 7 at most.
const MOST_SURPRISE: f64 = 2.0;

/// The cost of some commands, summed apart for each kind of kernel.
#[derive(Debug, Clone, Copy, Default)]
pub struct CostByKind([f64; KINDS]);

impl CostByKind {
    pub fn of(command: &Command) -> Self {
        Self::new(&command.dispatch.launch.kernel, command.workload)
    }

    fn new(kernel: &Kernel, workload: Workload) -> Self {
        let cost = workload.cost as f64;
        let (kind, cost) = match kernel {
            Kernel::MatVec(matvec) if matvec.tokens == 1 => (Kind::MatVecOfOne, cost),
            Kernel::MatVec(_) => (Kind::MatVecOfFew, cost),
            Kernel::Matmul(_) => (Kind::Matmul, cost),
            Kernel::Attention(_) => (Kind::DecodeAttention, cost),
            Kernel::TiledAttention(_) => (Kind::Attention, cost),
            Kernel::DeltaNet(_) => (Kind::Recurrence, cost),
            _ => (Kind::Light, LIGHT_WORKGROUP * workload.grid.map(f64::from).iter().product::<f64>()),
        };
        let mut by_kind = Self::default();
        (by_kind.0[kind as usize], by_kind.0[Kind::Overhead as usize]) = (cost, DISPATCH);
        by_kind
    }
}

impl Sum for CostByKind {
    fn sum<All: Iterator<Item = Self>>(all: All) -> Self {
        all.fold(Self::default(), |sum, by_kind| Self(std::array::from_fn(|kind| sum.0[kind] + by_kind.0[kind])))
    }
}

#[derive(Debug)]
pub struct Forecast {
    seconds_per_cost: [f64; KINDS],
    doubt: [f64; KINDS],
}

impl Default for Forecast {
    fn default() -> Self {
        Self { seconds_per_cost: [1.0 / FIRST_RATE; KINDS], doubt: [FIRST_DOUBT; KINDS] }
    }
}

impl Forecast {
    pub fn seconds(&self, by_kind: &CostByKind) -> f64 {
        self.parts(by_kind).iter().sum()
    }

    fn parts(&self, by_kind: &CostByKind) -> [f64; KINDS] {
        std::array::from_fn(|kind| by_kind.0[kind] * self.seconds_per_cost[kind])
    }

    /// Corrects the rates, given that commands of these costs took `seconds`.
    pub fn learn(&mut self, by_kind: &CostByKind, seconds: f64) {
        let expected = self.seconds(by_kind);
        if expected == 0.0 || seconds == 0.0 {
            return;
        }
        let shares = self.parts(by_kind).map(|part| part / expected);
        let surprise = (seconds / expected).ln();
        let spread = NOISE + shares.iter().zip(self.doubt).map(|(share, doubt)| share * share * doubt).sum::<f64>();
        for (kind, share) in shares.into_iter().enumerate() {
            let gain = self.doubt[kind] * share / spread;
            self.seconds_per_cost[kind] *= (gain * surprise).clamp(-MOST_SURPRISE, MOST_SURPRISE).exp();
            // After a surprise too great to follow at once, the rate is as doubtful as it was.
            if surprise.abs() < MOST_SURPRISE {
                self.doubt[kind] = self.doubt[kind] * (1.0 - gain * share) + DRIFT * share;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_learns_unlike_rates_from_noisy_mixtures_on_slow_and_fast_devices() {
        for speed in [0.05, 1.0, 2000.0] {
            let truth = [3.0, 1.0, 0.2, 10.0, 0.5, 1.0, 2.0, speed].map(|slowness| slowness / speed / FIRST_RATE);
            let (mut random, mut forecast) = (rand_chacha::ChaCha8Rng::seed_from_u64(1), Forecast::default());
            let mut unit = || f64::from(random.next_u32()) / f64::from(u32::MAX);
            let mut worst = 0.0_f64;
            for slice in 0..200 {
                // Each kind takes up to 5 ms, and more often a small part of that.
                let by_kind = CostByKind(truth.map(|rate| unit().powi(4) * 0.005 / rate));
                let seconds: f64 = by_kind.0.iter().zip(truth).map(|(cost, rate)| cost * rate).sum();
                if slice >= 100 {
                    worst = worst.max((forecast.seconds(&by_kind) / seconds).ln().abs());
                }
                forecast.learn(&by_kind, seconds * (0.9 + 0.2 * unit()));
            }
            assert!(worst < 1.5_f64.ln(), "out by a factor of {} at a speed of {speed}", worst.exp());
        }
    }
}
